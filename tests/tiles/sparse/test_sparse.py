"""Coordinate pages, which hold cells of any rank in any order."""

import numpy as np
import pytest

from arraystore.model.selection import Points
from arraystore.model.values import Cells
from arraystore.tiles.sparse import coo
from tests.kernels.tiles import Tile, outer, random_axis
from tests.tiles.samples import DTYPES, random_bits
from tests.tiles.twins import decode_sparse


def scattered(rng, shape, count, dtype, ordered):
    coords = np.unique(np.array([rng.integers(0, length, count) for length in shape]), axis=1)
    if not ordered:
        coords = rng.permutation(coords, axis=1)
    return Cells(np.ascontiguousarray(coords), random_bits(rng, np.dtype(dtype), coords.shape[1]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_survives(isa, dtype):
    rng = np.random.default_rng(0)
    shapes = [(1,), (256, 257), (2**62, 1, 2**33), (2**17, 2**25, 2**41, 2**49), (2,) * 32]
    for shape, count in zip(shapes, [1, 6000, 200, 200, 50], strict=True):
        cells = scattered(rng, shape, count, dtype, ordered=rng.random() < 0.5)
        encoded = coo.encode(cells)
        for coords, values in [
            decode_sparse(encoded),
            Tile(encoded, dtype).collect(outer(*map(range, shape))),
        ]:
            assert np.array_equal(coords, cells.coords)
            assert values.tobytes() == cells.values.tobytes()
        assert Tile(encoded, dtype).read(Points(cells.coords)).tobytes() == cells.values.tobytes()


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("shape", [(30_000,), (300, 100), (20, 30, 40)], ids=str)
def test_gathers_and_points(isa, shape, ordered):
    rng = np.random.default_rng(1)
    cells = scattered(rng, shape, 9000, "Q", ordered)
    tile, model = Tile(coo.encode(cells), "Q"), np.zeros(shape, "Q")
    model[tuple(cells.coords)] = cells.values
    for _ in range(25):
        axes = [random_axis(rng, 0, length) for length in shape]
        assert np.array_equal(tile.read(outer(*axes)), model[np.ix_(*axes)])
        taken = np.all([np.isin(*pair) for pair in zip(cells.coords, axes, strict=True)], axis=0)
        coords, values = tile.collect(outer(*axes))
        assert np.array_equal(coords, cells.coords[:, taken])
        assert np.array_equal(values, cells.values[taken])
    for count in (1, 50, 20_000):
        coords = np.array([rng.integers(0, length, count) for length in shape])
        assert np.array_equal(tile.read(Points(coords)), model[tuple(coords)])


@pytest.mark.parametrize(("gap", "saved"), [(10, 1), (1000, 1), (2**32, 1), (2**21, 0)])
def test_sorted_keys_become_steps_where_that_is_smaller(gap, saved):
    keys = np.arange(2000)[None] * gap + 7
    cells = Cells(np.ascontiguousarray(keys), np.arange(1, keys.size + 1, dtype="u2"))
    ordered, shuffled = coo.encode(cells), coo.encode(cells.take(np.arange(keys.size)[::-1]))
    assert round((shuffled.nbytes - ordered.nbytes) / keys.size) == saved
    assert np.array_equal(Tile(ordered, "u2").read(Points(cells.coords)), cells.values)
    assert not Tile(ordered, "u2").read(Points(cells.coords + 1)).any()
