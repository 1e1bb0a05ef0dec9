"""SciPy's .npz, sparse TileDB and AnnData, and what holds for every sparse format."""

import subprocess
import sys

import numpy as np
import pytest
import tiledb
from scipy import sparse

import arraystore
from arraystore import export_file
from tests.formats.sparse.sparse_checks import assert_refused, imported, listed, scattered, values_of
from tests.formats.test_import import MEASURE, ROOT

MATRIX = scattered((300, 200), 12_000)


@pytest.fixture
def small_batches():
    arraystore.configure(memory=8 << 20)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.filterwarnings("ignore:Constructing a DIA")
def test_every_scipy_format_is_imported(fast_folder, small_batches, format):
    for matrix in (MATRIX, scattered((6, 100), 0)):
        saved = matrix.tobsr((3, 100)) if format == "bsr" else matrix.asformat(format)
        sparse.save_npz(fast_folder / "a.npz", saved)
        assert listed(values_of(fast_folder / "a.npz")) == listed(matrix)


def test_unsorted_and_repeated_indices_are_summed(fast_folder, small_batches):
    indices = np.random.default_rng(0).integers(0, 9000, 20_000)
    matrix = sparse.csr_array((np.arange(20_000), indices, [0, 0, 3000, 19_000, 20_000]), (4, 9000))
    sparse.save_npz(fast_folder / "a.npz", matrix)
    assert listed(values_of(fast_folder / "a.npz")) == listed(matrix)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"indices": [0, 2]}, "index 2 on an axis of length 2"),
        ({"indices": [0, -1]}, "index -1"),
        ({"indptr": [0, 2, 1]}, "does not rise"),
        ({"indptr": [0, 1, 10**18]}, "does not rise"),
        ({"shape": [10**18, 2]}, "indptr should be"),
    ],
)
def test_a_damaged_matrix_is_refused(fast_folder, change, match):
    whole = {"format": "csr", "shape": [2, 2], "data": [1, 2], "indices": [0, 1], "indptr": [0, 1, 2]}
    np.savez(fast_folder / "a.npz", **whole | change)
    assert_refused(fast_folder / "a.npz", match)


@pytest.mark.parametrize(
    ("shape", "count", "asked", "format"),
    [
        ((20_000, 9), 12_000, None, "csr"),
        ((5, 5), 0, None, "csr"),
        ((30, 20), 99, "coo", "coo"),
        ((2**40, 9), 99, None, "coo"),
        ((30, 20, 10), 99, None, "coo"),
        ((30,), 9, None, "coo"),
    ],
)
def test_npz_export(fast_folder, small_batches, shape, count, asked, format):
    matrix = scattered(shape, count, "f4")
    x = arraystore.save(fast_folder / "x.arr", matrix, attrs={"columns": ["é"]})
    export_file(x, target := fast_folder / "x.npz", sparse_format=asked)
    peer = sparse.load_npz(target)
    assert (peer.format, peer.dtype, listed(peer)) == (format, np.float32, listed(matrix))
    with arraystore.import_file(target, fast_folder / "y.arr") as store:
        assert (store["data"].shape, store["data"].nnz) == (shape, matrix.nnz)
        assert store["data"].attrs["columns"] == ["é"]


@pytest.mark.parametrize(("shape", "count"), [((300, 2**40), 12_000), ((9, 8, 7), 50), ((4, 4), 0)])
def test_tiledb_both_ways(fast_folder, small_batches, shape, count):
    matrix = scattered(shape, count, "i2")
    export_file(
        arraystore.save(fast_folder / "x.arr", matrix, attrs={"unit": "m"}), target := fast_folder / "x.tdb"
    )
    with tiledb.open(str(target)) as array:
        cells = array.multi_index[:]
        coords = [cells.pop(f"d{axis}") for axis in range(len(shape))]
        assert listed(sparse.coo_array((*cells.values(), coords), array.shape)) == listed(matrix)
    found, attrs = imported(target)["data"]
    assert (listed(found), found.dtype, attrs) == (listed(matrix), np.int16, {"unit": "m"})


@pytest.mark.parametrize(("duplicates", "twice"), [(False, 5), (True, 6)])
def test_another_programs_tiledb(fast_folder, duplicates, twice):
    domain = tiledb.Domain(tiledb.Dim("i", (-5, 4), 2, dtype="i4"), tiledb.Dim("j", (1, 3), 2, dtype="u8"))
    attrs = [tiledb.Attr("a", "f4"), tiledb.Attr("b", "i8")]
    schema = tiledb.ArraySchema(domain, attrs, sparse=True, allows_duplicates=duplicates)
    tiledb.Array.create(uri := str(fast_folder / "a.tdb"), schema)
    for time, (rows, columns, values) in enumerate([([-5, 3], [3, 1], [1, 2]), ([-5], [3], [5])], 1):
        with tiledb.open(uri, "w", timestamp=time) as out:
            out[rows, columns] = {"a": np.array(values), "b": -np.array(values)}
    found = imported(fast_folder / "a.tdb")
    assert listed(found["b"][0]) == ((10, 3), [(0, 2, -twice), (8, 0, -2)])
    assert found["a"][1] == {"tiledb_origin": [-5, 1]}


