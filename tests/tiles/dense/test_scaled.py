"""Scaled pages: every form of column keeps its bits, and every kernel on them agrees with NumPy."""

import numpy as np
import pytest

import arraystore
from arraystore import ops
from tests.kernels.tiles import Tile, outer
from tests.tiles.samples import encode_dense
from tests.tiles.twins import decode_dense

ROWS = 3011


def finite_columns(rng):
    def whole(span, base=0):
        return rng.integers(0, span, ROWS) + float(base)

    def mixed(values, share, *others):
        return np.where(rng.random(ROWS) < share, rng.choice(others, ROWS), values)

    return [
        whole(1, 0.1),
        whole(2),
        whole(256, -9),
        whole(60_000, -(10**9)),
        whole(2**32 - 9),
        whole(200) * 3 + 1,
        whole(200, 7) * 3600,
        whole(200, -100) / 10,
        whole(50_000, -25_000) / 1000,
        whole(10**8) / 10**12,
        whole(11) * 10 + 4.5,
        (whole(9000) / 100).astype("f4").astype("f8"),
        rng.standard_normal(ROWS).astype("f4").astype("f8"),
        rng.standard_normal(ROWS),
        rng.standard_normal(40)[rng.integers(0, 40, ROWS)],
        rng.standard_normal(300)[rng.integers(0, 300, ROWS)],
        mixed(whole(20_000) / 100, 0.02, np.pi),
        mixed(whole(20_000) / 100, 0.02, np.pi, -0.0, 1 / 3, 5e-324),
    ]


def table(seed, *, holes):
    rng = np.random.default_rng(seed)
    values = np.column_stack(finite_columns(rng))
    if holes:
        values[:, 1::2] = np.where(rng.random((ROWS, 9)) < 0.01, np.nan, values[:, 1::2])
        values[[5, 900], [7, 8]] = np.inf, -np.inf
    return values


def assert_close(found, expected, sizes):
    """To rounding: `sizes` are the sums of the terms' magnitudes."""
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~is_finite], expected[~is_finite])
    assert (abs(found[is_finite] - expected[is_finite]) <= 1e-13 * sizes[is_finite]).all()


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_every_form_keeps_its_bits(isa, dtype, holes):
    values = table(0, holes=holes).astype(dtype)
    encoded = encode_dense(values, "scaled")
    assert encoded.nbytes < values.nbytes * (0.4 if dtype == "f8" else 0.7)
    assert decode_dense(encoded) == values.tobytes()
    tile = Tile(encoded, dtype, values.shape)
    for rows in (range(ROWS), range(5, 1000), range(0, ROWS, 7)):
        for columns in (range(18), range(3, 4), range(2, 17, 5), range(6, 11)):
            assert tile.read(outer(rows, columns)).tobytes() == values[np.ix_(rows, columns)].tobytes()


