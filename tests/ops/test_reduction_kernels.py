"""Reductions and products on the pages of arrays of any rank, dtype, tiling and encoding, beside NumPy."""

import itertools

import _arraystore_kernels as kernels
import ml_dtypes
import numpy as np
import pytest

import arraystore
from arraystore import ops

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "i8", "f2", "bfloat16", "f4", "f8"]


def sample(rng, shape, dtype):
    """Values of the dtype's whole range, or so few that another encoding holds them."""
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    if dtype.kind == "b" or rng.random() < 0.4:
        return (rng.integers(0, 7, shape) - 3 * (dtype.kind not in "ub")).astype(dtype)
    if dtype.kind in "iu":
        return rng.integers(max(np.iinfo(dtype).min, -(2**40)), min(np.iinfo(dtype).max, 2**40), shape, dtype)
    return (rng.standard_normal(shape) * 10 + 3).astype(dtype)


def check(x, model, axes):
    wide = model.astype("f8")
    for name in ("min", "max"):
        assert np.array_equal(getattr(x, name)(axes).astype("f8"), getattr(wide, name)(axes), equal_nan=True)
    if model.dtype.kind in "biu":
        assert np.array_equal(x.sum(axes), model.sum(axes))
    for name in ("mean", "var"):
        np.testing.assert_allclose(getattr(x, name)(axes, "f8"), getattr(wide, name)(axes), 1e-11, 1e-11)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_axes_of_any_tiles(tmp_path, isa, dtype):
    rng = np.random.default_rng([DTYPES.index(dtype), len(str(isa))])
    for trial, shape in enumerate([(700,), (600, 3), (37, 70), (9, 41, 35), (5, 70, 2, 3)]):
        model = sample(rng, shape, dtype)
        options = {
            "tile": [int(rng.integers(side // 2, side + 3)) for side in shape],
            "order": rng.choice(["row", "column"]).item(),
            "encoding": rng.choice(["auto", "plain", "frame", "dictionary", "packed", "columns"]).item(),
        }
        x = arraystore.save(tmp_path / f"{trial}.arr", model, **options)
        if rng.random() < 0.3:
            key = tuple(rng.integers(0, side, 2) for side in shape)
            x[key] = model[key] = 1
        every = [a for n in range(len(shape)) for a in itertools.combinations(range(len(shape)), n + 1)]
        for index in rng.permutation(len(every))[:5]:
            check(x, model, every[index])


@pytest.mark.parametrize(
    ("shape", "tile"),
    [((6, 410, 390), (4, 410, 390)), ((3, 5, 140_000), (3, 5, 140_000)), ((70, 150, 130), None)],
)
def test_volumes_are_not_gathered(path, monkeypatch, shape, tile):
    """Pages end in the middle of lines, and pieces cut through tiles or hold several."""
    model = np.random.default_rng(0).integers(0, 4096, shape, "u2")
    x = arraystore.save(path, model, tile=tile)
    monkeypatch.delattr(kernels, "gather")
    for axes in (0, 1, 2, (0, 1), (0, 2), None):
        check(x, model, axes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f4", "f8"])
@pytest.mark.parametrize("cols", [3, 13, 64])
def test_special_values_stay_in_their_rows_and_columns(path, isa, dtype, cols):
    rng = np.random.default_rng(cols)
    model = rng.standard_normal((301, cols)).astype(sample(rng, 1, dtype).dtype)
    model[[0, 150, 300, 7], [cols - 1, 1, cols - 2, 0]] = np.inf, np.nan, -np.inf, 6e-8
    x, v, u = arraystore.save(path, model), rng.random(cols, "f4"), rng.random(301, "f4")
    for axis in (0, 1):
        check(x, model, axis)
    np.testing.assert_allclose(x @ v, model.astype("f8") @ v, 1e-5, 1e-5)
    np.testing.assert_allclose(u @ x, u @ model.astype("f8"), 1e-5, 1e-4)


@pytest.mark.parametrize("dtype", ["f2", "bfloat16"])
def test_every_half_float_converts(path, isa, monkeypatch, dtype):
    model = np.arange(1 << 16, dtype="u2").view(sample(np.random.default_rng(0), 1, dtype).dtype)[None]
    x = arraystore.save(path, model, encoding="plain")
    monkeypatch.delattr(kernels, "gather")
    with np.errstate(invalid="ignore"):
        for wide in ("f4", "f8"):
            assert np.array_equal(np.ones(1, wide) @ x, model[0].astype(wide), equal_nan=True)


@pytest.mark.parametrize("encoding", ["plain", "dictionary", "toc", "columns"])
def test_half_floats_in_every_operator(path, encoding):
    model = np.random.default_rng(1).integers(0, 9, (900, 20)).astype("f2")
    x, wide, v = arraystore.save(path, model, encoding=encoding), model.astype("f8"), np.arange(20.0)
    mask, labels = wide[:, 0] > 3, np.arange(900) % 3
    assert np.array_equal(ops.mmchain(x, v), wide.T @ (wide @ v))
    assert np.array_equal(ops.gram(x), wide.T @ wide)
    assert np.array_equal(x.lazy()[mask].sum(0).compute(), wide[mask].sum(0))
    assert np.array_equal(ops.group_sums(x, labels), [wide[labels == k].sum(0) for k in range(3)])
    assert np.array_equal(ops.topk(x, v, 5).scores, np.sort(wide @ v)[:-6:-1])


@pytest.mark.parametrize("axis", [0, 1, None])
def test_variance_keeps_its_digits(path, axis):
    """A large mean, and an outlier as the first value."""
    gaps = np.random.default_rng(2).integers(-(2**20), 2**20, (3000, 50)) / 2**20
    gaps[0, :25] = 1e4
    np.testing.assert_allclose(arraystore.save(path, gaps + 2**30).var(axis), gaps.var(axis), 1e-7)


@pytest.mark.parametrize(
    ("shape", "dtype", "is_cubic"),
    [
        ((512, 512, 512), "u2", True),
        ((160, 640, 640), "u1", True),
        ((3650, 181, 360), "f4", True),
        ((400, 37, 181, 360), "f8", True),
        ((10**6, 300), "f4", False),
        ((60_000, 28, 28), "u1", False),
        ((5000, 224, 224, 3), "u1", False),
        ((100, 3, 224, 224), "f4", False),
        ((0, 512, 512), "u2", False),
        ((1, 512, 512), "u2", False),
    ],
)
def test_default_tiles(path, shape, dtype, is_cubic):
    tile = arraystore.create(path, shape, dtype).tile
    assert max(tile) <= 4 * min(tile) if is_cubic else tile[1:] == shape[1:]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("dtype", "wide"), [("u1", "f4"), ("i2", "f8"), ("f2", "f4"), ("f4", "f4"), ("f8", "f8")]
)
@pytest.mark.parametrize("encoding", ["auto", "plain", "dictionary"])
def test_products_with_many_vectors(tmp_path, isa, monkeypatch, dtype, wide, encoding):
    rng = np.random.default_rng(3)
    monkeypatch.delattr(kernels, "gather")
    for shape, count in [((301, 3), 2), ((530, 77), 7), ((130, 300), 32), ((6, 9), 13)]:
        model = rng.integers(0, 50, shape).astype(dtype)
        x = arraystore.save(tmp_path / f"{count}.arr", model, encoding=encoding)
        right, left = (rng.integers(-9, 9, (count, length)).astype(wide) for length in shape[::-1])
        assert np.array_equal(x @ right.T, model.astype("f8") @ right.T)
        assert np.array_equal(left @ x, left @ model.astype("f8"))


@pytest.mark.parametrize("encoding", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_lossy_codes(path, isa, encoding, dtype):
    rng = np.random.default_rng(4)
    x = arraystore.save(path, rng.standard_normal((1201, 43), dtype), encoding=encoding)
    model, v, u = x[...], rng.random(43, dtype), rng.random(1201, dtype)
    for axis in (0, 1):
        check(x, model, axis)
    np.testing.assert_allclose(x @ v, model.astype("f8") @ v, 1e-5, 1e-5)
    np.testing.assert_allclose(u @ x, u @ model.astype("f8"), 1e-5, 1e-4)
