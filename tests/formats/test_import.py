import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import arraystore
from arraystore import ExistsError, InvalidError, NotFoundError, UnsupportedError, import_file
from tests.paths import DATASETS, ROOT

COVTYPE = DATASETS / "matrices/covtype.npz"
MATRIX = np.random.default_rng(0).random((3000, 40))

WRITERS = {
    "npy": ("in.npy", np.save),
    "stored": ("in.npz", lambda file, array: np.savez(file, data=array)),
    "deflated": ("in.npz", lambda file, array: np.savez_compressed(file, data=array)),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    name, writer = WRITERS[request.param]

    def write(array):
        writer(tmp_path / name, array)
        return tmp_path / name

    return write


@pytest.fixture
def pair(tmp_path):
    np.savez_compressed(tmp_path / "pair.npz", X=MATRIX, y=np.arange(3000))
    return tmp_path / "pair.npz"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(source, error, match, **options):
    before = contents(source.parent)
    with pytest.raises(error, match=match):
        import_file(source, source.parent / "new" / "out.arr", **options)
    assert contents(source.parent) == before


def npy_bytes(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


ARRAYS = {
    "matrix": MATRIX,
    "fortran": np.asfortranarray(MATRIX),
    "big-endian": MATRIX.astype(">f4"),
    "big-endian fortran complex": np.asfortranarray((MATRIX + 1j).astype(">c8")),
    "tensor": np.asfortranarray(np.arange(6000, dtype="i2").reshape(10, 20, 30)),
    "bool": MATRIX[:, 0] > 0.5,
    "times": np.arange(100).astype(">M8[ms]"),
    "odd bits": np.array([0x8000_0000, 0x7FC0_0123, 0x7F80_0001], ">u4").view(">f4"),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), "u1"),
}


@pytest.mark.parametrize("case", ARRAYS)
def test_every_bit_arrives(write, tmp_path, case):
    array = ARRAYS[case]
    with import_file(write(array), tmp_path / "out.arr") as store:
        result = store["data"][...]
        store.verify()
    assert (result.shape, result.dtype) == (array.shape, array.dtype.newbyteorder("="))
    assert result.tobytes() == (array if array.dtype.isnative else array.byteswap()).tobytes()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("tile", [(256, 40), (500, 7)])
def test_any_tiling_of_either_order(write, tmp_path, tile, order):
    source = write(np.asarray(MATRIX, order=order))
    with import_file(source, tmp_path / "out.arr", name="m", tile=tile) as store:
        assert store["m"].tile == tile
        np.testing.assert_array_equal(store["m"][...], MATRIX)
    assert sorted(tmp_path.iterdir()) == [source, tmp_path / "out.arr"]


def test_whole_rows_of_an_archive_need_no_temporary_file(pair, tmp_path, monkeypatch):
    monkeypatch.delattr("tempfile.TemporaryFile")
    with import_file(pair, tmp_path / "out.arr", members="X", tile=(100, 40)) as store:
        np.testing.assert_array_equal(store["X"][...], MATRIX)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(tmp_path, version):
    (tmp_path / "IN.NPY").write_bytes(npy_bytes(MATRIX, version))
    with import_file(str(tmp_path / "IN.NPY"), str(tmp_path / "a" / "b" / "out.arr")) as store:
        np.testing.assert_array_equal(store["data"][...], MATRIX)


def test_members_join_an_existing_store_in_one_commit(pair, tmp_path):
    with arraystore.save(tmp_path / "out.arr", np.ones(3), name="old") as old:
        before = old.version
    calls = []
    with import_file(pair, tmp_path / "out.arr", progress=lambda *call: calls.append(call)) as store:
        assert sorted(store) == ["X", "old", "y"] and store.version == before + 1
        np.testing.assert_array_equal(store["y"][...], np.arange(3000))
    total = MATRIX.nbytes + 3000 * 8
    assert calls == sorted(calls) and calls[-1] == (total, total)


