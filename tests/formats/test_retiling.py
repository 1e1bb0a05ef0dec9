"""What a copy costs when the source is cut differently from the target."""

import numpy as np
import pytest

import arraystore
from tests import internals
from tests.layouts import LAYOUTS


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("orders", [("row", "column"), ("column", "row"), ("row", "z")], ids="-".join)
def test_retiling_under_a_small_budget_reads_each_page_a_few_times(path, layout, orders):
    arraystore.configure(memory="8MiB")
    data = np.random.default_rng(0).random((1500, 2100))
    x = arraystore.save(path, data, layout=layout, order=orders[0], codec=None)
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    y = arraystore.save(path, x, name="y", layout=layout, order=orders[1], codec=None)
    assert arraystore.io_stats()["bytes_read"] - before <= 3 * data.nbytes
    assert np.array_equal(y[...], data)


@pytest.mark.parametrize("to", LAYOUTS)
def test_a_huge_thin_array_costs_its_cells(fast_path, layout, to):
    rng = np.random.default_rng(0)
    x = arraystore.create(fast_path, (1 << 28, 1 << 28), layout=layout, fill_value=-1, attrs={"unit": "m"})
    rows, columns = rng.integers(0, 1 << 28, (2, 40_000))
    x[rows, columns] = values = rng.random(40_000)
    x[1000:1100, 5000:5300] = block = rng.random((100, 300))
    calls = []
    y = arraystore.save(
        fast_path, x, name="y", layout=to, order="column", progress=lambda *call: calls.append(call)
    )
    assert np.array_equal(y[rows, columns], values) and np.array_equal(y[1000:1100, 5000:5300], block)
    assert (y[999, 5000], y.fill_value, dict(y.attrs), calls[-1]) == (
        -1,
        -1,
        {"unit": "m"},
        (x.nbytes, x.nbytes),
    )
    assert y.history()[-1].bytes_written < 5e6


def test_a_new_fill_value_or_dtype_keeps_the_values(fast_path, layout):
    x = arraystore.create(fast_path, (100, 100), layout=layout, fill_value=2, attrs={"unit": "m"})
    x[5, 5] = 300
    for options in ({"fill_value": 0}, {"dtype": "i2"}):
        y = arraystore.save(fast_path, x, name="y", overwrite=True, attrs={}, **options)
        assert np.array_equal(y[...], x[...]) and not y.attrs
    with pytest.raises(arraystore.InvalidError, match="would change"):
        arraystore.save(fast_path, x, name="z", dtype="i1")


def test_a_write_during_a_conversion_is_not_lost(fast_path):
    x = arraystore.save(fast_path, np.zeros((100, 100)))
    with pytest.raises(arraystore.ConflictError):
        internals.find("convert")(fast_path, order="column", progress=lambda *_: x.__setitem__((0, 0), 1))
    assert arraystore.open(fast_path)[0, 0] == 1
