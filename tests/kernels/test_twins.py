"""Kernels against plain NumPy. Those that read pages are covered, for every encoding, in tests/tiles."""

import _arraystore_kernels as kernels
import numpy as np
import pytest

from arraystore.model.selection import Points
from arraystore.tiles.numbers import as_bytes, number_code
from tests.kernels.tiles import Tile, outer, random_axis
from tests.tiles.samples import NUMBERS, encode_dense, samples


def integer_range(values):
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = (np.rint(values) == values) & (abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant - 1))
        if not whole.all() or np.signbit(values[values == 0]).any():
            return None
    return int(values.min()), int(values.max())


@pytest.mark.parametrize("dtype", NUMBERS[1:], ids=str)
def test_integer_range_and_narrow(isa, dtype):
    for count in (1, 33, 4099):
        for values in samples(dtype, count):
            extremes = integer_range(values)
            assert kernels.integer_range(as_bytes(values), number_code(dtype)) == extremes
            for width in (1, 2, 4):
                if extremes and width < dtype.itemsize and extremes[1] - extremes[0] < 256**width:
                    codes, base = np.empty(count, f"u{width}"), values.min(keepdims=True)
                    kernels.narrow(
                        as_bytes(values), number_code(dtype), base.tobytes(), width, as_bytes(codes)
                    )
                    assert np.array_equal(codes, (values - base).astype(codes.dtype))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_overlapping(rank):
    rng = np.random.default_rng(rank)
    for _ in range(30):
        lo = rng.integers(0, 30, (40, rank))
        hi = lo + rng.integers(1, 12, lo.shape)
        table = np.hstack([lo, hi, lo])
        axes = [random_axis(rng, 0, 35) for _ in range(rank)]
        points = rng.integers(0, 35, (rank, 25))
        grid = np.array(np.meshgrid(*axes)).reshape(rank, -1)
        for selection, coords in [(outer(*axes), grid), (Points(points), points)]:
            inside = ((coords >= lo[:, :, None]) & (coords < hi[:, :, None])).all(axis=1)
            assert np.array_equal(selection.overlapping(table), np.flatnonzero(inside.any(axis=1)))
            assert selection.count_in(table) == inside.sum()


@pytest.mark.parametrize("shape", [(500,), (40, 30), (9, 10, 11)], ids=str)
def test_paint_sorted(shape):
    rng = np.random.default_rng(0)
    model = rng.integers(1, 999, shape, "i") * (rng.random(shape) < 0.4)
    cells = np.array(model.nonzero()), as_bytes(model[model != 0])
    for count in range(1, 900, 40):
        axes = [random_axis(rng, 0, length) for length in shape]
        points = np.array([rng.integers(0, length, count) for length in shape])
        for selection, expected in [
            (outer(*axes), model[np.ix_(*axes)]),
            (Points(points), model[tuple(points)]),
        ]:
            out = np.zeros_like(expected)
            kernels.paint_sorted(*cells, selection.packed, as_bytes(out), 4)
            assert np.array_equal(out, expected)


def test_buffers_of_the_wrong_size_or_type_are_refused():
    batch = Tile(encode_dense(np.eye(8), "plain"), "d", (8, 8)).batch(outer(range(8), range(8)))
    short, enough = as_bytes(np.ones(7)), as_bytes(np.ones(8))
    for call in [
        lambda: kernels.gather(*batch, as_bytes(np.empty(63)), 8),
        lambda: kernels.gather(*batch[:-1], batch[-1][:-1], as_bytes(np.empty(64)), 8),
        *(
            lambda left=left: kernels.multiply(*batch, 10, left, short, 8, 1, np.zeros(8))
            for left in (False, True)
        ),
        *(
            lambda left=left: kernels.multiply(*batch, 10, left, enough, 8, 1, np.zeros(7))
            for left in (False, True)
        ),
        lambda: kernels.narrow(enough, 10, bytes(8), 1, np.empty(7, np.uint8)),
        lambda: kernels.integer_range(b"", 10),
        lambda: kernels.integer_range(enough, 99),
        lambda: kernels.use_isa(kernels.best_isa() + 1),
    ]:
        with pytest.raises(kernels.Malformed):
            call()
    with pytest.raises(TypeError):
        kernels.gather(*batch, bytes(512), 8)
    with pytest.raises(TypeError):
        kernels.gather(*batch[:-1], batch[-1].astype(np.int32), as_bytes(np.empty(64)), 8)
