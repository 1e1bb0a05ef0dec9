"""Rounding keeps its bound, and pages give back exactly what was rounded."""

import _arraystore_kernels as kernels
import ml_dtypes
import numpy as np
import pytest

from arraystore import InvalidError, Lossy
from arraystore.model.lossy import ErrorBound, error_bound, fitted
from arraystore.tiles import lossy
from arraystore.tiles.lossy.rounder import Rounder
from tests.kernels.isa import ISAS, isa  # noqa: F401
from tests.kernels.tiles import Tile, outer, random_axis
from tests.tiles.twins import decode_dense

FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
KINDS = {
    **{name: {"format": name} for name in [*FLOATS, "int8", "int4", "mantissa", "shared-exponent"]},
    "int8 columns": {"format": "int8", "per": "column"},
    "int4 columns": {"format": "int4", "per": "column"},
    "mantissa 0": {"format": "mantissa", "bits": 0},
    "mantissa 4": {"format": "mantissa", "bits": 4},
    "shared 8": {"format": "shared-exponent", "bits": 8, "block": 5},
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_dtype = pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)


def settings_for(kind, values, **more):
    options = KINDS[kind] | more
    if kind.startswith("int"):
        finite, axis = np.where(np.isfinite(values), values, values[0]), 0 if "per" in options else None
        options["range"] = finite.min(axis), finite.max(axis)
    return fitted(Lossy(**options), values.shape, values.dtype)


def rounded(settings, values, lo=(0, 0)):
    return Rounder(settings, values.dtype, bytes(values.itemsize)).box(lo, values)


def hard_values(rng, kind, dtype, shape):
    """Any scale that the format takes, down to the dtype's subnormals, sometimes narrow and far from zero."""
    info = np.finfo(dtype)
    most = float(ml_dtypes.finfo(kind).max) if kind in FLOATS else float(info.max) / 8
    least = (
        float(ml_dtypes.finfo(kind).smallest_subnormal) if kind in FLOATS else float(info.smallest_subnormal)
    )
    scale = 2.0 ** rng.choice([np.log2(least) + 6, np.log2(most), rng.uniform(np.log2(least), np.log2(most))])
    spread = rng.uniform(-1, 1, shape)
    spread = [spread, spread * 2.0 ** -rng.integers(0, 30, shape), 0.9 + spread * 50 * info.eps][
        rng.integers(3)
    ]
    values = (spread * 0.99 * scale).astype(dtype)
    values[1:].flat[rng.integers(values[1:].size, size=6)] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    return values


def assert_within(stored, values, bound, block=None):
    finite = np.isfinite(values)
    assert stored[~finite].tobytes() == values[~finite].tobytes()
    stored, values = (np.where(finite, each, 0).astype(np.longdouble) for each in (stored, values))
    size = abs(values)
    if bound.relative_to == "block":
        size = np.maximum.reduceat(size, np.arange(0, size.shape[-1], block), -1).repeat(block, -1)
    allowed = np.maximum(np.array(bound.absolute), bound.relative * size[..., : values.shape[-1]])
    assert (abs(stored - values) <= allowed).all()


@each_kind
@each_dtype
def test_rounding_keeps_its_bound_and_is_idempotent(kind, dtype):
    rng = np.random.default_rng(0)
    for trial in range(24):
        values = hard_values(rng, kind, dtype, (20, 70))
        rounding = ["nearest", "stochastic", None][trial % 3]
        threshold = float(abs(values[0, 0])) * (trial % 4 == 3)
        settings = settings_for(kind, values, rounding=rounding, threshold=threshold)
        stored = rounded(settings, values)
        assert_within(stored, values, error_bound(settings, dtype), settings.block)
        assert not stored[abs(values) < threshold].any()
        if not threshold:
            assert rounded(settings, stored).tobytes() == stored.tobytes()


@each_kind
def test_the_bound_is_nearly_reached(kind):
    values = np.random.default_rng(1).uniform(-2, 2, (300, 64)).astype("f4")
    settings = settings_for(kind, values)
    bound = error_bound(settings, values.dtype)
    tighter = ErrorBound(np.array(bound.absolute) * 0.45, bound.relative * 0.45, bound.relative_to)
    with pytest.raises(AssertionError):
        assert_within(rounded(settings, values), values, tighter, settings.block)


@pytest.mark.parametrize("name", FLOATS)
def test_float_formats_match_ml_dtypes(name, isa):  # noqa: F811
    narrow = np.dtype(name)
    with np.errstate(invalid="ignore"):
        every = np.arange(256**narrow.itemsize).astype(f"u{narrow.itemsize}").view(narrow).astype("f4")
    every = np.sort(every[np.isfinite(every)])
    ties = (every[1:] / np.float64(2) + every[:-1] / np.float64(2)).astype("f4")
    values = np.concatenate([every, ties, np.nextafter(ties, np.float32(0))])[:, None]
    stored = rounded(Lossy(name), values)
    assert stored.tobytes() == values.astype(narrow).astype("f4").tobytes()
    tile = lossy.encode(stored, Lossy(name), bytes(4), lossy.Placement(0, 1))
    assert len(tile.data) == stored.size * narrow.itemsize
    assert (
        Tile(tile, "f4", stored.shape).read(outer(range(len(stored)), range(1))).tobytes() == stored.tobytes()
    )