def test_picking_and_naming_members(pair, tmp_path):
    assert_refused(pair, NotFoundError, "no array 'z'; it has 'X', 'y'", members=["X", "z"])
    assert_refused(pair, InvalidError, "pick one", name="both")
    assert_refused(pair, InvalidError, "members is empty", members=[])
    with import_file(pair, tmp_path / "out.arr", members=["y", "y"], name="labels") as store:
        assert list(store) == ["labels"]


def test_an_existing_name_is_replaced_only_on_request(pair, tmp_path):
    arraystore.save(tmp_path / "out.arr", np.ones(3), name="y").close()
    before = contents(tmp_path)
    with pytest.raises(ExistsError):
        import_file(pair, tmp_path / "out.arr")
    assert contents(tmp_path) == before
    with import_file(pair, tmp_path / "out.arr", overwrite=True) as store:
        assert store["y"].shape == (3000,)


def test_a_foreign_folder_is_refused(pair, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    before = contents(tmp_path)
    with pytest.raises(arraystore.Error):
        import_file(pair, tmp_path / "mine", overwrite=True)
    assert contents(tmp_path) == before


def test_a_store_created_meanwhile_survives(pair, tmp_path):
    def intrude(done, total):
        if not (tmp_path / "out.arr").exists():
            arraystore.save(tmp_path / "out.arr", np.ones(3), name="theirs").close()

    with pytest.raises(ExistsError, match="during the import"):
        import_file(pair, tmp_path / "out.arr", progress=intrude)
    assert list(arraystore.Store(tmp_path / "out.arr")) == ["theirs"]
    assert sorted(tmp_path.iterdir()) == [tmp_path / "out.arr", pair]


def test_an_interrupt_leaves_nothing(pair):
    def interrupt(done, total):
        raise KeyboardInterrupt

    assert_refused(pair, KeyboardInterrupt, None, progress=interrupt)


@pytest.mark.parametrize("kept", [0, 5, 60, -1000, -1])
def test_truncated_files(write, kept):
    source = write(MATRIX)
    source.write_bytes(source.read_bytes()[:kept])
    assert_refused(source, InvalidError, "truncated")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_the_last_member_commits_nothing(tmp_path, save, order):
    source = tmp_path / "in.npz"
    save(source, good=np.ones(10), bad=np.asarray(MATRIX, order=order))
    damaged = bytearray(source.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    source.write_bytes(damaged)
    assert_refused(source, InvalidError, "'bad' in .* is damaged")

    arraystore.save(tmp_path / "old.arr", np.ones(3)).close()
    before = contents(tmp_path)
    with pytest.raises(InvalidError, match="damaged"):
        import_file(source, tmp_path / "old.arr")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_damage_anywhere_in_an_archive_is_refused_or_harmless(tmp_path):
    source, array = tmp_path / "in.npz", np.arange(20)
    np.savez_compressed(source, a=array)
    intact = source.read_bytes()
    for position in range(len(intact)):
        source.write_bytes(intact[:position] + bytes([intact[position] ^ 0x91]) + intact[position + 1 :])
        try:
            store = import_file(source, tmp_path / f"{position}.arr")
        except arraystore.Error:
            assert not (tmp_path / f"{position}.arr").exists()
        else:
            with store:
                np.testing.assert_array_equal(store["a"][...], array)


@pytest.mark.parametrize(
    ("content", "error", "match"),
    [
        (b"1,2,3\n4,5,6\n", InvalidError, "not in NumPy's .npy format"),
        (b"PK\x03\x04 and so on", InvalidError, "looks like an .npz"),
        (b"\x93NUMPY\x09\x00 and so on", UnsupportedError, "version 9"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", InvalidError, "the limit is 10,000"),
        (npy_bytes(np.ones(3)).replace(b"'shape': (", b"'shape': ["), InvalidError, "damaged header"),
        (npy_bytes(np.ones(3)).replace(b"(3,), ", b"(-3,),"), InvalidError, "damaged header"),
        (npy_bytes(np.ones(3)) * 2, InvalidError, "data after its array"),
        (npy_bytes(np.array([{}, None])), UnsupportedError, "pickled"),
        (npy_bytes(np.zeros(2, "i4,f4")), UnsupportedError, "only numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_npy_files(tmp_path, content, error, match):
    (tmp_path / "in.npy").write_bytes(content)
    assert_refused(tmp_path / "in.npy", error, match)


def test_a_member_that_cannot_be_stored_can_be_left_out(tmp_path):
    np.savez(tmp_path / "in.npz", X=MATRIX, names=np.zeros(2, "i4,f4"))
    assert_refused(tmp_path / "in.npz", UnsupportedError, "'names' in .*--member")
    with import_file(tmp_path / "in.npz", tmp_path / "out.arr", members="X") as store:
        assert list(store) == ["X"]


def test_unusual_archives(tmp_path):
    np.savez(tmp_path / "in.npz")
    assert_refused(tmp_path / "in.npz", InvalidError, "holds no arrays")
    with zipfile.ZipFile(tmp_path / "in.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.npy", npy_bytes(np.ones(3)))
    assert_refused(tmp_path / "in.npz", UnsupportedError, "unpack it first")


def test_the_format_can_be_named(tmp_path):
    source = tmp_path / "in.bin"
    assert_refused(source, FileNotFoundError, "in.bin")
    source.write_bytes(npy_bytes(MATRIX))
    assert_refused(source, UnsupportedError, "suffix")
    assert_refused(source, UnsupportedError, "unknown format 'registry'", format="registry")
    with import_file(source, tmp_path / "out.arr", format="npy") as store:
        np.testing.assert_array_equal(store["data"][...], MATRIX)


MEASURE = """
import sys, arraystore
from tools.bench.probes import peak_bytes
arraystore.configure(memory=16 << 20)
arraystore.import_file(sys.argv[1], sys.argv[1] + ".arr")
before = peak_bytes()
arraystore.import_file(sys.argv[2], sys.argv[2] + ".arr")
print(peak_bytes() - before)
"""


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("order", "CF")
def test_a_large_file_is_streamed_within_the_budget(write, tmp_path, order):
    small = write(MATRIX[:10])
    small = small.rename(small.with_stem("small"))
    large = write(np.full((40_000, 256), 0.1, order=order))  # five times the budget
    growth = subprocess.check_output([sys.executable, "-c", MEASURE, small, large], cwd=ROOT)
    assert int(growth) <= 1.25 * (16 << 20)


@pytest.mark.skipif(not COVTYPE.exists(), reason="the Covertype data is not beside the checkout")
def test_covertype(tmp_path):
    with import_file(COVTYPE, tmp_path / "out.arr") as store, np.load(COVTYPE) as expected:
        assert sorted(store) == ["X", "y"]
        assert all(np.array_equal(store[name][...], expected[name]) for name in store)


def test_text_members_of_an_npz(fast_path):
    words = np.array([["é", ""], ["a😀", "xyz"]])
    members = {"c": words, "f": words.T, "big": words.astype(">U3"), "one": np.array("hi"), "none": words[:0]}
    np.savez_compressed(
        path := fast_path.with_suffix(".npz"), n=np.ones(2), raw=np.strings.encode(words), **members
    )
    store = arraystore.import_file(path, fast_path, dtype="f4")
    for name, values in (members | {"raw": words, "n": np.ones(2)}).items():
        assert store[name][...].tolist() == values.tolist()
    np.savez(path, raw=np.array([b"\xff"]))
    with pytest.raises(arraystore.InvalidError, match=r"'raw'.*valid text"):
        arraystore.import_file(path, fast_path, overwrite=True)
