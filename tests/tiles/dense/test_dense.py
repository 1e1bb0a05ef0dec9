"""The suite that every dense encoding in the registry inherits."""

from itertools import islice

import numpy as np
import pytest

from arraystore.model.selection import Points
from arraystore.tiles import lossy
from arraystore.tiles.registry import DENSE, NAMES, SPARSE
from arraystore.tiles.tile import PAGE_BYTES
from tests.format.reader import tiles as twins
from tests.kernels.isa import ISAS
from tests.kernels.tiles import Tile, outer, random_axis
from tests.tiles.samples import DTYPES, NUMBERS, encode_dense, random_bits, samples, whole_numbers
from tests.tiles.twins import decode_dense

SHAPES = [(1, 1), (5, 3), (1100, 35), (3, 50_021), (40_000, 1)]

SCALAR = {"dictionary", "packed", "delta", "toc"}  # their loops are the same on every instruction set
each_variant = pytest.mark.parametrize(
    ("encoding", "isa"),
    [(name, isa) for name in DENSE for isa in (ISAS[:1] if name in SCALAR else ISAS)],
    indirect=True,
)


@pytest.fixture(params=DENSE)
def encoding(request):
    return request.param


def tile_of(values, encoding):
    return Tile(encode_dense(values.reshape(len(values), -1), encoding), values.dtype, values.shape)


def assert_round_trip(matrix, encoding):
    encoded = encode_dense(matrix, encoding)
    assert decode_dense(encoded) == matrix.tobytes()
    whole = outer(*map(range, matrix.shape))
    assert Tile(encoded, matrix.dtype, matrix.shape).read(whole).tobytes() == matrix.tobytes()
    assert np.diff(encoded.bounds).max() <= (6 if encoding == "scaled" else 2) * PAGE_BYTES
    assert len(encoded.data) <= matrix.nbytes


def test_every_encoding_has_its_own_id_and_a_twin():
    assert len(NAMES) == len(DENSE) + len(SPARSE) + len(lossy.NAMES) + 1
    assert set(NAMES) == {*twins.DENSE, *twins.SPARSE, twins.BITPLANES}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_variant
def test_every_bit_survives(encoding, isa, dtype):
    for shape, step in [((1, 1), 7), ((1579, 3), 1)]:
        for values in islice(samples(dtype, shape[0] * shape[1]), 0, None, step):
            assert_round_trip(values.reshape(shape), encoding)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@each_variant
def test_rows_of_any_length_are_cut_into_pages(encoding, isa, shape):
    rng = np.random.default_rng(0)
    for dtype in map(np.dtype, "Bhfd"):
        for span in (0, 200, 60_000, 2**31):
            assert_round_trip(whole_numbers(rng, dtype, shape, span), encoding)
    assert_round_trip(random_bits(rng, np.dtype("D"), shape[0] * shape[1]).reshape(shape), encoding)


@pytest.mark.parametrize("shape", [*SHAPES, (70_000,), (30, 41, 53), (2, 3, 170, 190)], ids=str)
@each_variant
def test_gathers_and_points(encoding, isa, shape):
    rng = np.random.default_rng(1)
    for code, span in [("B", 200), ("h", 200), ("f", 60_000), ("d", 0), ("q", 2**31), ("D", 99)]:
        values = whole_numbers(rng, np.dtype(code), shape, span)
        tile = tile_of(values, encoding)
        for _ in range(6):
            axes = [random_axis(rng, 0, length) for length in shape]
            assert tile.read(outer(*axes)).tobytes() == values[np.ix_(*axes)].tobytes()
            assert tile.needed == sorted(set(tile.needed))
        coords = np.array([rng.integers(0, length, 300) for length in shape])
        assert tile.read(Points(coords)).tobytes() == values[tuple(coords)].tobytes()
        assert tile.needed == sorted(set(tile.needed))


def test_a_short_stretch_of_a_long_row_needs_one_page(encoding):
    tile = tile_of(whole_numbers(np.random.default_rng(2), np.dtype("f"), (3, 200_000), 200), encoding)
    tile.read(outer([1], range(5, 50)))
    assert len(tile.needed) == 1 < len(tile.pages)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@each_variant
def test_products(encoding, isa, dtype):
    rng = np.random.default_rng(3)
    for shape in [(1, 1), (5, 3), (530, 35), (2, 50_021)]:
        for span in (0, 200, 60_000, 2**32 - 1):
            matrix = whole_numbers(rng, dtype, shape, span)
            tile, exact = tile_of(matrix, encoding), matrix.astype(float)
            for precision in ["d", "f"] if np.can_cast(dtype, "f") else ["d"]:
                for left, model in [(False, exact.T), (True, exact)]:
                    vectors = rng.standard_normal((2, len(model))).astype(precision)
                    error = abs(tile.multiply(vectors, left=left) - vectors @ model)
                    assert (error <= 16 * np.finfo(precision).eps * (abs(vectors) @ abs(model))).all()


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@each_variant
def test_extremes(encoding, isa, dtype):
    rng = np.random.default_rng(5)
    for shape, span in [((5, 3), 0), ((300, 67), 50), ((2, 50_021), 200), ((700, 3), 60_000)]:
        matrix = whole_numbers(rng, dtype, shape, span)
        tile = tile_of(matrix, encoding)
        for axis in (0, 1):
            assert np.array_equal(tile.extremes(axis, greatest=True), matrix.max(axis).astype(float))
            assert np.array_equal(tile.extremes(axis, greatest=False), matrix.min(axis).astype(float))


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@each_variant
def test_products_with_operands_that_are_not_finite(encoding, isa, odd):
    matrix = np.random.default_rng(4).integers(-2, 3, (21, 21)).astype("f")
    tile = tile_of(matrix, encoding)
    for left, model in [(False, matrix.T), (True, matrix)]:
        for vector in np.where(np.eye(21), odd, 1.0):
            with np.errstate(invalid="ignore"):
                expected = (vector[:, None] * model).sum(axis=0)
            np.testing.assert_array_equal(tile.multiply(vector[None], left=left)[0], expected)


@pytest.mark.parametrize(
    ("values", "dtype", "width"),
    [
        ([7, 7], "d", 0),
        ([np.nan, np.nan], "f", 0),
        ([-5, 250], "f", 1),
        ([-5, 251], "f", 2),
        ([2**63, 2**63 + 2**32 - 1], "Q", 4),
        ([0, 2**32], "q", 8),
        ([0.1, 7], "f", 4),
    ],
)
def test_auto_takes_the_narrowest_codes(values, dtype, width):
    assert len(encode_dense(np.array([values], dtype), "auto").data) == 2 * width
