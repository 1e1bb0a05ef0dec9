"""Saving, reading and updating sparse arrays, against SciPy."""

import pickle

import numpy as np
import pytest
from scipy import sparse

import arraystore
from tests import internals


def scattered(shape, count, seed=0, dtype="float64"):
    rng = np.random.default_rng(seed)
    coords = tuple(rng.integers(0, length, count) for length in shape)
    return sparse.coo_array((rng.integers(1, 9, count).astype(dtype), coords), shape=shape)


def assert_same(got, wanted):
    got, wanted = sparse.coo_array(got), sparse.coo_array(wanted, copy=True)
    wanted.sum_duplicates()
    wanted.eliminate_zeros()
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_array_equal(got.coords, wanted.coords)
    np.testing.assert_array_equal(got.data, wanted.data)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_every_scipy_format(form, fast_path):
    matrix = scattered((30, 20), 100)
    for index, kind in enumerate([sparse.coo_array, sparse.coo_matrix]):
        x = arraystore.save(fast_path, kind(matrix).asformat(form), name=str(index))
        assert x.sparse and "sparse" in repr(x)
        assert_same(x[...], matrix)
        assert_same(pickle.loads(pickle.dumps(x))[3:9], matrix.tocsr()[3:9])


def test_unsorted_csr_with_duplicates_and_zeros_is_left_untouched(fast_path):
    parts = np.array([1.0, 2, 3, 0, 5, -5]), np.array([2, 0, 2, 1, 1, 1]), np.array([0, 3, 3, 6])
    matrix = sparse.csr_array(tuple(part.copy() for part in parts), shape=(3, 4))
    x = arraystore.save(fast_path, matrix)
    assert x.nnz == 2
    np.testing.assert_array_equal(np.asarray(x), matrix.toarray())
    np.testing.assert_array_equal(matrix.indices, parts[1])


def test_a_huge_matrix_costs_its_entries(matrix_layout, fast_path):
    side = 10**9
    matrix = scattered((side, side), 3000)
    x = arraystore.save(fast_path, matrix, layout=getattr(matrix_layout, "name", matrix_layout))
    assert x.nnz == 3000 and x.stats().stored_bytes < 200_000
    np.testing.assert_array_equal(x[matrix.row, matrix.col].toarray(), matrix.data)
    assert x[matrix.row[:50]].nnz == 50 and x[matrix.row[7], matrix.col[7]] == matrix.data[7]
    x[::2] = 0
    x[:, side // 2 :] = 0
    x.append(scattered((1, side), 5))
    assert x.nnz == 5 + np.count_nonzero((matrix.row % 2 == 1) & (matrix.col < side // 2))
    x.compact()
    for key in (..., np.s_[::2]):
        with pytest.raises(arraystore.InvalidError, match="would fill"):
            x[key] = 1


@pytest.mark.slow
def test_a_stream_larger_than_the_budget_is_sorted_on_disk(path, monkeypatch):
    arraystore.configure(memory="8MB")
    runs, spill = [], internals.find("sort_run_to_disk")
    internals.replace(monkeypatch, sort_run_to_disk=lambda *a: runs.append(spill(*a)))
    tensor = scattered((70, 90, 60), 300_000, dtype="int32")

    def stream():
        coords = np.empty((10_000, 3), np.int32)  # filled again and again, as readers do
        for start in range(0, tensor.nnz, len(coords)):
            coords[:] = np.transpose(tensor.coords)[start : start + len(coords)]
            yield coords, tensor.data[start : start + len(coords)]

    seen = []
    x = arraystore.save(path, stream(), shape=tensor.shape, progress=lambda *at: seen.append(at))
    assert len(runs) > 10 and seen[-1][0] == seen[-1][1]
    assert x.encoding == "alto" and list(x.interleave) == [2, 0, 1] * 6 + [0, 1]
    assert_same(x[...], tensor)
    coords = np.concatenate([coords for coords, _ in x.cells()])
    keys = np.zeros(len(coords), int)
    for place, axis in enumerate(x.interleave):  # the axis of each bit of the key, lowest first
        keys |= (coords[:, axis] & 1) << place
        coords[:, axis] >>= 1
    assert (keys[1:] > keys[:-1]).all()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (([[0, 5]], [1.0]), r"cell \(0, 5\) is outside"),
        (([[-1, 0]], [1.0]), "outside"),
        (([[0.5, 0]], [1.0]), "must be integers"),
        (([[0, 1, 2]], [1.0]), "must be integers"),
        (([[0, 1]], [1.0, 2.0]), "values of shape"),
        (([[0, 1]], [1.5]), "1.5"),
        (7, "must be a pair"),
    ],
)
def test_a_bad_batch_leaves_no_array(batch, message, fast_path):
    store = arraystore.Store(fast_path, "a")
    with pytest.raises(arraystore.Error, match=message):
        store.save("x", [(([0], [0]), [1]), batch], shape=(5, 5))
    assert "x" not in store


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fill_value": 1}, "fill value"),
        ({"fill_value": -0.0}, "fill value"),
        ({"dtype": "float16"}, "SciPy has no"),
        ({"shape": ()}, "0-d"),
        ({"encoding": "columns"}, "dense tiles"),
        ({"encoding": "csr", "shape": (2, 2, 2)}, "for matrices"),
        ({"encoding": "alto", "tile": (2, 2)}, "orders the cells"),
        ({"encoding": "alto", "layout": "btree"}, "orders the cells"),
        ({"encoding": "hicoo", "interleave": [0]}, "interleave"),
        ({"interleave": [0, 2]}, "from 0 to 1"),
        ({"encoding": "csr", "sparse": False}, "sparse=True"),
        ({"sparse": "yes"}, "True or False"),
    ],
)
def test_options_that_cannot_be_obeyed_are_refused(options, message, tmp_path):
    with pytest.raises(arraystore.Error, match=message):
        arraystore.create(tmp_path / "x", **{"shape": (4, 4), "sparse": True} | options)
    assert not (tmp_path / "x").exists()


