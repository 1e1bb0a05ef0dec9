"""`export_file` takes expressions, dense and sparse, and writes what NumPy would compute."""

import stat

import numpy as np
import pytest
from scipy import sparse

import arraystore
from arraystore import export_file, import_file

VALUES = np.random.default_rng(0).poisson(0.4, (300, 12)).astype(float)
TRAIN = np.arange(300) % 3 > 0
BUILDS = {
    "scaled": lambda x: (x * np.arange(1, 13))[TRAIN],
    "function": lambda x: np.sqrt(x),
    "turned": lambda x: x.T,
}


@pytest.mark.filterwarnings("ignore:LIBSVM needs labels")
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "suffix", ["npy", "npz", "zarr", "h5", "tiledb", "lmdb", "csv", "parquet", "mtx", "libsvm", "tns"]
)
def test_every_format_gets_numpys_values(fast_folder, suffix, is_sparse):
    x = arraystore.save(fast_folder / "x.arr", VALUES, sparse=is_sparse)
    for name, build in BUILDS.items():
        export_file(x.T if name == "turned" else build(x.lazy()), target := fast_folder / f"{name}.{suffix}")
        found = import_file(target, fast_folder / f"{name}.arr")["X" if suffix == "libsvm" else "data"]
        assert found.sparse == (
            suffix in ("libsvm", "tns") or (is_sparse and suffix in ("npz", "tiledb", "mtx"))
        )
        assert np.array_equal(found[...].toarray() if found.sparse else found[...], build(VALUES))
    assert x.version == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda x: ((x - x.mean(0)) / x.std(0))[x[:, 0] > 0],
        lambda x: x + 1,
        lambda x: x.sum(),
        lambda x: x.max(1),
        lambda x: x[:0] > 1,
    ],
)
@pytest.mark.parametrize("suffix", ["npy", "zarr"])
def test_aggregates_masks_and_unwritten_cells(fast_folder, build, suffix):
    x, values = arraystore.create(fast_folder / "x.arr", (600, 12), "f8", tile=(100, 12)), np.zeros((600, 12))
    x[:300] = values[:300] = VALUES
    told = []
    export_file(build(x.lazy()), fast_folder / f"out.{suffix}", progress=lambda *pair: told.append(pair))
    found = import_file(fast_folder / f"out.{suffix}", fast_folder / "back.arr")["data"]
    np.testing.assert_allclose(np.asarray(found), build(values), atol=1e-12, strict=True)
    assert told[-1] == (found.nbytes, found.nbytes)


def test_an_export_is_as_private_as_each_store_that_it_reads(fast_folder):
    a, b = (arraystore.save(fast_folder / name, VALUES) for name in ("a.arr", "b.arr"))
    (fast_folder / "b.arr").chmod(0o700)
    export_file(a.lazy() + b, target := fast_folder / "sum.npy")
    assert not stat.S_IMODE(target.stat().st_mode) & 0o077


def test_a_transpose_larger_than_the_budget_is_read_about_once(fast_folder):
    values = np.random.default_rng(0).random((30_000, 100))
    x = arraystore.save(fast_folder / "x.arr", values, codec=None)
    arraystore.configure(memory="12MB")
    before = arraystore.io_stats()["bytes_read"]
    export_file(x.T, fast_folder / "turned.npy")
    assert arraystore.io_stats()["bytes_read"] - before < 1.5 * values.nbytes
    assert np.array_equal(np.load(fast_folder / "turned.npy"), values.T)


def test_a_changed_operand_leaves_no_file(fast_folder):
    x, operand = arraystore.save(fast_folder / "x.arr", np.ones((4000, 100))), np.ones((4000, 100))
    arraystore.configure(memory="8MB")
    with pytest.raises(arraystore.InvalidError, match="has changed since"):
        export_file(x.lazy() + operand, fast_folder / "out.npy", progress=lambda *_: operand.fill(2))
    assert [path.name for path in fast_folder.iterdir()] == ["x.arr"]


def test_a_huge_sparse_expression_needs_a_sparse_format(fast_folder):
    x = arraystore.save(fast_folder / "x.arr", sparse.coo_array(([1.0], ([5], [7])), shape=(10**9, 10**9)))
    with pytest.raises(arraystore.Error, match="sparse format"):
        export_file(2 * x.lazy(), fast_folder / "out.npy")
    export_file(2 * x.T, fast_folder / "out.npz")
    found = sparse.load_npz(fast_folder / "out.npz")
    assert (found.row.tolist(), found.col.tolist(), found.data.tolist()) == ([7], [5], [2.0])
