import numpy as np
import pytest

import arraystore
from arraystore import ops
from tests import internals
from tests.ops.stored import (
    TILINGS,
    assert_nothing_reserved,
    assert_same,
    bytes_read,
    interrupt,
    patched,
    whole,
)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    internals.replace(monkeypatch, mapped_block_bytes=40_000)


@pytest.mark.parametrize("tiling", TILINGS)
def test_aligned_blocks_each_once(fast_path, layout, tiling):
    model, seen = whole((203, 23)), []
    x = patched(fast_path, model, layout=layout, **tiling)

    def function(rows, numbers):
        seen.extend(numbers.tolist())
        return np.stack([rows, rows * numbers[:, None]], axis=1)

    numbers = np.arange(203)
    expected = np.stack([model, model * numbers[:, None]], axis=1)
    assert_same(ops.map_blocks(function, x, numbers), expected)
    assert sorted(seen) == numbers.tolist()
    stored = ops.map_blocks(
        function, x, numbers, out=fast_path, name="y", dtype="f", layout=layout, tile=(9, 1, 20)
    )
    assert_same(stored[...], expected.astype("f"))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (40, 0), (1, 1), (17, 2)])
def test_small_shapes(fast_path, shape):
    x = arraystore.save(fast_path, model := whole(shape))
    assert_same(ops.map_blocks(lambda rows: rows.sum(axis=1), x), model.sum(axis=1))
    assert_same(ops.map_blocks(np.negative, x, out=fast_path, overwrite=True)[...], -model)


@pytest.mark.slow
def test_columns_in_and_out_are_read_once(fast_path):
    arraystore.configure(memory="2MB")
    model = np.random.default_rng(0).random((2000, 300))
    x = arraystore.save(fast_path, model, order="column", codec=None)
    y, read = bytes_read(lambda: ops.map_blocks(np.sqrt, x, out=fast_path, name="y", order="column"))
    assert_same(y[...], np.sqrt(model))
    assert read < 2.2 * model.nbytes  # the first rows take a pass of their own


def test_failures_leave_nothing(fast_path):
    x = arraystore.save(fast_path, np.arange(20_000))
    for function, message in [
        (lambda rows: rows[1:], "a row for each row"),
        (lambda rows: rows.sum(), "a row for each row"),
        (lambda rows: np.ones((len(rows), 1 + (rows[0] > 9000))), "and then of shape"),
        (lambda rows: rows / 2 if rows[0] else rows, "dtype="),
    ]:
        with pytest.raises(arraystore.InvalidError, match=message):
            ops.map_blocks(function, x, out=fast_path, name="y")
    with pytest.raises(arraystore.InvalidError, match="equally many rows"):
        ops.map_blocks(np.add, x, np.ones(3))
    with pytest.raises(KeyboardInterrupt):
        ops.map_blocks(np.negative, x, out=fast_path, name="y", progress=interrupt)
    assert_nothing_reserved()
    assert list(arraystore.Store(fast_path)) == ["data"]