def test_the_quick_division_is_exact(isa):
    rng = np.random.default_rng(1)
    whole = rng.integers(0, 2**31, (20_000, 19)) + rng.integers(-(2**48), 2**48, 19) // 10 ** (
        np.arange(19) % 6
    )
    values = whole / 10.0 ** np.arange(19)
    encoded = encode_dense(values, "scaled")
    assert encoded.nbytes < 0.6 * values.nbytes
    assert (
        Tile(encoded, "d", values.shape).read(outer(*map(range, values.shape))).tobytes() == values.tobytes()
    )


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("holes", [False, True])
@np.errstate(invalid="ignore")
def test_kernels_agree_with_numpy(path, isa, holes, patched):
    a, rng = table(2, holes=holes), np.random.default_rng(3)
    x = arraystore.save(path, a, encoding="scaled", tile=(1003, 18))
    if patched:
        rows = np.unique([0, 7, 8, 255, 256, 1002, ROWS - 1, *rng.integers(0, ROWS, 40)])
        x[rows] = a[rows] = rng.random((len(rows), 18))
    assert "scaled" in x.stats().encodings
    size = abs(a)
    for count in ((), (3,)):
        v, u, w = (
            rng.standard_normal((18, *count)),
            rng.standard_normal((*count, ROWS)),
            rng.random((ROWS, *count)),
        )
        assert_close(x @ v, a @ v, size @ abs(v))
        assert_close(u @ x, u @ a, abs(u) @ size)
        assert_close(ops.mmchain(x, v), a.T @ (a @ v), size.T @ (size @ abs(v)))
        assert_close(ops.mmchain(x, v, w), a.T @ (w * (a @ v)), size.T @ (size @ abs(v)))
    assert_close(ops.gram(x), np.einsum("ij,ik->jk", a, a), size.T @ size)
    labels, lazy = rng.integers(0, 5, ROWS), x.lazy()
    sums = [np.stack([each[labels == k].sum(0) for k in range(5)]) for each in (a, size)]
    assert_close(ops.group_sums(x, labels), *sums)
    for mask in (np.isfinite(a).all(1), labels == 1, np.arange(ROWS) > 2500):
        assert_close(lazy[mask].sum(0).compute(), a[mask].sum(0), size[mask].sum(0))
    mask = (a[:, 2] > 50) & (a[:, 7] < 0)
    assert_close(
        lazy[(lazy[:, 2] > 50) & (lazy[:, 7] < 0)].sum(0).compute(), a[mask].sum(0), size[mask].sum(0)
    )
    for axis in (0, 1):
        np.testing.assert_array_equal(x.max(axis), a.max(axis))
        np.testing.assert_array_equal(x.min(axis), a.min(axis))
        np.testing.assert_allclose(x.var(axis), a.var(axis), 1e-9, 1e-25)


@pytest.mark.parametrize("dtype", ["i2", "u4", "i8", "f8"])
def test_sums_of_whole_numbers_are_exact(path, dtype):
    rng = np.random.default_rng(4)
    exact = rng.integers(0, 200, (ROWS, 6)) * [1, 3, 7, 10, 100, 1] + [0, 1, 14, 5, 0, 300]
    x, v, labels = (
        arraystore.save(path, exact.astype(dtype), encoding="scaled"),
        np.arange(6.0),
        exact[:, 0] % 3,
    )
    assert x.stats().encodings == {"scaled": 1}
    assert np.array_equal(x.sum(0), exact.sum(0))
    assert np.array_equal(x @ v, exact @ v)
    assert np.array_equal(ops.mmchain(x, v), exact.T @ (exact @ v))
    assert np.array_equal(ops.gram(x), exact.T @ exact)
    assert np.array_equal(ops.group_sums(x, labels), [exact[labels == k].sum(0) for k in range(3)])


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_vectors_neither_overflow_nor_vanish(path, scale):
    a = np.random.default_rng(5).integers(1, 10**9, (100, 4)) / 1e15
    x = arraystore.save(path, a, encoding="scaled")
    np.testing.assert_allclose(x @ np.full(4, scale), a @ np.full(4, scale), 1e-13)
    np.testing.assert_allclose(np.full(100, scale) @ x, np.full(100, scale) @ a, 1e-13)


@pytest.mark.parametrize(
    "make",
    [
        lambda values: values.round(2),
        lambda values: (values * 1000).round(4),
        lambda values: values.astype("f4").astype("f8"),
        lambda values: np.where(values > 1, np.nan, values.round(3)),
    ],
)
def test_auto_finds_short_numbers(path, make):
    values = make(np.random.default_rng(6).standard_normal((20_000, 12)) * np.arange(1, 13))
    stats = arraystore.save(path, values).stats()
    assert set(stats.encodings) == {"scaled"}
    assert stats.pool_ratio > 1.9


@pytest.mark.parametrize(
    ("largest", "dtype"), [(255, "f8"), (255, "u1"), (256, "i8"), (257, "f8"), (40_000, "f8")]
)
def test_wide_grams_of_small_whole_numbers_are_exact(path, largest, dtype):
    exact = largest - np.random.default_rng(7).integers(0, 3, (1100, 300))
    values = exact.astype(dtype)
    assert np.array_equal(ops.gram(arraystore.save(path, values)), exact.T.astype("f8") @ exact)
