"""Work on sparse arrays costs their entries, stays in the budget, and gives back what it reserved."""

import numpy as np
import pytest
from scipy import sparse

import arraystore
from arraystore import ops
from tests import internals
from tests.sparse.test_storing import assert_same, scattered

SIDE = 10**9


def listed(x):
    return {
        tuple(cell): value
        for at, values in x.cells()
        for cell, value in zip(at.tolist(), values, strict=True)
    }


def test_a_sparse_row_is_repeated_by_its_entries(fast_path):
    x = arraystore.create(fast_path, (SIDE, SIDE), "f8", sparse=True)
    x[1, 1] = x[200, 1] = 9
    x[:100] = sparse.coo_array(([1, 2], ([0, 0], [3, SIDE - 1])), shape=(1, SIDE))
    x[[500, 7]] = sparse.coo_array(([4], ([5],)), shape=(SIDE,))
    wanted = {(i, j): value for i in range(100) if i != 7 for j, value in [(3, 1), (SIDE - 1, 2)]}
    assert listed(x) == wanted | {(200, 1): 9, (7, 5): 4, (500, 5): 4}
    with pytest.raises(arraystore.InvalidError, match="would fill 5,000,000,000 cells"):
        x[...] = sparse.coo_array((np.ones(5), (np.arange(5),)), shape=(SIDE,))
    with pytest.raises(ValueError, match="could not broadcast"):
        x[:3] = sparse.coo_array((2, SIDE))
    x[...] = sparse.coo_array((np.zeros(5), (np.arange(5),)), shape=(SIDE,))  # stored zeros are not repeated
    assert x.nnz == 0


def test_a_thin_dense_value_is_repeated_by_its_entries(fast_path):
    x = arraystore.create(fast_path, (10**6, 10**6), "i4", sparse=True)
    column = np.zeros((10**6, 1))
    column[[4, 6], 0] = 2.5, 0.5
    x[:, :10_000] = column
    assert listed(x) == {(4, j): 2 for j in range(10_000)}


def test_a_dense_array_with_few_written_cells_is_copied_by_those(fast_path):
    source = arraystore.create(fast_path, (SIDE, SIDE), "f4", name="source")
    source[3, SIDE - 1] = 5
    x = arraystore.save(fast_path, scattered((SIDE, SIDE), 9))
    x[...] = source
    x.append(source)
    assert listed(x) == {(3, SIDE - 1): 5, (SIDE + 3, SIDE - 1): 5}


def test_paired_indices_beside_a_long_slice(fast_path):
    t = arraystore.create(fast_path, (100, SIDE, 100), "f8", sparse=True)
    t[1, 5, 1] = t[1, 5, 2] = t[2, 6, 2] = 9
    i = np.append(np.arange(100), 2)
    t[i, :, i] = sparse.coo_array(([3, 4, 5], ([0, 2, 100], [SIDE - 1, 7, 8])), shape=(101, SIDE))
    assert listed(t) == {(0, SIDE - 1, 0): 3, (1, 5, 2): 9, (2, 8, 2): 5}
    t[i, :, i] = 0
    assert listed(t) == {(1, 5, 2): 9}


@pytest.mark.parametrize("own", [(30, 1, 1), (1, 20, 10), (10,), (1, 1, 20, 1)])
@pytest.mark.parametrize("key", [np.s_[...], np.s_[::-1, :, np.arange(10) % 7]], ids=["all", "picked"])
def test_broadcast_values_match_numpy(own, key, fast_path, monkeypatch):
    internals.replace(monkeypatch, eager_broadcast_cells=1, few_sparse_cells=1)
    model, value = scattered((30, 20, 10), 500).toarray(), scattered(own, 6, seed=1)
    x = arraystore.save(fast_path, model, sparse=True)
    x[key], model[key] = value, value.toarray()
    assert_same(x[...], model)


def test_sparse_masks_read_by_their_entries(fast_path):
    matrix = scattered((10**6, 10**6), 50).tocsr()
    x = arraystore.save(fast_path, matrix)
    for mask in (matrix > 4, arraystore.save(fast_path, x > 4, name="mask")):
        np.testing.assert_array_equal(x[mask], matrix.data[matrix.data > 4])
    assert x[matrix > 9].shape == (0,)
    with pytest.raises(IndexError, match="did not match"):
        x[matrix[1:] > 4]


