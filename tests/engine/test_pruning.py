"""Filters and extremes that statistics settle: NumPy's answers, from a small share of the bytes."""

import itertools
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arraystore
from arraystore import ATMatrix, Lossy, algorithms, ops
from tests import internals
from tests.format.reader.arrays import read_dense, tiles_of
from tests.format.reader.store import Folder

predict = internals.find("predict")
ROWS = 131_072
LOW, HIGH = 65_536 - 260, 65_536 + 260  # 0.4% of the rows, across two tiles


def cold(call):
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    return call(), arraystore.io_stats()["bytes_read"] - before


@pytest.fixture(scope="module", params=["plain", "encoded", "column", "beside"])
def sorted_table(request, tmp_path_factory):
    """A table of 16 MB with its sorted key: its first column, or a vector beside it."""
    rng, kind = np.random.default_rng(0), request.param
    values = rng.integers(0, 50_000, (ROWS, 16)) / 100 if kind == "encoded" else rng.random((ROWS, 16))
    if kind != "beside":
        values[:, 0] = np.arange(ROWS)
    store = arraystore.Store(tmp_path_factory.mktemp("pruning") / "x.arr", "a")
    x = store.save("x", values, **({"order": "column", "tile": (1024, 16)} if kind == "column" else {}))
    return x, store.save("t", np.arange(ROWS)).lazy() if kind == "beside" else x.lazy()[:, 0], values


