"""Scalar functions that rewrite a tile's dictionaries and leave its pages alone."""

import copy

import _arraystore_kernels as kernels
import numpy as np
import pytest

import arraystore
from arraystore.tiles.columns import describe
from arraystore.tiles.registry import map_tile
from tests import internals
from tests.kernels.tiles import Tile, outer
from tests.tiles.columns.forms import FORMS, encoded_table, planned, table
from tests.tiles.samples import encode_dense
from tests.tiles.test_malformed import mutated


def log(values):
    with np.errstate(all="ignore"):
        return np.log(abs(values.astype(float)))


FUNCTIONS = {
    "shift": lambda values: values + 3,
    "compare": lambda values: values > 0,
    "narrow": lambda values: (values * 2).astype("f"),
    "integer": lambda values: values.astype("i"),
    "log": log,
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
IN_PAGES = {"frame3", "uncompressed"}


def mapped(tile, function):
    block = map_tile(np.frombuffer(tile.payload, np.uint8), 0, tile.dtype, function)
    if block is None:
        return None
    result = copy.copy(tile)
    result.payload, result.dtype = block, function(np.zeros(1, tile.dtype)).dtype
    return result


def assert_mapped(encoded, matrix, function):
    tile, expected = mapped(Tile(encoded, matrix.dtype, matrix.shape), function), function(matrix)
    assert tile.read(outer(*map(range, matrix.shape))).tobytes() == expected.tobytes()
    for left, model in [(False, expected.T), (True, expected)]:
        sums = tile.multiply(np.ones((1, len(model))), left=left)[0]
        np.testing.assert_allclose(sums, model.sum(axis=0, dtype=float), rtol=1e-6, atol=1e-6)
        assert tile.decoded == 0 or function is log
    np.testing.assert_array_equal(tile.extremes(0, greatest=False), expected.min(axis=0))


@each_function
@pytest.mark.parametrize("name", sorted(set(FORMS) - IN_PAGES))
def test_column_groups(name, function):
    assert_mapped(encoded_table(name), table(name), function)


@each_function
@pytest.mark.parametrize("encoding", ["columns", "dictionary", "frame"])
def test_dtypes_and_encodings(encoding, function):
    rng = np.random.default_rng(0)
    for dtype, least in [("h", -100), ("H", 65_400), ("q", -50), ("f", -100), ("d", 0)]:
        matrix = (rng.integers(0, 120, (900, 3)) + least).astype(dtype)[:, [0, 1, 2, 0, 0, 0]].copy()
        assert_mapped(encode_dense(matrix, encoding), matrix, function)


@each_function
@pytest.mark.parametrize("dtype", "hqfd")
def test_scaled_decimals_lists_and_exceptions(function, dtype):
    rng = np.random.default_rng(3)
    cents = np.where(rng.random(4000) < 0.01, np.pi, rng.integers(-300, 300, 4000) / 100)
    columns = [cents, cents.astype("f"), 99 * rng.random(5)[rng.integers(0, 5, 4000)], np.ones(4000)]
    matrix = np.column_stack(columns).astype(dtype)
    assert_mapped(encode_dense(matrix, "scaled"), matrix, function)


def test_tiles_that_cannot_be_mapped_say_so():
    shift, rng = FUNCTIONS["shift"], np.random.default_rng(1)
    for name in IN_PAGES:
        assert mapped(Tile(encoded_table(name), "d"), shift) is None
    for encoding in ("plain", "packed", "delta"):
        assert mapped(Tile(encode_dense(table("frame1"), encoding), "d"), shift) is None
    assert mapped(Tile(encode_dense(table("frame3"), "scaled"), "d"), shift) is None
    assert mapped(Tile(encode_dense(table("frame1"), "scaled"), "d"), lambda v: v.astype("q") + 2**60) is None
    for encoding in ("columns", "dictionary", "frame", "scaled"):
        tile = Tile(encode_dense(table("frame1"), encoding), "d")
        assert mapped(tile, lambda values: values * 1j) is None
    wide_frames = planned(rng.integers(0, 60_000, (500, 200)))  # twelve million values, as dictionaries
    assert mapped(Tile(wide_frames, "q"), shift) is None


@pytest.mark.parametrize("encoding", ["columns", "dictionary", "frame"])
def test_malformed_meta_raises(encoding):
    rng, refused = np.random.default_rng(2), 0
    matrix = rng.integers(0, 99, (400, 2)).astype("d")[:, [0, 0, 1]].copy()
    encoded = encode_dense(matrix, encoding)
    tile = Tile(encoded, "d", matrix.shape)
    for _ in range(300):
        bad = copy.copy(tile)
        bad.payload = mutated(rng, tile.payload)
        try:
            with np.errstate(all="ignore"):
                (mapped(bad, np.negative) or bad).read(outer(*map(range, matrix.shape)))
            if encoding == "columns":
                assert describe(mutated(rng, encoded.shared)).total()
        except kernels.Malformed:
            refused += 1
    assert refused > 50


@each_function
def test_products_of_a_mapped_array(path, layout, function, monkeypatch):
    rng = np.random.default_rng(3)
    model = rng.integers(0, 9, (6000, 2))[:, [0, 1] * 4] / 2
    seen, apply = [], internals.find("elementwise_function")
    internals.replace(
        monkeypatch, elementwise_function=lambda f, values: seen.append(values.size) or apply(f, values)
    )

    def check():
        seen.clear()
        operand, values = function(x.lazy()), function(model)
        for left, expected in [(False, values.sum(axis=1)), (True, values.sum(axis=0))]:
            ones = np.ones(model.shape[not left])
            got = (ones @ operand if left else operand @ ones).compute()
            np.testing.assert_allclose(got, expected, atol=1e-9)
        assert layout != "fragments" or sum(seen) < model.size / 4

    x = arraystore.save(path, model, layout=layout, tile=(2000, 8))
    check()
    x[[5, 2500], [1, 7]] = model[[5, 2500], [1, 7]] = 77.25
    x[3000:3010] = model[3000:3010] = -1
    check()
