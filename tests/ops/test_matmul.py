import shutil

import ml_dtypes
import numpy as np
import pytest
from scipy import sparse

import arraystore
from arraystore import ops
from arraystore.ops.matrices.blocking import Blocking
from arraystore.ops.matrices.factors import Factor
from arraystore.ops.matrices.matmul import Product
from arraystore.runtime.job import Job
from tests.ops.stored import (
    TILINGS,
    assert_nothing_reserved,
    assert_same,
    bytes_read,
    interrupt,
    patched,
    whole,
)


@pytest.mark.parametrize("tiling", TILINGS)
def test_every_kind_of_operand(fast_path, layout, tiling):
    a, b = whole((45, 38)), whole((38, 131), seed=1)
    x, y = (patched(fast_path, m, name=name, layout=layout, **tiling) for name, m in [("a", a), ("b", b)])
    assert_same(ops.matmul(x, y), a @ b)
    assert_same(ops.matmul(y.T, x.T), b.T @ a.T)
    assert_same(ops.matmul(np.asfortranarray(a), y), a @ b)
    assert_same(ops.matmul(x.T, a[:, ::-2]), a.T @ a[:, ::-2])
    assert_same(ops.matmul(x, y, out=fast_path, name="c", layout=layout, **tiling)[...], a @ b)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(("streamed", "buffers"), [((4, 30), 1), ((4, 30), 2), ((17, 7), 2)])
def test_any_blocking_gives_the_product(fast_path, monkeypatch, swapped, streamed, buffers, keeps):
    monkeypatch.setattr(
        Product, "blocking", lambda *_: Blocking(swapped, (40, 30), 17, streamed, buffers, 0, 0, keeps)
    )
    a, b = whole((85, 38), "i1"), whole((67, 38), "i2", 1)
    x, y = patched(fast_path, a, name="a", tile=(9, 20)), patched(fast_path, b, name="b")
    expected = a.astype(int) @ b.T
    assert_same(ops.matmul(x, y.T), expected)
    assert_same(
        ops.matmul(x, y.T, out=fast_path, dtype="f", name="c", tile=(10, 10))[...], expected.astype("f")
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((0, 3), (3, 2)),
        ((2, 3), (3, 0)),
        ((70, 0), (0, 70)),
        ((5,), (5,)),
        ((3,), (3, 5000)),
        ((5000, 3), (3,)),
    ],
)
def test_empty_shapes_and_vectors(fast_path, shapes):
    a, b = map(whole, shapes)
    x, y = arraystore.save(fast_path, a, name="a"), arraystore.save(fast_path, b, name="b")
    assert_same(ops.matmul(x, y), a @ b)
    assert_same(ops.matmul(x, y, out=fast_path, name="c", fill_value=7)[...], np.asarray(a @ b))


@pytest.mark.parametrize(
    ("stored", "given", "result"),
    [
        ("e", None, "f"),
        (ml_dtypes.bfloat16, None, "f"),
        ("?", None, "?"),
        ("?", "l", "l"),
        ("u1", None, "L"),
        ("F", None, "F"),
        ("f", "d", "d"),
        ("d", "e", "e"),
    ],
)
def test_dtypes(fast_path, stored, given, result):
    a = abs(whole((70, 300))).astype(stored)
    x, expected = arraystore.save(fast_path, a), (a.astype("D") @ a.astype("D").T).real.astype(result)
    assert_same(ops.matmul(x, x.T, dtype=given), expected)
    assert_same(ops.matmul(x, x.T, out=fast_path, dtype=given, name="c")[...], expected)


def test_large_integers_and_infinities_follow_numpy(fast_path):
    for a in (np.array([[2**31 - 1, 3], [5, -(2**31)]], "i4"), np.array([[np.inf, 0], [0, 1]])):
        x, wide = arraystore.save(fast_path, a, overwrite=True), a.astype(a.dtype.kind + "8")
        with np.errstate(invalid="ignore"):
            assert_same(ops.matmul(x, x), wide @ wide)


@pytest.mark.slow
def test_reads_stay_within_the_prediction(fast_path):
    arraystore.configure(memory="1MiB")
    a = np.random.default_rng(0).random((512, 512))
    x = arraystore.save(fast_path, a, codec=None)
    for (left, u), (right, v) in [((x, a), (x, a)), ((x, a), (x.T, a.T)), ((x.T, a.T), (x, a))]:
        c, read = bytes_read(lambda: ops.matmul(left, right, out=fast_path, name="c", overwrite=True))  # noqa: B023
        np.testing.assert_allclose(c[...], u @ v)
        product = Product(Factor.of(left, left=True), Factor.of(right, left=False), a.dtype, Job.begin())
        # The prediction knows the shape of pages only roughly.
        assert read <= 1.25 * product.blocking(c.tile, 4 * c[: c.tile[0]].nbytes).read_bytes
        # The wrong loop order would read an operand over a hundred times.
        assert read <= 30 * a.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("has_room", [True, False])
def test_a_streamed_operand_is_read_once_if_the_disk_can_hold_a_copy(fast_path, monkeypatch, has_room):
    arraystore.configure(memory="1MiB")
    a = np.random.default_rng(0).random((512, 512))
    x, usage = arraystore.save(fast_path, a, codec=None, encoding="plain"), shutil.disk_usage(fast_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=has_room << 40))
    c, read = bytes_read(lambda: ops.matmul(x, x, out=fast_path, name="c"))
    np.testing.assert_allclose(c[...], a @ a)
    assert (read < 8 * a.nbytes) == has_room


def test_an_interrupted_product_leaves_nothing(fast_path):
    arraystore.configure(memory="1MiB")
    x, calls = arraystore.save(fast_path, whole((400, 400))), []
    with pytest.raises(KeyboardInterrupt):
        ops.matmul(x, x, out=fast_path, name="c", progress=interrupt)
    assert_nothing_reserved()
    assert list(arraystore.Store(fast_path)) == ["data"]
    ops.matmul(x, x, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and calls[-1] == (400**3, 400**3)


def test_bad_arguments(fast_path):
    x = arraystore.save(fast_path, whole((3, 4)))
    for call, message in [
        (lambda: ops.matmul(x, x), r"\(3, 4\) and \(3, 4\)"),
        (lambda: ops.matmul(x, np.ones((4, 2, 2))), "matrices and vectors"),
        (lambda: ops.matmul(np.eye(2), np.eye(2)), "at least one stored"),
        (lambda: ops.matmul(x, x.T, codec=None), "need out="),
        (lambda: ops.matmul(x, x.T, out=np.empty((3, 3))), "path of a store"),
        (lambda: ops.matmul(x, x.T, dtype=int), "cannot be taken as"),
        (lambda: ops.matmul(x, x.T, out=fast_path), "already has an array"),
    ]:
        with pytest.raises(arraystore.Error, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "height"), [(np.asarray, 299), (sparse.csr_array, 400)])
def test_a_tile_whose_sums_would_fill_the_budget(fast_path, kind, height):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 2, (400, 40), "u1"), rng.integers(0, 2, (40, 3001), "u1")
    x, y, steps = arraystore.save(fast_path / "a", kind(a)), arraystore.save(fast_path / "b", b), []

    def progress(done, total):
        steps.append(done)
        assert len(steps) < 1000

    arraystore.configure(memory="8MB")
    product = ops.matmul(x, y, out=fast_path / "c", dtype="u1", tile=(height, 3001), progress=progress)
    assert np.array_equal(product[...], a.astype("f4") @ b)
    product.verify()
