"""Stores and files that match their checksums but make no sense: a short run of the fuzzer, and what it has found."""

import zipfile

import numpy as np
import pytest
import scipy.sparse

import arraystore
from arraystore import CorruptionError, ops
from tools.prove.fuzz import cases, running, uses
from tools.prove.fuzz.mutation import Editor

EYE = np.eye(40)


def edited(path, change, data=EYE, **options):
    """Save, let `change` edit the root, and open the result."""
    arraystore.save(path, data, **options).close()
    editor = Editor(path)
    editor.store(change(editor.roots["array/data"]))
    editor.link()
    editor.finish()
    return arraystore.open(path, "r+")


def with_number(block, position, number):
    numbers = np.frombuffer(block.payload, np.int64).copy()
    numbers[position] = number
    block.payload = numbers.tobytes()
    return block


@pytest.mark.slow
def test_a_short_run_finds_no_fault():
    pytest.importorskip("pyarrow"), pytest.importorskip("lmdb")
    seeds = range(0, 2 * len(cases.STARTS), 3)  # most kinds of store and file, on two instruction sets
    outcomes = running.run(seeds, seconds=250, jobs=1)
    assert [outcome for outcome in outcomes if outcome.faults] == []
    assert len(outcomes) == len(seeds)
    assert 5 < sum(outcome.refused for outcome in outcomes) < len(outcomes) - 5


def test_stray_errors_and_unsound_results_are_faults():
    outcome, outside = cases.Outcome(0), scipy.sparse.csr_array(([1.0], [9], [0, 1]), (1, 2))
    outcome.attempt([("stray", lambda: 1 / 0), ("unsound", lambda: [outside]), ("sound", lambda: EYE)])
    assert [fault.split(":")[0] for fault in outcome.faults] == ["stray", "unsound"]


@pytest.mark.parametrize("use", [ops.gram, lambda x: x.max(axis=0), lambda x: list(x.cells())])
def test_a_cell_outside_its_page_never_becomes_an_index(tmp_path, use):
    def change(root):
        (tile,) = root.children
        at = len(tile.payload) - 40 * 8 - 1  # the last cell's column, just before the values
        tile.payload = tile.payload[:at] + b"\xff" + tile.payload[at + 1 :]
        return tile

    x = edited(tmp_path / "x.arr", change, sparse=True, encoding="coo")
    with pytest.raises(CorruptionError, match="outside"):
        use(x)


@pytest.mark.parametrize(
    ("layout", "position", "number", "words"),
    [
        ("fragments", 3, 2**40, "does not fit|past the array|impossible counts"),
        ("fragments", 4, 3, "does not fit its entry"),
        ("fragments", 5, 2**62, "impossible counts"),
        ("btree", 2, 1, "keyed shape"),
        ("btree", 5, 2**40, "impossible counts"),
        ("btree", 8, 0, "impossible counts"),
    ],
)
def test_an_index_that_does_not_add_up(tmp_path, layout, position, number, words):
    x = edited(
        tmp_path / "x.arr",
        lambda root: with_number(root, position, number),
        EYE + 1,
        layout=layout,
        tile=(20, 20),
    )
    with pytest.raises(CorruptionError, match=words):
        x[...]


def test_dense_tiles_beside_deletions_give_a_sound_matrix(tmp_path):
    with arraystore.save(path := tmp_path / "x.arr", EYE + 1) as x, x.transaction():
        x[[3, 9], [5, 6]], x.keep = 7, 99
    editor = Editor(path)
    editor.fields["body"]["arrays"]["data"]["sparse"] = True
    editor.store(with_number(editor.roots["array/data"], -2, 1))
    editor.link()
    editor.finish()
    expected = EYE + 1
    expected[[3, 9], [5, 6]] = 7
    assert np.array_equal(arraystore.open(path)[:].toarray(), expected)


def twice_written(path):
    with arraystore.save(path, EYE) as x, x.transaction():
        x[np.arange(20), np.arange(20)], x.keep = 5, 99  # a new policy keeps it out of the log
    return Editor(path)


@pytest.mark.parametrize("numbers", [[], [0, 1, 2, 3], [2, 1, 1], [0, -1, 0], [1, 5, 5, 2, 2]], ids=str)
def test_a_bad_write_record(tmp_path, numbers):
    editor = twice_written(path := tmp_path / "x.arr")
    record = editor.roots["wrote/data"]
    record.payload = np.array(numbers, np.int64).tobytes()
    editor.store(record)
    editor.link()
    editor.finish()
    with pytest.raises(CorruptionError, match="malformed block"):
        uses.commit_beside(path, editor.number)


@pytest.mark.parametrize(
    "body",
    [
        {"changes": {"data": {"boxes": [[1, 2]]}}},
        {"changes": {"data": {"attrs": 5}}},
        {"changed_attrs": [[]]},
    ],
    ids=str,
)
def test_bad_changes_in_a_version(tmp_path, body):
    editor = twice_written(path := tmp_path / "x.arr")
    editor.fields["body"] |= body
    editor.finish()
    with pytest.raises(CorruptionError, match="is malformed"):
        uses.commit_beside(path, editor.number)


