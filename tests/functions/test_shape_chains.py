"""Random chains of shape functions against NumPy, with blocks so small that they begin and end anywhere."""

import math
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import arraystore
from tests import internals


def _shape_for(rng, size):
    shape = []
    for _ in range(rng.integers(4)):
        shape.append(int(rng.choice([n for n in range(1, max(size, 3) + 1) if size % n == 0])))
        size //= shape[-1]
    return tuple(rng.permutation([*shape, size]).tolist())


def _key_for(rng, shape):
    count, key = int(rng.integers(1, 5)), []
    for n in shape[: rng.integers(1, len(shape) + 1)]:
        kinds = [slice(None), slice(*rng.integers(-n - 1, n + 2, 2), rng.choice([1, 1, 2, -1, -3]))]
        if n:
            kinds += [int(rng.integers(n)), rng.integers(-n, n, count), rng.integers(n, size=(9, 1))]
            kinds += [rng.permutation(n) < count] * (count <= n)
        key += [None] * (rng.random() < 0.1) + [kinds[rng.integers(len(kinds))]]
    return tuple(key)


def _step(rng, shape):
    """The text of a call on `a`, and its other arguments."""
    axis = int(rng.integers(len(shape)))
    n, few = shape[axis], int(rng.integers(-3, 6))
    mode = str(rng.choice(["constant", "edge", "reflect", "symmetric", "wrap"])) if all(shape) else "constant"
    steps = [
        *[("np.reshape(a, *p)", _shape_for(rng, math.prod(shape)), str(rng.choice(list("CCF"))))] * 4,
        *[("a[p[0]]", _key_for(rng, shape))] * 3,
        ("np.transpose(a, *p)", rng.permutation(len(shape))),
        ("np.concatenate([a, np.flip(a), p[0], 2 * a], p[1])", np.ones(shape, "i1"), axis),
        ("np.stack([a, -a], *p)", axis),
        ("np.roll(a, *p)", few, rng.choice([axis, None])),
        ("np.pad(a, *p)", rng.integers(4, size=(len(shape), 2)), mode),
        ("np.tile(a, p)", 2, 1),
        ("np.repeat(a, *p)", rng.integers(4, size=rng.choice([1, n])), axis),
        ("np.delete(a, *p)", np.flatnonzero(rng.random(n) < 0.4), axis),
        ("np.broadcast_to(a, p)", 3, *shape),
        ("np.triu(a, *p)", few),
        ("np.compress(np.any(a > 5, p[0]), a, p[1])", tuple({*range(len(shape))} - {axis}), axis),
        ("np.take(a, np.ravel(a)[:6].reshape(1, -1) * 7, p[0], mode='wrap')", axis) if n else ("+a",),
        ("a * np.flip(a, *p)", axis),
        ("np.diagonal(a, *p)", few, axis, axis - 1) if len(shape) > 1 else ("np.diag(a[:30], *p)", few),
        *[("np.take_along_axis(a, *p)", rng.integers(n or 1, size=shape), axis)] * (n > 0),
    ]
    return steps[rng.integers(len(steps))]


def _dense(values):
    return values.toarray() if scipy.sparse.issparse(values) else values


@pytest.mark.parametrize("seed", range(20))
def test_chains_follow_numpy(seed, fast_path, monkeypatch):
    rng = np.random.default_rng(seed)
    shape = [(360,), (60, 12), (5, 72), (12, 6, 10)][seed % 4]
    values = rng.integers(1, 9, shape) * (rng.random(shape) < 0.5)
    tile, is_sparse = tuple(int(rng.choice([n, n // 2, 5])) for n in shape), seed % 5 == 0
    x = arraystore.save(fast_path, scipy.sparse.coo_array(values) if is_sparse else values, tile=tile)
    internals.replace(monkeypatch, block_bytes=2048, band_bytes=1, wide_block_bytes=2048, piece_entries=400)
    internals.replace(monkeypatch, wide_row_bytes=rng.choice([300, 1 << 20]), gather_box_bytes=512)
    internals.replace(monkeypatch, gather_few_indices=4)
    got, expected = x.lazy(), values
    for _ in range(rng.integers(1, 5)):
        if expected.ndim and expected.size < 3000:
            call, *p = _step(rng, expected.shape)
            print(call, p)
            got, expected = (eval(call, {"np": np, "a": a, "p": p}) for a in (got, expected))
    assert_array_equal(_dense(got.compute()), expected, strict=True)
    if expected.ndim:
        axis = int(rng.integers(expected.ndim))
        assert_array_equal(pickle.loads(pickle.dumps(got)).sum(axis).compute(), expected.sum(axis))
        assert got.sum().compute() == expected.sum()
        if expected.size:
            assert_array_equal(got.max(axis).compute(), expected.max(axis), strict=True)
            assert_allclose(got.mean((axis, *range(axis))).compute(), expected.mean((axis, *range(axis))))
        assert_array_equal(_dense(arraystore.save(fast_path, got, name="saved")[...]), expected)
        got.explain()