@pytest.mark.slow
@pytest.mark.parametrize(("capacity", "fragments"), [(300_000, 1), (50_000, 6)])
def test_tiledb_tiles_beyond_the_budget_are_refused(fast_folder, small_batches, capacity, fragments):
    domain = tiledb.Domain(tiledb.Dim("i", (0, 10**6), 10**6, dtype="i8"))
    schema = tiledb.ArraySchema(domain, [tiledb.Attr("a", "f8")], sparse=True, capacity=capacity)
    tiledb.Array.create(uri := str(fast_folder / "a.tdb"), schema)
    with tiledb.open(uri, "w") as out:
        for first in range(fragments):
            out[np.arange(first, 300_000, fragments)] = np.ones(capacity)
    assert_refused(fast_folder / "a.tdb", "raise the .*budget", arraystore.BudgetError)
    arraystore.configure(memory=80 << 20)
    assert values_of(fast_folder / "a.tdb", "a").nnz == 300_000


@pytest.mark.parametrize("suffix", [".npz", ".tdb", ".mtx", ".tns", ".svm"])
@pytest.mark.filterwarnings("ignore:LIBSVM needs labels")
def test_progress_rises_to_one_total(fast_folder, small_batches, suffix):
    x = arraystore.save(fast_folder / "x.arr", scattered((300, 2000), 40_000, "i1"))
    target, out, back = fast_folder / f"x{suffix}", [], []
    export_file(x, target, progress=lambda *step: out.append(step))
    imported(target, progress=lambda *step: back.append(step))
    for steps in (out, back):
        done, totals = zip(*steps, strict=True)
        assert (list(done), set(totals)) == (sorted(done), {done[-1]})
        assert len(set(done)) > 2


def test_import_into_a_bucket(fast_folder, s3_path):
    (source := fast_folder / "a.svm").write_text("1 2:5\n-1 1:3\n")
    with pytest.raises(arraystore.InvalidError):
        arraystore.import_file(source, s3_path, dtype="bool")
    with arraystore.import_file(source, s3_path) as store:
        assert (store["X"][...].toarray().tolist(), store["y"][...].tolist()) == ([[0, 5], [3, 0]], [1, -1])
    assert list(fast_folder.iterdir()) == [source]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_large_text_file_is_streamed_within_the_budget(tmp_path):
    entries = "".join(f"{i * 37 % 1000 + 1} {i + 1} 0.1234567890123456789012345\n" for i in range(1000))
    for name, copies in (("small.mtx", 1), ("large.mtx", 1000)):  # twice the budget
        header = f"%%MatrixMarket matrix coordinate real general\n1000 1000 {1000 * copies}\n"
        (tmp_path / name).write_text(header + entries * copies)
    command = [sys.executable, "-c", MEASURE, tmp_path / "small.mtx", tmp_path / "large.mtx"]
    assert int(subprocess.check_output(command, cwd=ROOT)) <= 1.25 * (16 << 20)


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("backend", ["hdf5", "zarr"])
@pytest.mark.filterwarnings("ignore:Writing zarr v2")
def test_a_backed_matrix_of_anndata_stays_sparse_and_is_streamed(
    fast_path, small_batches, format, backend, monkeypatch
):
    import anndata
    import zarr

    expected = sparse.random_array((900, 400), density=0.3, format=format, dtype="f4", rng=0)
    if backend == "hdf5":
        anndata.AnnData(expected).write_h5ad(source := fast_path.with_suffix(".h5ad"))
        backed = anndata.read_h5ad(source, backed="r").X
    else:
        anndata.AnnData(expected).write_zarr(source := fast_path.with_suffix(".zarr"))
        backed = anndata.io.sparse_dataset(zarr.open_group(source, mode="r")["X"])
    vector, lengths = type(backed.group["data"]), []
    fetch = vector.__getitem__
    monkeypatch.setattr(vector, "__getitem__", lambda *key: lengths.append(len(part := fetch(*key))) or part)
    x = arraystore.save(fast_path, backed)
    assert x.sparse and 0 < max(lengths) < expected.nnz // 2
    x.append(backed)
    assert (x[...] != sparse.vstack([expected, expected])).nnz == 0
    dense = arraystore.save(fast_path, backed, name="dense", sparse=False)
    assert np.array_equal(dense[...], expected.toarray())