CONSUMERS = {
    "rows": (lambda kept, path: kept.compute(), lambda a: a),
    "sum": (lambda kept, path: kept.sum(0).compute(), lambda a: a.sum(0)),
    "var": (lambda kept, path: kept.var(0).compute(), lambda a: a.var(0)),
    "max": (lambda kept, path: kept.max(0).compute(), lambda a: a.max(0)),
    "len": (lambda kept, path: len(kept), len),
    "twice": (lambda kept, path: kept[kept[:, 1] > 0.5].compute(), lambda a: a[a[:, 1] > 0.5]),
    "product": (lambda kept, path: (kept @ np.ones(16)).compute(), lambda a: a.sum(1)),
    "gram": (lambda kept, path: (kept.T @ kept).compute(), lambda a: a.T @ a),
    "operator": (lambda kept, path: ops.gram(kept), lambda a: a.T @ a),
    "column": (lambda kept, path: (kept[:, 3] * 2).compute(), lambda a: a[:, 3] * 2),
    "save": (lambda kept, path: arraystore.save(path, kept)[...], lambda a: a),
    "loader": (lambda kept, path: np.concatenate(list(arraystore.Loader(kept, batch_size=99))), lambda a: a),
    "solver": (lambda kept, path: algorithms.pca(kept, 1).mean, lambda a: a.mean(0)),
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_a_narrow_filter_reads_little(sorted_table, name, tmp_path):
    (x, key, values), (ours, numpys) = sorted_table, CONSUMERS[name]
    found, nbytes = cold(lambda: ours(x.lazy()[(key >= LOW) & (key < HIGH)], tmp_path / "kept.arr"))
    assert_allclose(found, numpys(values[LOW:HIGH]))
    assert nbytes <= 0.04 * x.stats().stored_bytes


@pytest.mark.slow
def test_a_stored_array_takes_such_a_mask_too(sorted_table):
    x, key, values = sorted_table
    found, nbytes = cold(lambda: x[(key >= LOW) & (key < HIGH)])
    assert_array_equal(found, values[LOW:HIGH])
    assert nbytes <= 0.04 * x.stats().stored_bytes


def test_a_filter_that_keeps_nothing(sorted_table):
    x, key, _ = sorted_table
    kept = x.lazy()[key < 0]
    found, nbytes = cold(lambda: arraystore.compute(kept, kept.sum(0), kept.T @ kept, (key < 0).any()))
    assert found[0].shape == (0, 16) and not any(each.any() for each in found[1:])
    assert nbytes <= 0.01 * x.stats().stored_bytes
    assert not kept.sum(0).compute().any()
    with pytest.raises(ValueError, match="zero-size"):
        kept.max(0).compute()


def test_explain_shows_what_is_skipped(sorted_table, capsys):
    x, key, _ = sorted_table
    kept = x.lazy()[(key >= LOW) & (key < HIGH)]
    for expression in kept, kept.sum(0):
        expression.explain()
        skipped = re.search(r"'x'.*\n +skip ([\d,]+) of 131,072 rows", capsys.readouterr().out)
        assert 0.96 * ROWS < int(skipped[1].replace(",", "")) <= ROWS - (HIGH - LOW)
        assert 0.4 < predict([expression._node]).bytes_read / cold(expression.compute)[1] < 2.5
    x.lazy()[x.lazy()[:, 1] > 0.5].sum(0).explain()
    assert "skip" not in capsys.readouterr().out


def test_bits_do_not_depend_on_threads_budget_or_history(sorted_table):
    x, key, _ = sorted_table

    def results():
        kept = x.lazy()[(key > 9_000) & (key < 70_001) & (x.lazy() @ np.ones(16) > 7)]
        every = kept.sum(0), kept.std(0), kept.T @ kept, x.lazy()[key > 40_000].mean(0)
        return [pickle.loads(pickle.dumps(each)).compute().tobytes() for each in every]

    first = results()
    arraystore.configure(memory="24MiB", threads=1)
    assert cold(results)[0] == first == results()


def test_blocks_give_the_bits_that_they_would_unpruned(sorted_table):
    x, key, _ = sorted_table
    hidden = np.cbrt(key - 50_000.5)  # of the same sign, by a function that is not reasoned about
    pruned, whole = (x.lazy()[mask & (x.lazy()[:, 2] > 0.3)] for mask in (key > 50_000, hidden > 0))
    for use in lambda a: a.var(0), lambda a: a.T @ a, lambda a: (a * a).sum(0), lambda a: a @ np.ones(16):
        assert use(pruned).compute().tobytes() == use(whole).compute().tobytes()


def test_extremes_read_almost_nothing(fast_path, capsys):
    values = np.random.default_rng(1).standard_normal((ROWS, 32), np.float32)
    x = arraystore.save(fast_path, values, tile=(4096, 32))
    assert x.stats().stored_bytes < 1.004 * values.nbytes
    for use in np.max, lambda a: a.min(0), lambda a: np.nanmax(a, 0), lambda a: a.max(0, keepdims=True):
        found, nbytes = cold(lambda use=use: use(x))
        assert_array_equal(found, use(values), strict=True)
        assert nbytes < 0.002 * values.nbytes
    lazy = x.lazy()
    uses = lambda a: (a[:, 3].max(), a[:, [5, 2]].min(0), a.T.max(1), np.isnan(a).any(), (a > 9).sum())  # noqa: E731
    found, nbytes = cold(lambda: arraystore.compute(*uses(lazy)))
    for pair in zip(found, uses(values), strict=True):
        assert_array_equal(*pair)
    assert nbytes < 0.002 * values.nbytes
    lazy.max(0).explain()
    assert "from the statistics" in capsys.readouterr().out
    told = []
    assert x.max(progress=lambda *pair: told.append(pair)) == values.max() and told[-1][0] == told[-1][1]

    for _ in range(3):  # each write hides the greatest value
        cell = np.unravel_index(values.argmax(), values.shape)
        x[cell] = values[cell] = 0
        found, nbytes = cold(x.max)
        assert found == values.max() and nbytes < 0.15 * values.nbytes
    x[77, 5] = values[77, 5] = 99
    assert_array_equal(x.max(0), values.max(0))


@pytest.mark.parametrize("name", ["sum", "any", "all", "mean"])
def test_counts_of_settled_rows(fast_path, name):
    values = np.arange(400_000.0).reshape(-1, 4)
    x = arraystore.save(fast_path, values, tile=(4096, 4), encoding="plain", codec=None)
    for least, axis in itertools.product([-1, 1, 200_001, 399_998, 1e6], [None, 0, 1]):
        found, nbytes = cold(getattr(x.lazy() > least, name)(axis).compute)
        assert_array_equal(found, getattr(values > least, name)(axis), strict=True)
        assert nbytes < 0.06 * values.nbytes


def test_a_threshold_from_an_earlier_pass(sorted_table):
    x, key, values = sorted_table
    found, nbytes = cold(x.lazy()[key > key.max() - 500].compute)
    assert_array_equal(found, values[-500:])
    assert nbytes <= 0.04 * x.stats().stored_bytes


def _ascending(rng, dtype, rows):
    """Values that crowd where the dtype is most easily misjudged."""
    steps = np.arange(rows) - rows // 2
    if dtype.kind == "b":
        return steps > 700
    if dtype.kind in "iumM" and dtype.itemsize == 8:
        base = rng.choice([1 << 53, (1 << 63) - rows, 0 if dtype.kind != "u" else rows])
        return (steps // 3 + base).astype(dtype) + (np.uint64(1 << 62) if dtype.kind == "u" else 0)
    if dtype.kind in "iu":
        return np.linspace(np.iinfo(dtype).min, np.iinfo(dtype).max, rows).astype(dtype)
    values = (steps // 900 / 10).astype(dtype)
    values[rows // 2 : rows // 2 + 400], values[:40], values[-2000:] = -0.0, -np.inf, np.inf
    return values


def _odd(dtype):
    if dtype.kind in "mM":
        return np.array(["NaT", 0], dtype)
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array([False, True] if dtype.kind == "b" else [np.nan, np.inf, -np.inf, -0.0], dtype)


def _masks(rng, values):
    """Functions that take a NumPy array and an expression alike."""
    dtype, pool = values.dtype, values[rng.integers(len(values), size=4), 0]
    a, b = pool[:2]
    scalars = [*pool, *_odd(dtype)]
    if dtype.kind == "M":
        scalars += [a.astype("M8[ns]"), np.datetime64(5, "ns"), np.datetime64("2000")]
    elif dtype.kind != "m":
        scalars += [round(float(a), 1), np.float32(b), np.float64(b), 0, 0.1, 1 << 53, np.nan]
    compare = [np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal]
    for scalar in scalars:
        f, g = (compare[i] for i in rng.integers(6, size=2))
        yield lambda x, f=f, s=scalar: f(x[:, 0], s)
        yield lambda x, f=f, g=g, s=scalar: ~(g(s, x[:, 0]) & (x[:, 0] >= b)) ^ f(x[:, 2], a)
    yield lambda x: (x[:, 0] < x[:, 2]) | (x[:, 0] == x[:, 1])
    yield lambda x: (x[:, ::2] >= pool[2:]).all(1) | (x.max(1) < a)
    yield lambda x: (np.isnat if dtype.kind in "mM" else np.isnan)(x).any(1)
    if dtype.kind not in "bmM":
        arithmetic = [
            *(np.negative, np.abs, np.square, np.sign, np.sqrt, np.floor, np.isfinite, np.isinf),
            *(lambda t: t + a, lambda t: b - t, lambda t: t * 3, lambda t: t * 0, lambda t: t * -0.1),
            *(lambda t: 1 / t, lambda t: t / b, lambda t: t // 7, lambda t: t - t, lambda t: t * t),
            *(lambda t: np.maximum(t, a), lambda t: t.astype("f2"), lambda t: t.astype("i1")),
        ]
        for f in arithmetic:
            g, scalar = compare[rng.integers(6)], f(pool)[3]
            yield lambda x, f=f, g=g, s=scalar: g(f(x[:, 0]), s)


def _change(rng, x, values):
    """One write, to both."""
    rows, odd, kind = len(values), _odd(values.dtype), rng.integers(6)
    start = int(rng.integers(rows - 10))
    if kind == 0:
        key = rng.permutation(rows)[:30], rng.integers(3, size=30)
        x[key] = values[key] = rng.choice(np.concatenate([odd, values[::999, 0]]), 30)
    elif kind in (1, 2):
        key = slice(start, start + int(rng.integers(rows // 5))), slice(int(rng.integers(1, 4)))
        x[key] = values[key] = rng.choice(odd) if kind == 1 else values[key][::-1].copy()
    elif kind == 3:  # hide each column's extremes
        key = np.concatenate([values.argmax(0), values.argmin(0)]), np.arange(6) % 3
        x[key] = values[key] = values[rows // 3, 0]
    elif kind == 4:
        x.resize((rows - 5000, 3))
        x.resize((rows + 3000, 3))
        values = np.concatenate([values[:-5000], np.full((8000, 3), x.fill_value)])
    else:
        x.append(values[start : start + 9000])
        values = np.concatenate([values, values[start : start + 9000]])
    return values


DTYPES = ["f8", "f4", "f2", ml_dtypes.bfloat16, "i8", "u8", "i2", "u1", "?", "M8[s]", "m8[ns]"]
FORMS = [{}, {"order": "column"}, {"order": "z"}, {"across": 2}, {"layout": ATMatrix()}]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(DTYPES)))
@np.errstate(all="ignore")
def test_answers_are_numpys_through_writes(fast_path, seed):
    rng, dtype = np.random.default_rng(seed), np.dtype(DTYPES[seed % len(DTYPES)])
    options, rows = dict(FORMS[seed % len(FORMS)]), 240_000 // dtype.itemsize
    key = _ascending(rng, dtype, rows)
    values = np.column_stack([key, rng.permutation(key), key[::-1]])
    tile = rows // 12, options.pop("across", 3)
    x = arraystore.save(fast_path, values, tile=tile, fill_value=key[rows // 4], **options)

    def check(share):
        for axis in None, 0:
            for ours, numpys in (x.max(axis), values.max(axis)), (x.min(axis), values.min(axis)):
                assert np.array_equal(ours, numpys, equal_nan=True) and ours.dtype == dtype
            if dtype.kind == "f":
                assert_array_equal(np.nanmin(x, axis), np.fmin.reduce(values, axis))
        for mask in (each for each in _masks(rng, values) if rng.random() < share):
            wanted, lazy = mask(values), mask(x.lazy())
            assert_array_equal(lazy.compute(), wanted)
            if rng.random() < 0.2:
                assert x.lazy()[lazy].compute().tobytes() == values[wanted].tobytes()
                assert mask(x.lazy()[777:]).sum().compute() == wanted[777:].sum()

    check(1)
    for _ in range(4):
        values = _change(rng, x, values)
        check(0.15)
    with x.transaction():
        x[5, 0] = values[5, 0] = key[-1]
        check(0.1)
    x.compact()
    check(0.1)


def test_statistics_are_of_the_values_that_a_lossy_array_stores(fast_path):
    given = np.linspace(0, 1, 300_000).reshape(-1, 3)
    x = arraystore.save(fast_path, given, encoding=Lossy("int4", range=(0, 1.1)), tile=(8192, 3))
    stored = x[...]
    assert_array_equal(x.max(0), stored.max(0))
    assert (
        (x.lazy()[:, 1] > 0.48).sum().compute() == (stored[:, 1] > 0.48).sum() != (given[:, 1] > 0.48).sum()
    )


def test_a_view_at_a_precision_does_not_use_them(fast_path):
    x = arraystore.save(fast_path, np.linspace(0, 1, 300_000).reshape(-1, 3), encoding="bitplanes")
    coarse = x.at_precision(2)
    assert coarse.max() == coarse[...].max() < x.max() == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"order": "column"}, {"order": "z"}, {"tile": (700, 3, 4)}])
def test_the_format_holds_them_for_any_shape(fast_path, options):
    values = np.random.default_rng(2).random((6000, 5, 4)) + np.arange(6000)[:, None, None]
    values[3000:3100, 1, 2] = np.nan
    for given in values, values[:, :, 2].repeat(4, 0):
        own = options | ({"tile": options["tile"][: given.ndim]} if "tile" in options else {})
        x = arraystore.save(fast_path, given, overwrite=True, encoding="plain", **own)
        for axis in None, 0, (0, given.ndim - 1):
            assert_array_equal(x.min(axis), given.min(axis))
        assert (x.lazy() > 5000).sum().compute() == (given > 5000).sum()
        folder = Folder(fast_path)
        assert all(tile.statistics for tile, *_ in tiles_of(folder, folder.newest(), "data"))
        assert_array_equal(read_dense(folder, folder.newest(), "data"), given)  # which checks them


def test_a_sorted_column_is_found_among_very_many(fast_path):
    values = np.random.default_rng(5).random((128, 8000), np.float32)
    values[:, 4321] = np.arange(128)
    x = arraystore.save(fast_path, values, tile=(16, 8000))
    assert x.stats().stored_bytes < 1.004 * values.nbytes
    found, nbytes = cold(x.lazy()[x.lazy()[:, 4321] == 70].compute)
    assert_array_equal(found, values[70:71])
    assert nbytes < 0.1 * values.nbytes


def test_small_writes_have_none(fast_path):
    x = arraystore.save(fast_path, np.random.default_rng(3).random((1000, 20)))
    x.append(np.ones((1, 20)))
    folder = Folder(fast_path)
    assert not any(tile.statistics for tile, *_ in tiles_of(folder, folder.newest(), "data"))


def test_verify_finds_statistics_that_lie(tmp_path, monkeypatch):
    values, honest = np.random.default_rng(4).random((50_000, 4)), internals.find("Statistics").pack
    with monkeypatch.context() as patch:
        lie = lambda own: honest(own._replace(whole=own.whole._replace(greatest=np.ones(1))))  # noqa: E731
        patch.setattr(internals.find("Statistics"), "pack", lie)
        x = arraystore.save(tmp_path / "x.arr", values)
    with pytest.raises(arraystore.CorruptionError, match="statistics are not those of its values") as caught:
        x.verify()
    for key in caught.value.regions["data"]:
        x[key] = values[key]
    x.vacuum(keep=1)
    x.verify()
    assert x.max() == values.max()
