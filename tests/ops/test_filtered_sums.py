"""Sums and means under a mask made of the table's own columns, on every kind of page."""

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
