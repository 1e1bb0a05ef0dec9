"""Bit planes: exact as they are, and the top bits at any precision."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import _arraystore_kernels as kernels
import numpy as np
import pytest
import scipy.sparse

import arraystore
from arraystore.storage.refs import REF
from arraystore.tiles.dense import bitplanes
from tests.tiles.dense import plane_twins
from tests.tiles.twins import decode_dense

PRECISIONS = (1, 4, 8, 9, 16, 17, 24, 31, 32)


def normal(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def awkward(dtype, rows=700):
    """A column for each thing that fixed point is bad at."""
    data, info = normal((rows, 11), dtype), np.finfo(dtype)
    data[:, 0] = 3.25
    data[:, 1] = data[:, 1] > 0
    data[::7, 2], data[1::7, 2], data[2::7, 2], data[3::7, 2] = np.nan, np.inf, -np.inf, -0.0
    data[:, 3] = np.nan
    data[:, 4] *= info.smallest_subnormal * 100
    data[:4, 5] = info.max, info.min, info.max / 4, info.min / 4
    data[:, 6] += 1e6
    data[:, 7] *= 10.0 ** (np.arange(rows) % 40 - 20)
    data.view(f"u{data.itemsize}")[7, 2] += 5  # a NaN with a payload
    return data


def save(path, data, **options):
    return arraystore.save(path, data, encoding="bitplanes", **options)


def expected(data, tile, bits):
    out = np.empty_like(data)
    for corner in np.ndindex(*(-(-n // side) for n, side in zip(data.shape, tile, strict=True))):
        key = tuple(slice(i * side, (i + 1) * side) for i, side in zip(corner, tile, strict=True))
        out[key] = plane_twins.top_bits(data[key].reshape(len(data[key]), -1), bits).reshape(data[key].shape)
    return out


def same_bits(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_array_equal(found.view(f"u{found.itemsize}"), wanted.view(f"u{wanted.itemsize}"))


@pytest.fixture(params=range(kernels.best_isa() + 1))
def each_isa(request):
    kernels.use_isa(request.param)
    yield
    kernels.use_isa(kernels.best_isa())


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(bitplanes, "_MOST_PAGE_BYTES", 256)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_pages_follow_the_format(dtype, each_isa, small_bands):
    for data in awkward(dtype), normal((300, 1), dtype), normal((1, 5), dtype):
        tile = bitplanes.encode(data)
        assert decode_dense(tile) == data.tobytes()
        assert decode_dense(tile, 5) == plane_twins.top_bits(data, 5).tobytes()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_reads_are_exact_or_the_top_bits(fast_path, dtype, each_isa, small_bands):
    data = awkward(dtype)
    x = save(fast_path, data, tile=(512, 11))
    same_bits(x[...], data)
    for bits in PRECISIONS:
        np.testing.assert_array_equal(x.at_precision(bits)[...], expected(data, x.tile, bits))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_errors_are_bounded_and_unbiased(fast_path, dtype):
    data = (
        np.random.default_rng(0).random((4000, 6)) * [1, 10, 1e-3, 1e9, 5, 1] - [0, 5, 0, 3e8, -100, 2]
    ).astype(dtype)
    x, span = save(fast_path, data), np.ptp(data.astype(float), axis=0)
    for bits in range(1, 33):
        read = x.at_precision(bits)[...]
        error, bound = read.astype(float) - data, span * 2.0 ** -(bits + 1)
        assert (np.abs(error) <= bound * (1 + 2.0**-18) + np.spacing(np.abs(read)) / 2).all()
        assert bits > 12 or (np.abs(error.mean(axis=0)) < bound / 20).all()


@pytest.mark.parametrize("cols", [1, 54, 784])
def test_a_read_takes_its_share_of_the_bytes(fast_path, cols):
    data = np.random.default_rng(0).random((900_000 // cols + 3, cols), np.float32)
    x = save(fast_path, data[:1024] if cols == 784 else data, codec=None)
    if cols < 8:  # a product cuts such tall tiles across their bands, which two threads might both read
        arraystore.configure(threads=1)
    for bits in 1, 4, 16, 32:
        for read in (lambda view: view[...], lambda view: view @ np.ones(cols, "f4")):
            arraystore.clear_cache()
            before = arraystore.io_stats()["bytes_read"]
            read(x.at_precision(bits))
            assert 1 <= (arraystore.io_stats()["bytes_read"] - before) / (x.nbytes * bits / 32) <= 1.1


@pytest.mark.parametrize(("dtype", "most"), [("f4", 1.06), ("f8", 1.02)])
def test_mends_take_little_room(dtype, most):
    data = normal((4000, 50), dtype)
    assert bitplanes.encode(data).nbytes < most * data.nbytes


@pytest.mark.parametrize(
    ("shape", "tile"), [((5000,), (2048,)), ((150, 700), (64, 400)), ((90, 9, 20), (64, 6, 16))]
)
def test_every_kind_of_key(fast_path, shape, tile, small_bands):
    data, rng = normal(shape), np.random.default_rng(1)
    x = save(fast_path, data, tile=tile)
    picks = [rng.integers(n, size=40) for n in shape]
    keys = [5, -1, slice(3, 80), slice(None, None, -3), picks[0], tuple(picks), tuple(p[0] for p in picks)]
    keys += [(..., 3), (..., slice(2, 19)), (..., slice(1, None, 7)), (..., picks[-1]), data > 2, slice(0)]
    for array, model in (x, data), (x.at_precision(6), expected(data, tile, 6)):
        for key in keys * 2:  # repeats would meet the shortcuts for resident blocks
            np.testing.assert_array_equal(array[key], model[key])
        np.testing.assert_array_equal(array.oindex[tuple(picks)], model[np.ix_(*picks)])


@pytest.mark.parametrize(("dtype", "tile"), [("f4", (512, 54)), ("f8", (512, 54)), ("f4", (512, 32))])
def test_operators_agree_with_what_reads_give(fast_path, dtype, tile, each_isa, small_bands):
    data = normal((900, 54), dtype) + np.arange(54, dtype=dtype) / 9
    x = save(fast_path, data, tile=tile)
    x[[5, 600], [3, 40]] = 9
    v, u = normal((54, 3), dtype, 1), normal((3, 900), dtype, 2)
    for array in x, *map(x.at_precision, (3, 12, 20)):
        model = array[...].astype(float)
        for found, wanted in [
            (array @ v, model @ v),
            (array @ v[:, 0].astype(float), model @ v[:, 0]),
            (u @ array, u @ model),
            (array.sum(axis=0), model.sum(axis=0)),
            (array.mean(axis=1), model.mean(axis=1)),
            (array.max(axis=0), model.max(axis=0)),
            (arraystore.ops.gram(array), model.T @ model),
            (arraystore.ops.mmchain(array, v[:, 0]), model.T @ (model @ v[:, 0])),
            ((array * 2 + 1).sum().compute(), (model * 2 + 1).sum()),
        ]:
            np.testing.assert_allclose(
                found, wanted, atol=np.abs(wanted).max() * (1e-5 if dtype == "f4" else 1e-12)
            )


def test_products_run_on_codes_unless_values_are_not_finite(fast_path, monkeypatch):
    data, v, u = normal((600, 9)), normal(9), normal(600)
    data[400, 2], data[401, 3] = np.nan, np.inf
    view = save(fast_path, data, tile=(300, 9)).at_precision(4)
    model, decoded, multiply = view[...], [], kernels.planes.multiply
    monkeypatch.setattr(kernels.planes, "multiply", lambda *a: decoded.append(multiply(*a)) or 0)
    for bands in 1, 2:
        decoded.clear()
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(view @ v, model @ v, atol=1e-4)
            np.testing.assert_allclose(u @ view, u @ model, atol=1e-3)
        assert sum(decoded) == 2 * bands
        v[0] = u[0] = np.inf


def test_updates_merges_and_compaction_lose_nothing(fast_path):
    model = awkward("f4", 900)
    x = save(fast_path, model, tile=(256, 11))
    before = x.at_precision(2)
    old = before[...]
    x[3, 8] = model[3, 8] = 0.123
    assert x.at_precision(2)[3, 8] == model[3, 8]
    for seed in range(5):
        x[100 * seed : 100 * seed + 200] = model[100 * seed : 100 * seed + 200] = normal((200, 11), seed=seed)
        x.append(rows := normal((150, 11), seed=seed))
        model = np.concatenate([model, rows])
    x.resize((1500, 10))
    same_bits(x[...], model[:1500, :10].copy())
    x.compact()
    same_bits(x[...], model[:1500, :10].copy())
    assert set(x.stats().encodings) == {"bitplanes"}
    np.testing.assert_array_equal(before[...], old)


@pytest.mark.parametrize(("first", "second"), [("bitplanes", "plain"), ("plain", "bitplanes")])
def test_an_append_that_loses_to_another_encoding(fast_path, first, second):
    data = normal((256, 8))
    x = arraystore.save(fast_path, data, encoding=first, tile=(256, 8))
    with x.transaction(buffer=1), ThreadPoolExecutor(1) as other:
        x.append(data)
        other.submit(
            arraystore.save, fast_path, -data, encoding=second, tile=(256, 8), overwrite=True
        ).result()
    same_bits(x[...], np.concatenate([-data, data]))


def test_a_view_is_an_array(fast_folder):
    data = normal((500, 12))
    x = save(fast_folder / "x", data, codec="zstd")
    view, model = x.at_precision(np.int64(3)), plane_twins.top_bits(data, 3)
    assert (view.precision, view._snapshot().precision, x.precision, x._snapshot().precision) == (
        3,
        3,
        None,
        None,
    )
    assert "3 bits" in repr(view)
    copy = arraystore.save(fast_folder / "copy", view)
    for same in (
        view,
        copy,
        x.at_precision(1).at_precision(3),
        *pickle.loads(pickle.dumps((view, view._snapshot()))),
    ):
        same_bits(same[...], model)
    np.testing.assert_array_equal(np.concatenate([values for _, values in view.cells()]), model.ravel())
    same_bits(np.concatenate(list(arraystore.Loader(view, batch_size=64, shuffle=False))), model)
    matrix = arraystore.save(fast_folder / "sparse", scipy.sparse.eye_array(12, dtype="f4").tocsr())
    product = arraystore.ops.matmul(view, matrix)[...]
    np.testing.assert_array_equal(product.toarray() if scipy.sparse.issparse(product) else product, model)
    with pytest.raises(arraystore.ReadOnlyError, match="3 bits"):
        view[0] = 1
    view.close()
    same_bits(x[...], data)


def test_more_than_the_budget(fast_path):
    data = normal((48_000, 54))
    x = save(fast_path, data)
    rows = np.random.default_rng(0).integers(len(data), size=300)
    arraystore.configure(memory="8MB")
    same_bits(x[rows], data[rows])
    np.testing.assert_allclose(x @ data[0], data @ data[0], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "i4"}, "float32 or float64"),
        ({"order": "column"}, "order='row'"),
        ({"layout": "btree"}, "fragments"),
        ({"sparse": True}, "dense"),
    ],
)
def test_other_arrays_are_refused(tmp_path, options, cause):
    with pytest.raises(arraystore.UnsupportedError, match=cause):
        arraystore.create(tmp_path / "x", (10, 10), **{"dtype": "f4", **options}, encoding="bitplanes")


def test_other_precisions_are_refused(fast_folder):
    with pytest.raises(arraystore.UnsupportedError, match="encoding='bitplanes'"):
        arraystore.save(fast_folder / "plain", normal(10)).at_precision(4)
    x = save(fast_folder / "x", normal(10))
    for bits in 0, 33, 2.5, True, None:
        with pytest.raises(arraystore.InvalidError, match="1 to 32"):
            x.at_precision(bits)
    with x.transaction():
        x[0] = 1
        with pytest.raises(arraystore.InvalidError, match="end the transaction"):
            x.at_precision(4)


def test_damage_to_a_low_plane_spares_a_coarse_read(tmp_path):
    data = normal((2000, 20))
    x = save(tmp_path / "x", data, codec=None)
    (segment,) = (tmp_path / "x" / "segments").iterdir()
    damaged = bytearray(segment.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    segment.write_bytes(damaged)
    arraystore.clear_cache()
    same_bits(x.at_precision(8)[...], plane_twins.top_bits(data, 8))
    for check in x.verify, lambda: x[...]:
        with pytest.raises(arraystore.CorruptionError):
            check()


def _held(blocks, children=0):
    refs = np.zeros(len(blocks), REF)
    refs["size"], refs["children"] = [len(block) for block in blocks], children
    return np.empty(0, np.uint8), b"".join(blocks), refs["size"].cumsum(dtype=np.int64) - refs["size"], refs


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_kernels_check_every_length(dtype):
    data, rng = awkward(dtype, 50), np.random.default_rng(0)
    tile, out = bitplanes.encode(data), np.empty_like(data)
    pages = [tile.data[a:b].tobytes() for a, b in zip(tile.bounds, tile.bounds[1:], strict=False)]
    children, head = bytes(len(pages) * REF.itemsize), tile.header.pack() + tile.shared
    box, tasks = np.array([0, 0, *data.shape]), np.array([0, 0, 0, len(data)])
    packed = arraystore.model.selection.Region.whole(data.shape).selection().packed

    def read(blocks):
        tiles = _held([children + blocks[0]], len(pages))
        kernels.planes.gather(
            tiles, box, _held(blocks[1:]), tasks, packed, 0, out.view(np.uint8), data.itemsize
        )

    whole = [head, *pages]
    read(whole)
    same_bits(out, data)
    for index, block in enumerate(whole):
        with pytest.raises(kernels.Malformed):
            read([*whole[:index], block[:-1], *whole[index + 1 :]])
    for index in 0, 1, len(pages):  # the header, and the two lists: an error or wrong values, never a crash
        for at in range(24):
            block = bytearray(whole[index])
            block[at] ^= int(rng.integers(1, 256))
            with suppress(kernels.Malformed):
                read([*whole[:index], bytes(block), *whole[index + 1 :]])


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (2, 2), (1, 70_000)])
def test_odd_shapes(fast_path, shape):
    data = normal(shape)
    x = save(fast_path, data)
    same_bits(x[...], np.asarray(data))
    np.testing.assert_allclose(x.at_precision(24)[...], data, atol=1e-6)
    np.testing.assert_allclose(x.at_precision(16).sum(), data.sum(), atol=1e-3)


def test_unwritten_cells_keep_the_fill_value(fast_path):
    x = arraystore.create(fast_path, (30_000, 8), "f4", encoding="bitplanes", fill_value=0.3, tile=(256, 8))
    model = np.full(x.shape, 0.3, "f4")
    x[512:768] = rows = normal((256, 8))
    model[512:768] = plane_twins.top_bits(rows, 2)
    same_bits(x.at_precision(2)[...], model)
    np.testing.assert_allclose(x.at_precision(2) @ rows[0], model @ rows[0], atol=1e-5)
