"""What is removed from a store leaves its files, and never enters a copy's. Files are searched byte by byte."""

import os
import tracemalloc
from contextlib import suppress
from datetime import timedelta

import numpy as np
import pytest
import scipy.sparse

import arraystore
from arraystore import Store
from tests import internals

SHAPE = (96, 40)
LAYOUTS = {
    "fragments": arraystore.Fragments(capacity=200),
    "btree": arraystore.BTree(capacity=64, fanout=4),
    "labtree": arraystore.LABTree(capacity=64, fanout=4),
    "atmatrix": arraystore.ATMatrix(block=8, fanout=4),
}
each_kind = pytest.mark.parametrize(
    ("name", "sparse"), [(name, sparse) for name in LAYOUTS for sparse in (False, True)]
)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def found_in(folder, values):
    """Those of these float64 values whose bytes are anywhere in the folder's files."""
    data = b"".join(contents(folder).values()) + bytes(8)
    words = [np.frombuffer(data, "u8", (len(data) - start) // 8, start) for start in range(8)]
    return set(np.intersect1d(np.concatenate(words), np.array([*values], "f8").view("u8")).view("f8")) - {0}


def dense(x):
    return x[...].toarray() if x.sparse else x[...]


class Editor:
    """Makes random changes to array "x" and to a NumPy model, and remembers every value that it ever wrote."""

    def __init__(self, store, name, sparse, seed):
        self.store, self.sparse, self.written = store, sparse, set()
        rng = self.rng = np.random.default_rng(seed)
        options = {"layout": LAYOUTS[name], "tile": (32, 32), "codec": None, "sparse": sparse}
        if name == "fragments":
            options["encoding"] = str(
                rng.choice(["auto", "csr-vi", "alto"] if sparse else ["auto", "dictionary"])
            )
            options["order"] = str(rng.choice(["row", "column", "z"]))
        if options.get("encoding") == "alto":  # it orders the cells itself
            del options["tile"], options["order"]
        self.model = self.values(SHAPE)
        with store.transaction():  # so that the arrays share a segment
            store.save("other", np.arange(500.0))
            self.x = store.save("x", self.model, **options)

    def values(self, shape):
        """New ones each time, and often few enough for a dictionary."""
        rng = self.rng
        values = rng.choice(rng.random(rng.choice([5, 5000])), shape)
        values *= rng.random(shape) < rng.choice([0.05, 0.5] if self.sparse else [1])
        self.written.update(values.ravel())
        return values

    def key(self):
        rng, shape = self.rng, self.model.shape
        if rng.random() < 0.4:
            return np.unravel_index(rng.choice(self.model.size, rng.choice([1, 60]), replace=False), shape)
        return tuple(slice(start := rng.integers(n), start + rng.choice([2, 20, 70])) for n in shape)

    def write(self):
        key = self.key()
        self.x[key] = self.model[key] = self.values(self.model[key].shape) * (self.rng.random() < 0.7)

    def append(self):
        self.x.append(rows := self.values((self.rng.integers(1, 40), self.model.shape[1])))
        self.model = np.concatenate([self.model, rows])

    def resize(self):
        shape = tuple(int(self.rng.integers(20, n + 10)) for n in self.model.shape)
        self.x.resize(shape)
        self.model = np.pad(self.model, (0, 10))[: shape[0], : shape[1]].copy()

    def transact(self):
        with self.store.transaction(buffer=1):
            self.write()
            with suppress(ZeroDivisionError), self.store.transaction():
                self.x[...] = self.values(self.model.shape)
                raise ZeroDivisionError
            self.write()
            self.write()

    def edit(self, steps):
        for step in self.rng.choice([self.write] * 3 + [self.append, self.resize, self.transact], steps):
            step()


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("whole", [True, False], ids=["store", "array"])
def test_compact_and_vacuum_leave_only_the_live_values(fast_path, name, sparse, whole):
    store = Store(fast_path, "a")
    editor = Editor(store, name, sparse, seed=[len(name), sparse, whole])
    handle = store if whole else editor.x
    for _ in range(4):
        editor.edit(4)
        advice, done = store.stats().advice.compact, handle.compact()
        assert advice is None or done.bytes_written <= advice.bytes_to_write
        handle.vacuum(keep=1)
        assert found_in(fast_path, editor.written) <= set(editor.model.ravel())
        arraystore.clear_cache()
        np.testing.assert_array_equal(dense(editor.x), editor.model)
        before = contents(fast_path)
        assert handle.compact().bytes_written == 0 and contents(fast_path) == before
    assert len(found_in(fast_path, editor.written)) > 10  # so the search does see stored values
    np.testing.assert_array_equal(store["other"][...], np.arange(500.0))


@pytest.mark.slow
@each_kind
def test_a_copy_holds_only_what_its_version_and_tags_read(fast_folder, name, sparse):
    source = fast_folder / "source"
    store = Store(source, "a")
    editor, tags = Editor(store, name, sparse, seed=[len(name), sparse]), {}
    for turn in range(4):
        editor.edit(3)
        before = contents(source)
        for with_tags in (False, True):
            target = fast_folder / f"{turn}-{with_tags}"
            store.copy_to(target, tags=with_tags)
            models = {None: editor.model} | (tags if with_tags else {})
            assert found_in(target, editor.written) <= {v for each in models.values() for v in each.ravel()}
            for version, model in models.items():
                np.testing.assert_array_equal(
                    dense(arraystore.open(target, name="x", version=version)), model
                )
            assert Store(target).stats().live_bytes and Store(target).verify()
        assert contents(source) == before
        store.tag(f"t{turn}")
        tags[f"t{turn}"] = editor.model.copy()


def test_tags_share_the_tiles_that_a_copy_rewrites(fast_path, fast_folder):
    model = np.random.default_rng(0).random((600, 50))
    secrets = model[::20, 7].copy()
    x = arraystore.save(fast_path, model, tile=(20, 50))
    x[::20, 7] = -1
    for turn in range(6):
        x.tag(f"t{turn}")
        x[turn, 0] = turn
    assert x.copy_to(fast_folder / "copy").bytes_written < 1.2 * model.nbytes
    assert not found_in(fast_folder / "copy", secrets)
    assert arraystore.open(fast_folder / "copy", version="t0")[5, 0] == model[5, 0]


def test_a_copy_does_not_say_where_a_deleted_entry_was(fast_path, fast_folder):
    x = arraystore.save(fast_path, scipy.sparse.eye_array(3000, format="csr"))
    x[np.arange(3000), np.arange(3000)] = 0
    assert x.copy_to(fast_folder / "copy").bytes_written == 0


@pytest.mark.slow
def test_a_copy_of_overwritten_tiles_stays_within_the_budget(path, tmp_path):
    model = np.random.default_rng(0).random((2500, 1000))
    x = arraystore.save(path, model, tile=(32, 1000))
    secrets = model[::30, 5].copy()
    x[::30, 5] = model[::30, 5] = 0
    arraystore.configure(memory="2MB")
    tracemalloc.start()
    try:
        x.copy_to(tmp_path / "copy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    data = b"".join(contents(tmp_path / "copy").values())
    assert peak < 2_000_000 and not any(value.tobytes() in data for value in secrets[::10])
    np.testing.assert_array_equal(arraystore.open(tmp_path / "copy")[...], model)


def _delete_array(store):
    store.save("secret", np.ones(3))
    del store["secret"]


def _delete_attribute(attrs):
    attrs["secret"] = "secret"
    del attrs["secret"]


def _write_and_clear(store):
    with store.transaction(buffer=1):  # only the record of what it wrote is left in its segment
        store["empty"][::2] = np.frombuffer(b"secret.." * 499 + b"distinct", "f8")
        store["empty"][::2] = 0


def _die_while_writing(store):
    if (pid := os.fork()) == 0:
        with (other := Store(store.path, "r+")).transaction(buffer=1):
            other["empty"][:] = np.frombuffer(b"secret.." * 999 + b"distinct", "f8")
            os._exit(0)
    os.waitpid(pid, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "remove",
    [
        _delete_array,
        lambda store: _delete_attribute(store.attrs),
        lambda store: _delete_attribute(store["empty"].attrs),
        _write_and_clear,
        _die_while_writing,
    ],
)
def test_what_the_last_commit_removed_goes_though_no_array_changes(fast_path, fast_folder, remove):
    store = Store(fast_path, "a")
    store.create("empty", 1000, layout="btree", codec=None)
    remove(store)
    store.vacuum(keep=1)
    assert b"secret" in b"".join(contents(fast_path).values())
    store.copy_to(fast_folder / "copy")
    version = store.compact().version
    store.vacuum(keep=1)
    assert b"secret" not in b"".join(contents(fast_folder).values())
    assert store.compact().version == version == store.version


def test_in_a_bucket(s3_path, tmp_path):

    store = Store(s3_path, "a")
    editor, files = Editor(store, "fragments", False, seed=0), internals.files_at(s3_path)
    editor.edit(5)
    store.compact()
    store.vacuum(keep=1, older_than=timedelta(0))
    for name in files.names("segments"):
        (tmp_path / name).write_bytes(files.read(f"segments/{name}"))
    assert found_in(tmp_path, editor.written) == set(editor.model.ravel()) - {0}
    assert store.compact().bytes_written == 0


def test_compaction_rewrites_only_the_segments_that_changed(path):
    rows = np.random.default_rng(0).random((2048, 100))
    x = arraystore.save(path, rows, tile=(256, 100), codec=None)
    for _ in range(4):
        x.append(rows)
    assert 0 < x.compact().bytes_written < rows.nbytes / 50
    x[5, 5] = 0
    assert rows.nbytes / 8 < x.compact().bytes_written < 1.1 * 2**20


def test_a_copy_is_cut_into_segments_that_compact_apart(path, tmp_path, monkeypatch):
    internals.replace(monkeypatch, segment_bytes=1 << 20)
    model = np.random.default_rng(0).random((8192, 100))
    arraystore.save(path, model, tile=(256, 100)).copy_to(tmp_path / "copy")
    x = arraystore.open(tmp_path / "copy", "r+")
    assert x.compact().bytes_written == 0
    x[3000, 5] = 0
    assert x.compact().bytes_written < model.nbytes / 3
