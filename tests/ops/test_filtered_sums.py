"""Sums and means under a mask made of the table's own columns, on every kind of page."""

from functools import reduce

import numpy as np
import pytest

import arraystore

MASKS = [
    lambda t: t[:, 1] > 20,
    lambda t: (t[:, 0] >= 10) & ~(t[:, -1] * 2 < t[:, 1]),
    lambda t: np.isnan(t[:, 2]) | (t[:, 0] == 3),
    lambda t: ~np.isnan(t[:, 2]),
    lambda t: t[:, 0] > 1000,
]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *(((5000, 7), {"encoding": name}) for name in ("plain", "scaled", "columns", "dictionary", "toc")),
        ((5000, 7), {"tile": (700, 4)}),
        ((5000, 7), {"order": "column"}),
        ((12, 9000), {"encoding": "plain"}),
        ((12, 9000), {"encoding": "toc"}),
        ((300, 1), {}),
    ],
    ids=str,
)
def test_they_follow_numpy(path, shape, options):
    rng = np.random.default_rng(0)
    a = rng.integers(0, 50, shape).astype("f8")
    a[rng.random(len(a)) < 0.1, min(2, shape[1] - 1)] = np.nan
    x = arraystore.save(path, a, **options)
    for _ in range(2):
        lazy = x.lazy()
        for mask in MASKS if shape[1] > 1 else [lambda t: t[:, 0] > 9]:
            kept, expected = lazy[mask(lazy)], a[mask(a)]
            np.testing.assert_array_equal(kept.sum(0).compute(), expected.sum(0))
            np.testing.assert_array_equal(kept.sum().compute(), expected.sum())
            if len(expected):
                mean, greatest = arraystore.compute(kept.mean(0), lazy.max(0))
                np.testing.assert_allclose(mean, expected.mean(0))
                np.testing.assert_array_equal(greatest, a.max(0))
        x[[1, 9], 0] = a[[1, 9], 0] = 3, 2000


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "f2", "f4"])
def test_other_dtypes(path, dtype):
    a = np.random.default_rng(1).integers(0, 3, (4000, 5)).astype(dtype)
    lazy = arraystore.save(path, a).lazy()
    expected = a[a[:, 1] > a[:, 3]].astype("f8").sum(0)
    assert np.array_equal(lazy[lazy[:, 1] > lazy[:, 3]].sum(0).compute(), expected)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "u8", "u1"])
def test_comparisons_promote_as_numpy_does(path, dtype):
    rng = np.random.default_rng(2)
    a = (rng.integers(0, 30, (3001, 4)) / (10 if "f" in dtype else 1)).astype(dtype)
    a[:, 0] = 1
    if "f" in dtype:
        a[rng.integers(len(a), size=50), 1] = rng.choice([np.nan, np.inf, -np.inf], 50)
    lazy = arraystore.save(path, a).lazy()
    limits = [0.1, np.float32(0.1), np.float64(0.3), 2, True, -1, 300, 2**63, 1e300, np.inf, np.nan]
    for relation in (np.less, np.less_equal, np.equal, np.not_equal, np.greater_equal, np.greater):
        for limit in limits:
            with np.errstate(over="ignore"):
                masks = [
                    (relation(t[:, 1], limit), relation(limit, t[:, 1]) & (t[:, 2] > 1)) for t in (lazy, a)
                ]
            for mask, expected in zip(*masks, strict=True):
                assert lazy[mask].sum(0, "f8").compute()[0] == expected.sum(), (relation, limit)


@pytest.mark.parametrize("span", [200, 60_000, 1 << 31])
@pytest.mark.parametrize("base", [0, -(1 << 30), -(1 << 47)])
def test_codes_of_each_width_add_up_exactly(path, span, base):
    rng = np.random.default_rng(3)
    a = rng.integers(0, span, (2003, 5)) * [1.0, 7, 1, 1, 1] + [0, 0, base, 0, 0]
    a[:, 3], a[:, 4] = np.where(a[:, 0] < span // 9, np.nan, a[:, 3]), np.where(a[:, 0] % 5, a[:, 4], 0.5)
    lazy = arraystore.save(path, a, encoding="scaled").lazy()
    for mask in (lambda t: t[:, 0] >= span // 9, lambda t: t[:, 0] < span // 50):
        np.testing.assert_allclose(
            lazy[mask(lazy)].sum(0).compute(), a[mask(a)].sum(0), 1e-14 if base < -1e10 else 0
        )


@pytest.mark.parametrize("width", [32_768, 32_769, 140_000])
def test_rows_too_wide_for_one_piece(path, width):
    a = np.random.default_rng(4).integers(0, 50, (7, width), "u1")
    lazy = arraystore.save(path, a, tile=a.shape).lazy()
    for mask in (lambda t: t[:, 0] > 20, lambda t: t[:, -1] >= t[:, 1]):
        for axis in (0, None):
            np.testing.assert_array_equal(lazy[mask(lazy)].sum(axis).compute(), a[mask(a)].sum(axis))


@pytest.mark.parametrize("shape", [(110_001, 23), (125, 20_001)])
def test_an_integer_total_is_exact_beyond_what_a_double_holds(path, shape):
    x = arraystore.create(path, shape, "u4", tile=shape)
    x[...] = 2**32 - 1
    lazy, first = x.lazy(), np.arange(shape[0]) > 1
    assert int(lazy[lazy[:, -1] > 0].sum().compute()) == (2**32 - 1) * x.size
    assert int(lazy[first].sum().compute()) == (2**32 - 1) * (x.size - 2 * shape[1])


def test_many_comparisons_need_no_more_memory_than_one(path):
    a = np.random.default_rng(5).integers(0, 50, (140_000, 10), "u1")
    lazy = arraystore.save(path, a).lazy()
    arraystore.configure(memory="8MB")
    mask, expected = (reduce(np.logical_and, [t[:, j] > 2 for j in range(10)]) for t in (lazy, a))
    np.testing.assert_array_equal(lazy[mask].sum(0).compute(), a[expected].sum(0))