def test_a_result_of_too_many_rows_is_refused(fast_path):
    x = arraystore.save(fast_path, scattered((2**40, 5), 9))
    for read in (lambda: x[...], lambda: x[::-2], lambda: x[:, :2], (2 * x).compute):
        with pytest.raises(arraystore.BudgetError, match=r"read fewer rows at a time"):
            read()
    assert x[:, 0].shape == (2**40,)


def test_dense_tiles_of_an_at_matrix_go_straight_into_rows(fast_path, monkeypatch):
    model = scattered((100, 120), 200, dtype="float32").toarray()
    model[:32, 32:64], model[16:48, 96:], model[64:, :16] = 1, 2, np.arange(16)
    model[3, 40], model[4, 41] = 0, np.nan
    x = arraystore.save(fast_path, model, sparse=True, layout=arraystore.ATMatrix(block=8, capacity=20))
    internals.replace(monkeypatch, rows_from_entries=None)
    monkeypatch.setattr(sparse.csr_array, "sort_indices", None)
    for key in (slice(None), slice(20, 70), np.array([70, 3, 99, 3, 50, 4])):
        found, wanted = x[key], sparse.csr_array(model[key])
        for part in ("indptr", "indices", "data"):
            np.testing.assert_array_equal(getattr(found, part), getattr(wanted, part))


@pytest.mark.parametrize("rank", [4, 8])
def test_a_tensor_saved_under_a_large_budget_is_contracted_under_a_small_one(rank, fast_path):
    tensor = scattered((50,) * rank, 140_000)
    t = arraystore.save(fast_path, tensor)
    assert max(cells.nbytes for cells in internals.entries_by_piece(t)) <= 5 << 20
    arraystore.configure(memory="32MB")
    assert ops.ttv(t, np.ones(50), 0).sum() == tensor.data.sum()


def test_a_failed_save_gives_back_its_reservations(fast_path):
    x = arraystore.save(fast_path, scattered((300, 300), 40_000) / 7)
    before = internals.reserved()
    for data, options in [(x * 2, {}), (x + x.T, {}), (x, {"layout": "atmatrix"}), (x.T, {"sparse": False})]:
        with pytest.raises(arraystore.InvalidError) as kept:  # as a notebook keeps the last error
            arraystore.save(fast_path, data, name="bytes", dtype="int8", **options)
        assert kept.value and internals.reserved() == before


def test_a_dense_array_takes_a_sparse_value_by_its_entries(fast_path):
    value = scattered((SIDE, SIDE), 20)
    stored = arraystore.save(fast_path, value, name="value")
    x = arraystore.create(fast_path, (SIDE, SIDE), "f8")
    x[1, 1] = 9
    x[...] = stored
    x.append(value)
    wanted = listed(stored)
    assert listed(x) == wanted | {(i + SIDE, j): value for (i, j), value in wanted.items()}


@pytest.mark.parametrize("key", [np.s_[5:95, ::-1], np.arange(90) % 40, np.s_[:, :90]], ids=range(3))
def test_a_sparse_value_writes_zeros_over_another_fill(key, fast_path):
    x = arraystore.create(fast_path, (100, 100), "f2", fill_value=7)
    model = np.full((100, 100), 7, "f2")
    value = scattered(model[key].shape, 300)
    x[key], model[key] = value, value.toarray()
    rows = scattered((60, 100), 50)
    x.append(rows)
    np.testing.assert_array_equal(x[...], np.vstack([model, rows.toarray()]))


def test_sparse_masks_write_by_their_entries(fast_path):
    matrix = scattered((10**6, 10**6), 50).tocsr()
    x = arraystore.save(fast_path, matrix)
    x[x > 4] = x[x > 4] * 10
    x[matrix == 2] = 0
    x[arraystore.save(fast_path, x == 1, name="mask")] = -1
    matrix.data = np.select(
        [matrix.data > 4, matrix.data == 2, matrix.data == 1], [matrix.data * 10, 0, -1], matrix.data
    )
    assert_same(x[...], matrix)


def test_a_huge_sparse_array_is_not_exported_as_dense(fast_path, tmp_path):
    x = arraystore.save(fast_path, scattered((SIDE, SIDE), 9))
    with pytest.raises(arraystore.BudgetError, match="export of sparse array"):
        arraystore.export_file(x, tmp_path / "x.npy")
    small = arraystore.save(fast_path, scattered((9, 9), 9), name="small")
    arraystore.export_file(small, tmp_path / "x.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), small[...].toarray())


def test_a_stream_needs_a_shape(fast_path):
    with pytest.raises(arraystore.UnsupportedError, match="need shape="):
        arraystore.save(fast_path, iter([([[0, 0]], [1])]))
