"""Operands in memory: ones that change after an expression is built, and masked ones."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import arraystore
from arraystore import algorithms, ops
from tests.ops.stored import assert_nothing_reserved

LENGTH = 400_000


@pytest.fixture
def x(fast_path):
    return arraystore.save(fast_path, np.ones(LENGTH))


def test_a_changed_operand_does_not_change_the_result(x, tmp_path):
    import torch

    mapped = np.memmap(tmp_path / "m", float, "w+", shape=LENGTH)
    mapped[:] = 1
    for operand in (np.ones(LENGTH), np.ones(2 * LENGTH)[::-2], mapped, torch.ones(LENGTH), np.ones(1)):
        before = (x * operand).sum()
        operand[:] = 3
        assert arraystore.compute(before, (x * operand).sum()) == (LENGTH, 3 * LENGTH)
    del before
    assert_nothing_reserved()


@pytest.mark.slow
def test_changed_indices_masks_and_sparse_operands_do_not_either(fast_path):
    values = np.arange(2_400_000).reshape(-1, 2)
    x = arraystore.save(fast_path, values).lazy()
    rows, kept, cells, matrix = (
        np.arange(LENGTH),
        values[:, 0] > 9,
        values > 9,
        scipy.sparse.csr_array(values),
    )
    built = [x[rows].sum(), x[kept].sum(), x[cells].sum(), (x * matrix).max()]
    expected = values[rows].sum(), values[kept].sum(), values[cells].sum(), values.max() ** 2
    rows[:] = kept[:] = cells[:] = matrix.data[:] = 0
    assert arraystore.compute(*built) == expected


@pytest.mark.parametrize("sparse", [False, True])
def test_an_operand_too_large_to_copy_is_checked(fast_folder, sparse):
    x = arraystore.save(
        fast_folder / "x", np.ones((LENGTH, 4)) * (np.arange(LENGTH) % 50 == 0)[:, None], sparse=sparse
    )
    operand, version = np.ones((LENGTH, 4)), x.version
    arraystore.configure(memory="32MB")
    tracemalloc.start()
    try:
        product = x * operand
        assert tracemalloc.get_traced_memory()[1] < operand.nbytes / 4
    finally:
        tracemalloc.stop()
    assert product.sum().compute() == operand.size / 50

    operand[-1, -1] = 2
    for use in (
        lambda: product.sum().compute(),
        lambda: arraystore.save(fast_folder / "y", product),
        lambda: x.__setitem__(..., product),
        lambda: np.array_equal(product, x),
    ):
        with pytest.raises(arraystore.InvalidError, match="has changed since"):
            use()

    def meddle(*_):
        operand[0, 0] += 1

    with pytest.raises(arraystore.InvalidError, match="has changed since"):
        arraystore.save(fast_folder / "y", x * operand, progress=meddle)
    assert x.version == version and not (fast_folder / "y").exists()


@pytest.mark.slow
def test_a_large_csr_operand_is_checked_and_not_converted(fast_path):
    matrix = scipy.sparse.csr_array(np.ones((LENGTH, 4)))
    x = arraystore.save(fast_path, np.full((1, 4), 2.0))
    arraystore.configure(memory="24MB")
    tracemalloc.start()
    try:
        total = (x * matrix).sum()
        assert tracemalloc.get_traced_memory()[1] < 7e6
    finally:
        tracemalloc.stop()
    assert total.compute() == 2 * matrix.nnz
    matrix.data[5] = 0
    with pytest.raises(arraystore.InvalidError, match="has changed since"):
        total.compute()


def test_copies_together_keep_to_the_budget(x):
    operands = [np.full(LENGTH, float(i)) for i in range(12)]
    arraystore.configure(memory="32MB")
    tracemalloc.start()
    try:
        total = sum(x * operand for operand in operands).sum()
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
    assert total.compute() == 66 * LENGTH


class Variable:
    """Like netCDF4's, it has a mask only once it is converted."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_equal([1, 0, 1], 0)


@pytest.mark.parametrize("masked", [np.ma.masked_equal([1, 0, 1], 0), Variable()], ids=["array", "variable"])
def test_a_mask_is_never_dropped(fast_path, masked):
    x = arraystore.save(fast_path, np.eye(3))
    for use in (
        lambda: x + masked,
        lambda: x + [masked] * 3 if isinstance(masked, np.ndarray) else x * masked,
        lambda: x * np.ma.masked,
        lambda: np.where(masked, x, 0),
        lambda: x.lazy()[masked],
        lambda: np.array_equiv(x, masked),
        lambda: x @ masked,
        lambda: x.T @ masked,
        lambda: x.matvec(masked),
        lambda: x.rmatvec(masked),
        lambda: ops.matmul(x, masked),
        lambda: ops.mmchain(x, np.ones(3), masked),
        lambda: ops.topk(x, masked, 1),
        lambda: ops.group_sums(x, masked),
        lambda: ops.ttv(x, masked, 0),
        lambda: algorithms.linreg_cg(x, masked),
        lambda: algorithms.sgd(x, masked),
    ):
        with pytest.raises(arraystore.UnsupportedError, match="filled"):
            use()
    assert_array_equal(x @ np.ma.masked_equal([1, 2, 3], 0), [1, 2, 3])