@pytest.mark.parametrize(
    "field", [{"time": 1e300}, {"written": -1}, {"keep": 0}, {"body": {"changes": 1}}], ids=str
)
def test_a_version_with_an_impossible_field(tmp_path, field):
    editor = twice_written(path := tmp_path / "x.arr")
    editor.fields |= field
    editor.finish()
    with pytest.raises(CorruptionError, match="not a version"):
        arraystore.open(path)


def test_a_sparse_npz_whose_members_start_before_the_file(tmp_path):
    scipy.sparse.save_npz(file := tmp_path / "x.npz", scipy.sparse.csr_array(EYE))
    data = file.read_bytes()
    file.write_bytes(data[:-6] + (1 << 20).to_bytes(4, "little") + data[-2:])  # where the directory starts
    assert zipfile.ZipFile(file).infolist()[0].header_offset < 0
    with pytest.raises(arraystore.InvalidError, match="before the start"):
        arraystore.import_file(file, tmp_path / "x.arr")


@pytest.mark.parametrize(
    "layout", ["fragments", "btree", "labtree", arraystore.ATMatrix(block=8, fanout=4)], ids=str
)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_checks_pass_what_resizing_leaves(fast_path, layout, sparse):
    """Writers remember the nodes that they write, so only a cold read meets the checks."""
    rng, expected = np.random.default_rng(0), np.triu(EYE + 1)
    with arraystore.save(fast_path, expected, layout=layout, sparse=sparse) as x:
        for shape in rng.integers(1, 60, (6, 2)).tolist():
            x.resize(shape)
            expected = np.pad(expected, (0, 60))[: shape[0], : shape[1]]
            x[shape[0] // 2 :, 0] = expected[shape[0] // 2 :, 0] = 3
            arraystore.clear_cache()
            assert np.array_equal(x[...].toarray() if sparse else x[...], expected)


def test_an_npz_member_without_a_name(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "x.npz", "w") as archive:
        archive.writestr("nameless", b"not an array")
    file.write_bytes(file.read_bytes().replace(b"nameless", bytes(8)))
    with pytest.raises(arraystore.InvalidError):
        arraystore.import_file(file, tmp_path / "x.arr")


def test_compacting_a_tree_that_is_wider_than_its_array(tmp_path):
    arraystore.save(path := tmp_path / "x.arr", EYE, layout="btree").close()
    editor = Editor(path)
    editor.fields["body"]["arrays"]["data"]["shape"] = [40, 30]
    editor.finish()
    with pytest.raises(CorruptionError, match="outside the array's shape"):
        arraystore.open(path, "r+").compact()


def test_a_sparse_product_of_a_tile_with_a_cell_outside_the_matrix(tmp_path):
    values = np.zeros((40, 40))
    values[:8, :8], values[[20, 31], [20, 31]] = 1, 2
    arraystore.save(
        path := tmp_path / "x.arr", values, sparse=True, layout=arraystore.ATMatrix(block=8)
    ).close()
    editor = Editor(path)
    tile = next(tile for tile in editor.roots["array/data"].children if tile.payload[2])  # the sparse one
    box = np.frombuffer(tile.payload, np.int64, 4, 24) + np.array([15, 0, 15, 0])
    tile.payload = tile.payload[:24] + box.tobytes() + tile.payload[56:]
    editor.store(tile)
    editor.link()
    editor.finish()
    with pytest.raises(CorruptionError, match="outside"):
        ops.matmul(arraystore.open(path), scipy.sparse.csr_array(EYE))


@pytest.mark.parametrize("fields", [{"bits": [1]}, {"encoding": "bitplanes", "sparse": True}], ids=str)
def test_options_that_no_writer_combines(tmp_path, fields):
    editor = twice_written(path := tmp_path / "x.arr")
    editor.fields["body"]["arrays"]["data"] |= fields
    editor.finish()
    with pytest.raises(CorruptionError, match="is malformed"):
        arraystore.open(path)


def test_a_commit_that_shrinks_an_array_without_saying_so(tmp_path):
    editor = twice_written(path := tmp_path / "x.arr")
    editor.fields["body"]["arrays"]["data"]["shape"] = [30, 40]
    editor.finish()
    with pytest.raises(CorruptionError, match="no commit says so"):
        uses.commit_beside(path, editor.number)


@pytest.mark.parametrize(
    "change", [{"width": True}, {"settings": {"clevel": 2**70}}, {"settings": {"clevel": "x"}}], ids=str
)
def test_a_stored_codec_that_cannot_be_used(tmp_path, change):
    arraystore.save(path := tmp_path / "x.arr", EYE, codec="blosc").close()
    editor = Editor(path)
    editor.fields["body"]["arrays"]["data"]["codec"] |= change
    editor.finish()
    with pytest.raises(arraystore.Error):
        arraystore.open(path, "r+")[...] = 2 * EYE
