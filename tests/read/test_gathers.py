"""Gathers with more indices than the budget can sort at once."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import arraystore
from tests import internals

BUDGET = 16 << 20
COUNT = 1_100_000  # as int64 they take over half of the budget, and sorting them several times that
ROWS = 1_200_000


@pytest.fixture
def small_budget():
    arraystore.configure(memory=BUDGET)


def dense(result):
    return result.toarray() if sparse.issparse(result) else result


def nbytes(result):
    if isinstance(result, np.ndarray):
        return result.nbytes
    vectors = result.coords if result.format == "coo" else (result.indices, result.indptr)
    return result.data.nbytes + sum(vector.nbytes for vector in vectors)


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_scratch_stays_within_the_budget(fast_path, small_budget, is_sparse, thorough):
    """Each kind of array takes half of the keys, or with --thorough all."""
    rng = np.random.default_rng(0)
    data = (rng.random((ROWS, 2)) < 0.2).astype(np.int8)
    x = arraystore.save(fast_path, data, sparse=is_sparse, codec=None)
    wide = arraystore.save(fast_path, data.T, name="wide", sparse=is_sparse, codec=None)
    rows, columns = rng.integers(ROWS, size=COUNT), rng.integers(2, size=COUNT)
    mask, narrow = rng.random(ROWS) < 0.9, (rows - ROWS // 2).astype(np.int32)
    cells = rng.random(data.shape) < 0.5
    paired = rng.integers(2, size=np.count_nonzero(mask))
    cases = {
        "rows": (x, rows, data[rows]),
        "int32, some negative": (x, narrow, data[narrow]),
        "one column": (x, (rows, 1), data[rows, 1]),
        "points": (x, (narrow, columns), data[narrow, columns]),
        "mask of rows": (x, mask, data[mask]),
        "mask of cells": (x, cells, data[cells]),
        "mask and indices": (x, (mask, paired), data[mask, paired]),
        "oindex": (x.oindex, (rows, [1, 0]), data[rows, ::-1]),
        "oindex with a mask": (x.oindex, (mask, [1, 0]), data[mask, ::-1]),
        "columns": (x, (5, columns), data[5, columns]),
        "columns of a wide array": (wide, np.s_[:, rows], data.T[:, rows]),
    }
    x[:1]
    for name, (indexed, key, expected) in cases.items() if thorough else list(cases.items())[is_sparse::2]:
        tracemalloc.start()
        try:
            result = indexed[key]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak - nbytes(result) < BUDGET // 2, name
        assert np.array_equal(dense(result), expected), name


@pytest.mark.slow
def test_the_pool_makes_room_and_each_page_is_read_about_once(fast_path, small_budget):
    data = np.random.default_rng(0).random(4_000_000)
    x = arraystore.save(fast_path, data, codec=None)
    rows = np.random.default_rng(1).integers(len(data), size=COUNT)
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    assert np.array_equal(x[rows], data[rows])
    stats = arraystore.io_stats()
    assert stats["bytes_read"] - before < 1.2 * data.nbytes
    assert stats["pool_bytes"] <= BUDGET // 2


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_every_form_of_key_matches_numpy_in_parts(fast_path, is_sparse, monkeypatch):
    allowance = internals.find("Allowance")
    internals.replace(monkeypatch, few_indices=8, gather_scanned_indices=7)
    internals.replace(monkeypatch, unsplit_allowance=allowance(1, 160), gather_allowance=allowance(1, 2000))
    rng = np.random.default_rng(0)
    data = rng.integers(3, size=(30, 20, 4)).astype(float)
    x = arraystore.save(fast_path, data, sparse=is_sparse)
    i, j, k = (rng.integers(-n, n, size=60) for n in data.shape)
    mask, plane = rng.random(30) < 0.7, rng.random((30, 20)) < 0.1
    keys = [
        np.s_[i],
        np.s_[np.full(400, 3, np.uint8), 2],
        np.s_[i, 3, 1],
        np.s_[::-2, j],
        np.s_[::-2, j, 1],
        np.s_[i.reshape(6, 10), 2, 1],
        np.s_[i, j],
        np.s_[i, :, k],
        np.s_[i, j, k],
        np.s_[None, i.reshape(6, 10).T, 1:],
        np.s_[i.reshape(6, 10), j[:10]],
        np.s_[i.reshape(6, 1, 10), j[:3, None], 2],
        np.s_[i[:12, None], j[:15]],
        np.s_[mask, j[: mask.sum()]],
        np.s_[mask, j[:3, None]],
        np.s_[mask, :, 1],
        np.s_[plane, [2]],
    ]
    for key in keys:
        np.testing.assert_array_equal(dense(x[key]), data[key], strict=True)
    for key in (mask, j), (i, np.arange(20) > 2), (mask, np.arange(20) > 2):
        np.testing.assert_array_equal(dense(x.oindex[key]), data[np.ix_(*key)], strict=True)
        np.testing.assert_array_equal(dense(x.oindex[(*key, 0)]), data[np.ix_(*key)][..., 0], strict=True)
    for key in np.append(i, 30), np.append(i, -31), np.full(60, 1 << 63, np.uint64), (mask, j):
        with pytest.raises(IndexError):
            x[key]