def test_truncation_zeroes_the_low_bits():
    bits = np.random.default_rng(2).integers(1 << 32, size=(100, 100), dtype=np.uint32)
    values = bits.view("f4")
    expected = np.where(np.isnan(values), bits, bits >> 16 << 16)
    assert (rounded(Lossy("mantissa", bits=7), values).view("u4") == expected).all()


@pytest.mark.parametrize("kind", ["int4", "float8_e4m3fn", "mantissa 4", "shared 8"])
def test_stochastic_rounding_is_unbiased_and_follows_the_coordinates(kind):
    values = np.tile(np.float32([-1, -0.613, 0.0301, 0.377, 1]), (20_000, 1))
    settings = settings_for(kind, values, rounding="stochastic", seed=5)
    stored = rounded(settings, values)
    step = np.ptp(stored, axis=0).astype("f8")
    assert step[1:4].all()
    assert (abs(stored.mean(axis=0, dtype="f8") - values[0]) <= 4 * step / 2 / len(values) ** 0.5).all()
    assert (rounded(settings, values[777:], (777, 0)) == stored[777:]).all()
    assert (rounded(settings_for(kind, values, rounding="stochastic", seed=6), values) != stored).any()


def on_each_isa(tile, selection):
    try:
        for level in range(len(ISAS)):
            kernels.use_isa(level)
            yield tile.read(selection).tobytes()
    finally:
        kernels.use_isa(kernels.best_isa())


@each_kind
@each_dtype
def test_pages_are_exact(kind, dtype):
    rng = np.random.default_rng(3)
    for shape in [(1001, 71), (33, 7)] + [(2, 66_001)] * (kind in ("int4", "shared 8")):
        values = (
            rng.normal(size=shape).astype(dtype) if shape[0] > 99 else hard_values(rng, kind, dtype, shape)
        )
        settings = settings_for(kind, values)
        stored = rounded(settings, values)
        stored[rng.random(shape) < 0.1 * (shape[0] > 99)] = np.nan
        stored.flat[rng.integers(stored.size, size=3)] = np.pi
        encoded = lossy.encode(stored, settings, bytes(dtype.itemsize), lossy.Placement(0, shape[1]))
        assert decode_dense(encoded) == stored.tobytes()
        tile = Tile(encoded, dtype, shape)
        assert set(on_each_isa(tile, outer(*map(range, shape)))) == {stored.tobytes()}
        for _ in range(4):
            rows, cols = (random_axis(rng, 0, length) for length in shape)
            assert tile.read(outer(rows, cols)).tobytes() == stored[np.ix_(rows, cols)].tobytes()


@pytest.mark.parametrize("kind", ["int8", "int8 columns", "int4 columns"])
@each_dtype
def test_products_run_on_the_codes(kind, dtype, isa):  # noqa: F811
    rng = np.random.default_rng(5)
    for shape in [(1001, 71), (302, 3), (6, 4099)]:
        values = (rng.normal(size=shape) + 100).astype(dtype)
        settings = settings_for(kind, values) if shape[0] > 99 else settings_for("int4", values)
        stored, rows = rounded(settings, values), range(1, shape[0])
        tile = Tile(lossy.encode(stored, settings, bytes(8), lossy.Placement(0, shape[1])), dtype, shape)
        for left, matrix in [(False, stored[1:].T), (True, stored[1:])]:
            vectors = rng.random((2, len(matrix))).astype(dtype)
            found = tile.multiply(vectors, left=left, rows=rows)
            np.testing.assert_allclose(found, vectors.astype("f8") @ matrix, rtol=100 * np.finfo(dtype).eps)
            assert not tile.decoded


@each_kind
def test_damaged_pages_decode_or_are_refused(kind):
    rng = np.random.default_rng(4)
    values = rng.normal(size=(40, 9)).astype("f4")
    values[3:9, 4] = np.nan
    settings = settings_for(kind, values)
    encoded = lossy.encode(rounded(settings, values), settings, bytes(4), lossy.Placement(0, 9))
    refused = 0
    for trial in range(100):
        tile = Tile(encoded, "f4", values.shape)
        payload = bytearray(tile.payload)
        payload[24 + rng.integers(44)] = rng.integers(256)
        tile.payload = bytes(payload[: len(payload) - trial % 2 * rng.integers(60)])
        try:
            tile.read(outer(range(40), range(9)))
        except kernels.Malformed:
            refused += 1
    assert refused > 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a format"),
        ({"format": "int3"}, "unknown lossy format"),
        ({"format": "float16", "bits": 3}, "bits= needs"),
        ({"format": "float16", "range": (0, 1)}, "range= needs"),
        ({"format": "int8", "seed": 1}, "stochastic"),
        ({"format": "int8", "rounding": "truncate"}, "unknown rounding"),
        ({"format": "int8", "per": "row"}, "per must"),
        ({"format": "int8", "range": (1, 0)}, "least, greatest"),
        ({"format": "int8", "range": (0, np.inf)}, "finite"),
        ({"format": "int8", "range": 3}, "least, greatest"),
        ({"format": "int8", "range": ([0], [1]), "per": "array"}, "two numbers"),
        ({"format": "shared-exponent", "bits": 12}, "8 or 16"),
        ({"format": "mantissa", "bits": 2.5}, "whole number"),
        ({"threshold": -1}, "at least 0"),
        ({"threshold": 1, "rounding": "nearest"}, "rounding= needs"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InvalidError, match=message):
        Lossy(**options)