def test_copies_between_dense_and_sparse(matrix_layout, fast_path):
    matrix = scattered((100, 90), 500)
    store = arraystore.Store(fast_path, "a")
    dense = store.save("dense", matrix, sparse=False, layout=matrix_layout)
    np.testing.assert_array_equal(dense[...], matrix.toarray())
    thin = store.save("thin", dense, sparse=True, layout=matrix_layout)
    assert_same(store.save("again", thin, dtype="float32", order="column")[...], matrix.astype("float32"))
    np.testing.assert_array_equal(store.save("back", thin, sparse=False)[...], matrix.toarray())
    dense.append(thin)
    dense[:100] = 2 * matrix
    np.testing.assert_array_equal(dense[...], sparse.vstack([2 * matrix, matrix]).toarray())
    assert dense.nnz == 2 * thin.nnz


def test_bits_decide_what_is_an_entry(matrix_layout, fast_path):
    x = arraystore.save(fast_path, np.array([[0.0, -0.0], [np.nan, 0.0]]), sparse=True, layout=matrix_layout)
    x.compact()
    assert x[...].data.tobytes() == np.array([-0.0, np.nan]).tobytes()


def test_deleting_everything_frees_everything(matrix_layout, fast_path):
    matrix = scattered((50, 50), 300)
    x = arraystore.save(fast_path, matrix, layout=matrix_layout)
    x[matrix.row, matrix.col] = 0
    x.compact()
    assert x.nnz == x.stats().tiles == 0


def test_compaction_rewrites_only_the_tiles_that_changed(path, monkeypatch):
    # A segment for each tile, as the tiles beside a changed one have to move.
    internals.replace(monkeypatch, segment_bytes=1, small_write_bytes=0)
    matrix = scattered((4000, 500), 100_000).tocsr()
    x = arraystore.save(path, matrix, layout=arraystore.Fragments(capacity=2000))
    x[5, 5] = x[3900, 7] = 77
    assert x.compact().bytes_written < x.stats().stored_bytes / 8
    matrix = matrix.tolil()
    matrix[5, 5] = matrix[3900, 7] = 77
    assert_same(x[...], matrix.tocsr())


def test_writers_rebase_or_conflict(matrix_layout, fast_path):
    matrix = scattered((200, 3000), 2000)
    ours = arraystore.save(fast_path, matrix, layout=matrix_layout)
    theirs, model = arraystore.open(fast_path, "r+"), matrix.toarray()
    with ours.transaction():
        ours[10:20] = matrix.tocsr()[:10]
        ours[[30, 40, 50]] = 0
        theirs[100, 1] = 5
    model[10:20], model[[30, 40, 50]], model[100, 1] = model[:10], 0, 5
    with ours.transaction():
        ours.append(matrix)
        theirs.append(2 * matrix)
    model = np.vstack([model, 2 * matrix.toarray(), matrix.toarray()])
    with pytest.raises(arraystore.ConflictError), ours.transaction():
        ours[[30, 40, 60]] = 0  # also the cells that are empty now
        theirs[40, 1] = 6
    model[40, 1] = 6
    ours.refresh()
    np.testing.assert_array_equal(ours[...].toarray(), model)


def test_damaged_regions_can_be_overwritten(matrix_layout, tmp_path):
    matrix = scattered((3000, 400), 30_000).tocsr()
    x = arraystore.save(tmp_path / "x", matrix, layout=getattr(matrix_layout, "name", matrix_layout))
    (segment,) = (tmp_path / "x/segments").iterdir()
    data = bytearray(segment.read_bytes())
    data[len(data) // 3] ^= 1
    segment.chmod(0o644)
    segment.write_bytes(data)
    arraystore.clear_cache()
    with pytest.raises(arraystore.CorruptionError, match=segment.name):
        x[...]
    try:
        x.verify()
    except arraystore.CorruptionError as error:  # kept, its traceback would keep the version from vacuum
        regions = error.regions["data"]
    for key in regions:
        x[key] = matrix[key]
    x.vacuum(keep=1)
    x.verify()
    assert_same(x[...], matrix)
