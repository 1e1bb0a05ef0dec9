"""What is special to tuple-oriented compression. The shared suites cover the rest."""

import copy

import _arraystore_kernels as kernels
import numpy as np
import pytest

import arraystore
from arraystore.tiles.dense import toc
from arraystore.tiles.registry import map_tile
from tests.format.reader.cursor import Cursor
from tests.format.reader.dense import toc_parts
from tests.kernels.tiles import Tile, outer
from tests.tiles.samples import DTYPES, random_bits
from tests.tiles.test_malformed import mutated
from tests.tiles.twins import decode_dense

EXAMPLE = np.array([(1.1, 2, 3, 1.4), (1.1, 2, 3, 0), (0, 1.1, 3, 1.4), (1.1, 2, 0, 0)])


def batches(shape, seed=0):
    """Rows that are noisy copies of a few, some of them empty."""
    rng = np.random.default_rng(seed)
    kinds = rng.integers(1, 9, (7, shape[1])) * (rng.random((7, shape[1])) < 0.4)
    kinds[0] = 0
    return kinds[rng.integers(0, 7, shape[0])] * (rng.random(shape) < 0.97)


def tile_of(matrix):
    return Tile(toc.encode(matrix), matrix.dtype, matrix.shape)


def test_the_worked_example():
    encoded = toc.encode(EXAMPLE)
    columns, places, lengths, codes = toc_parts(Cursor(encoded.data), 4)
    values = np.frombuffer(encoded.shared, offset=8)[places]
    assert list(zip(columns, values, strict=True)) == [(0, 1.1), (1, 2), (2, 3), (3, 1.4), (1, 1.1)]
    assert [row.tolist() for row in np.split(codes, lengths.cumsum()[:-1])] == [
        [1, 2, 3, 4],
        [6, 3],
        [5, 8],
        [6],
    ]
    tile, vector = tile_of(EXAMPLE), np.array([[1.0, 2, 3, 4]])
    for left, expected in [(False, [19.7, 14.1, 16.8, 5.1]), (True, [7.7, 17.3, 18, 5.6])]:
        np.testing.assert_allclose(tile.multiply(vector, left=left)[0], expected, rtol=1e-15)
        assert tile.decoded == 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_survives_in_deep_tries(dtype):
    rng = np.random.default_rng(1)
    table = np.concatenate([np.zeros(1, dtype), random_bits(rng, dtype, 8)])
    if dtype.char in "efdFD":
        table[1] = -0.0
    matrix = table[batches((600, 70))]
    encoded, tile = toc.encode(matrix), tile_of(matrix)
    assert encoded.header.page_rows == 256
    assert decode_dense(encoded) == matrix.tobytes()
    for rows, cols in [(range(600), range(70)), (rng.integers(0, 600, 30), range(5, 40))]:
        assert tile.read(outer(rows, cols)).tobytes() == matrix[np.ix_(rows, cols)].tobytes()


@pytest.mark.parametrize("shape", [(600, 70), (9000, 3), (30, 3000), (3, 60_000)], ids=str)
def test_products_of_any_rows_stay_compressed(shape):
    rng, matrix = np.random.default_rng(2), batches(shape).astype("d")
    tile = tile_of(matrix)
    for rows in [range(shape[0]), range(1, shape[0], 3), rng.integers(0, shape[0], 20)]:
        for left, model in [(False, matrix[rows].T), (True, matrix[rows])]:
            vectors = rng.integers(-9, 9, (3, len(model))).astype("f")
            assert np.array_equal(tile.multiply(vectors, left=left, rows=rows), vectors @ model)
            assert tile.decoded == 0


def test_more_values_than_two_bytes_can_number():
    rng = np.random.default_rng(3)
    matrix = rng.random((1000, 400)) * (rng.random((1000, 400)) < 0.2)
    assert np.array_equal(tile_of(matrix).read(outer(range(1000), range(400))), matrix)
    assert toc.encode(rng.random((1000, 40))) is None


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_what_is_not_finite_meets_the_zeros(odd):
    for place in ("matrix", "vector"):
        matrix, vector = batches((60, 60)).astype("d"), np.arange(60.0) - 30
        (matrix if place == "matrix" else vector)[30] = odd
        for left, model in [(False, matrix.T), (True, matrix)]:
            with np.errstate(invalid="ignore"):
                expected = (vector[:, None] * model).sum(axis=0)
            np.testing.assert_array_equal(tile_of(matrix).multiply(vector[None], left=left)[0], expected)


@pytest.mark.parametrize(
    ("function", "decoded"), [(np.square, 0), (lambda v: v > 4, 0), (lambda v: v + 0.5, 1)]
)
def test_functions_touch_only_the_values(function, decoded):
    matrix = batches((200, 40))
    tile, expected = tile_of(matrix), function(matrix)
    tile.payload = map_tile(np.frombuffer(tile.payload, np.uint8), 0, matrix.dtype, function)
    tile.dtype = expected.dtype
    assert np.array_equal(tile.read(outer(range(200), range(40))), expected)
    assert np.array_equal(tile.multiply(np.ones((1, 40)), left=False)[0], expected.sum(axis=1))
    assert tile.decoded == decoded


def test_mutated_pages_raise_or_give_a_result():
    rng, tile, refused = np.random.default_rng(4), tile_of(batches((300, 40)).astype("f")), 0
    for _ in range(400):
        bad = copy.copy(tile)
        bad.pages = [tile.pages[0], mutated(rng, tile.pages[1])]
        for rows in (range(300), [280, 299]):
            for left in (None, False, True):
                try:
                    if left is None:
                        bad.read(outer(rows, range(40)))
                    else:
                        bad.multiply(np.ones((1, len(rows) if left else 40)), left=left, rows=rows)
                except kernels.Malformed:
                    refused += 1
    assert refused > 1200


@pytest.mark.parametrize("code", [0, 13, 14, 255])
def test_a_code_for_a_node_not_yet_made_raises(code):
    tile = tile_of(EXAMPLE)
    tile.payload = tile.payload[:-4] + bytes([code, 0, 0, 0])
    for call in (lambda: tile.read(outer([3], range(4))), lambda: tile.multiply(np.ones((1, 4)), left=True)):
        with pytest.raises(kernels.Malformed, match="names no node"):
            call()


def test_a_store_of_mini_batches(path):
    model = batches((3000, 70)).astype("f")
    x = arraystore.save(path, model, encoding="toc")
    assert set(x.stats().encodings) == {"toc"}
    assert x.stats().pool_ratio > 15
    assert np.array_equal(x[256:512], model[256:512])
    assert np.array_equal(x[[2999, 7, 300]], model[[2999, 7, 300]])
    assert np.array_equal(x @ model[1], model @ model[1])
    assert np.array_equal(model[:, 1] @ x, model[:, 1] @ model)
