import numpy as np
import pytest

import arraystore
from arraystore import ops
from tests import internals
from tests.ops.stored import TILINGS, assert_same, patched, whole


def naive(values, labels, count, dtype=None):
    with np.errstate(invalid="ignore"):
        return np.array([values[labels == group].sum(axis=0, dtype=dtype) for group in range(count)])


@pytest.mark.parametrize("tiling", TILINGS)
def test_sums(fast_path, layout, tiling, monkeypatch):
    internals.replace(monkeypatch, group_piece_numbers=900)
    model = whole((150, 23))
    model[30, 4], model[90, 4], model[100, 7] = np.inf, -np.inf, np.nan
    x = patched(fast_path, model, layout=layout, **tiling)
    for count in (3, 60):
        labels = np.random.default_rng(1).integers(0, count, 150).astype("u1")
        assert_same(ops.group_sums(x, labels), naive(model, labels, labels.max() + 1))
        stored = arraystore.save(fast_path, labels, name="labels", overwrite=True)
        assert_same(ops.group_sums(x, stored, count + 2), naive(model, labels, count + 2))


@pytest.mark.parametrize(
    ("shape", "dtype", "wide"),
    [
        ((900,), "i1", "l"),
        ((40, 3, 2), "e", "f"),
        ((9, 2), "?", "l"),
        ((9, 2), "F", "F"),
        ((0, 2), "d", "d"),
        ((4, 0), "d", "d"),
    ],
)
def test_ranks_and_dtypes(fast_path, shape, dtype, wide):
    model, labels = abs(whole(shape)).astype(dtype), np.arange(shape[0]) % 2
    assert_same(ops.group_sums(arraystore.save(fast_path, model), labels, 2), naive(model, labels, 2, wide))


@pytest.mark.parametrize("fill", [0, 2])
def test_scattered_cells(fast_path, layout, fill):
    x, model = (
        arraystore.create(fast_path, (500, 40), "i4", layout=layout, fill_value=fill),
        np.full((500, 40), fill),
    )
    for target in (x, model):
        target[[3, 8, 499], [0, 0, 39]] = [5, 6, 7]
    labels = np.arange(500) % 5
    assert_same(ops.group_sums(x, arraystore.save(fast_path, labels, name="labels")), naive(model, labels, 5))


def test_bits_do_not_depend_on_threads_or_budget(fast_path):
    rng = np.random.default_rng(0)
    x, labels = arraystore.save(fast_path, rng.normal(size=(150_000, 4))), rng.integers(0, 3, 150_000)
    first = ops.group_sums(x, labels)
    arraystore.configure(memory="8MB", threads=1)
    assert_same(ops.group_sums(x, labels), first)


@pytest.mark.parametrize(
    ("labels", "count", "message"),
    [
        ([0, 1], None, "one label for each row"),
        ([0.0, 1, 2], None, "must be integers"),
        ([0, -1, 2], None, "row 1 has the label -1"),
        ([0, 1, 2], 2, "row 2 has the label 2"),
        ([0, 1, 2], 2.5, "groups must be"),
        ([0, 1, 2**60], None, "renumber"),
    ],
)
def test_bad_labels(fast_path, labels, count, message):
    with pytest.raises(arraystore.Error, match=message):
        ops.group_sums(arraystore.save(fast_path, np.eye(3)), labels, count)
