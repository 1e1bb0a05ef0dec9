"""Saving destroys and resets nothing on the side."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from scipy import sparse

import arraystore
from arraystore import InvalidError, Lossy, Store, ops
from tests import internals

VALUES = np.random.default_rng(0).normal(size=(40, 4)) * [1, 10, 100, 1000]
NAMES = ["a", "b", "c", "d"]


def over(x, data, **options):
    return arraystore.save(x.path, data, overwrite=True, **options)


def settings(x):
    return x.layout, x.order, x.codec, x.encoding, x.tile, repr(x.fill_value), dict(x.attrs)


def test_keep_on_one_array_spares_the_others_history(fast_path):
    x = arraystore.save(fast_path, np.arange(5), name="raw")
    x[0] = 9
    for save in (
        arraystore.save,
        lambda p, data, name, **options: Store(p, "r+").save(name, data, **options),
    ):
        with pytest.raises(InvalidError, match=r"'raw'.*store.keep = 1"):
            save(fast_path, [1], name="scratch", keep=1)
    del Store(fast_path, "r+")["raw"]
    with pytest.raises(InvalidError, match="'raw'"):
        arraystore.create(fast_path, 1, name="scratch", keep=1)
    assert arraystore.open(fast_path, version=1)[0] == 0


def test_keep_is_taken_where_it_erases_nothing_of_others(fast_path):
    arraystore.save(fast_path, [1], name="a")
    assert arraystore.save(fast_path, [2], name="a", overwrite=True, keep=2).keep == 2
    assert arraystore.save(fast_path, [3], name="b", keep=2).keep == 2
    assert arraystore.save(fast_path, [4], name="c", keep=3).keep == 3


def test_the_stores_policy(fast_path):
    store = Store(fast_path, "a")
    x = store.create("x", 3)
    x[0] = 1
    assert store.keep is None
    store.keep = 2
    x[0] = 2
    assert (Store(fast_path).keep, len(store.history())) == (2, 2)
    with pytest.raises(KeyError), store.transaction():
        store.keep = 1
        raise KeyError
    store.keep = None
    x[0] = 3
    assert (Store(fast_path).keep, len(store.history())) == (None, 4)
    with pytest.raises(InvalidError):
        store.keep = 0
    with pytest.raises(arraystore.ReadOnlyError):
        Store(fast_path).keep = 1


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda x: over(x, x),
        lambda x: over(x, x.lazy()[x[:, 0] > 0]),
        lambda x: over(x, x * 2),
        lambda x: Store(x.path, "r+").save("data", x.lazy()[::2], overwrite=True),
        lambda x: ops.map_blocks(abs, x, out=x.path, overwrite=True),
        lambda x: ops.matmul(x, np.eye(4), out=x.path, overwrite=True),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"layout": arraystore.LABTree(capacity=64), "codec": "shuffle+zstd"},
        {"order": "column", "encoding": "plain", "codec": None, "tile": (16, 2)},
    ],
)
def test_settings_stay(fast_path, rewrite, options):
    x = arraystore.save(fast_path, VALUES, fill_value=np.nan, attrs={"unit": "m"}, **options)
    y = rewrite(x)
    assert settings(y) == settings(x) and internals.layout_settings(y) == internals.layout_settings(x)


def test_what_is_given_anew_or_no_longer_applies_changes(fast_path):
    x = arraystore.save(fast_path, VALUES, fill_value=np.nan, layout="atmatrix", codec="zstd", attrs={"k": 1})
    y = over(x, x, codec="lz4", attrs={})
    assert (y.layout, y.codec, dict(y.attrs)) == ("atmatrix", "lz4", {})
    z = over(y, (y > 0).sum(axis=1))
    assert (z.layout, z.codec, z.fill_value) == ("fragments", "lz4", 0)
    assert_array_equal(z[...], (VALUES > 0).sum(axis=1))
    assert over(z, np.ones(3)).codec == "auto"  # not made from the array
    assert arraystore.save(fast_path, z.lazy(), name="other").codec == "auto"


@pytest.mark.parametrize("options", [{"encoding": "csc"}, {"layout": "btree"}, {"encoding": "hicoo"}])
def test_sparse_settings_stay(fast_path, options):
    x = arraystore.save(fast_path, sparse.random_array((30, 20), density=0.1, rng=0), **options)
    y = over(x, x * 2)
    assert settings(y) == settings(x) and y.sparse
    dense = over(y, y, sparse=False)
    assert_array_equal(dense[...], 2 * x[...].toarray())


@pytest.mark.parametrize(
    "encoding", ["float16", Lossy("int8", per="column"), Lossy("shared-exponent", block=2)]
)
def test_a_lossy_encoding_stays_only_for_the_same_values(fast_path, encoding):
    x = arraystore.save(fast_path, VALUES, encoding=encoding)
    stored, rows = x[...], np.arange(40) % 3 > 0
    y = over(x, x.lazy()[rows])
    assert y.encoding == x.encoding
    assert_array_equal(y[...], stored[rows])
    z = over(y, y.lazy()[:, [3, 0]])
    assert (z.error_bound is None) == (getattr(encoding, "block", None) is not None)
    assert_array_equal(z[...], stored[rows][:, [3, 0]])
    z.append(z[:2])  # within each column's own range
    w = over(z, z / 7)
    assert w.error_bound is None
    assert_array_equal(w[...], z[...] / 7)


@pytest.mark.parametrize(
    ("rewrite", "names"),
    [
        (lambda X: X[:, [1, 0]], ["b", "a"]),
        (lambda X: X[::2, ::-1][:, 1:], ["c", "b", "a"]),
        (lambda X: X[X[:, 0] > 0], NAMES),
        (lambda X: X[:, X.std(0) > 50], ["c", "d"]),
        (lambda X: np.log(abs(X - X.mean(0))) / X[:, :1], NAMES),
        (lambda X: X.T[[2, 1]].T, ["c", "b"]),
        (lambda X: X + X[:, ::-1], None),
        (lambda X: X[:4].T, None),
        (lambda X: X @ np.eye(4), None),
        (lambda X: X[:, 0], None),
    ],
)
def test_column_names_follow_the_columns_or_go(fast_path, rewrite, names):
    x = arraystore.save(fast_path, VALUES, attrs={"columns": NAMES, "unit": "m"})
    y = over(x, rewrite(x.lazy()))
    assert (y.attrs.get("columns"), y.attrs["unit"]) == (names, "m")


def test_operators_and_resize_leave_no_wrong_names(fast_path):
    def fresh():
        return arraystore.save(fast_path, VALUES[:4], attrs={"columns": NAMES}, overwrite=True)

    assert not ops.transpose(fresh(), out=fast_path, overwrite=True).attrs
    assert not ops.map_blocks(lambda rows: rows[:, ::-1], fresh(), out=fast_path, overwrite=True).attrs
    x = fresh()
    x.resize((9, 2))
    assert x.attrs["columns"] == ["a", "b"]
    x.resize((9, 4))
    assert not x.attrs


def test_axis_names_follow_the_axes_and_packing_only_the_codes(fast_path):
    def fresh():
        attrs = {"dimension_names": ["time", "lat"], "scale_factor": 0.1}
        return arraystore.save(fast_path, VALUES[:4], attrs=attrs, overwrite=True)

    turned = ops.transpose(fresh(), out=fast_path, overwrite=True)
    assert turned.attrs == {"dimension_names": ["lat", "time"], "scale_factor": 0.1}
    x = fresh()
    assert over(x, (x * 0.1)[x.lazy()[:, 0] > 0]).attrs == {"dimension_names": ["time", "lat"]}
    x = fresh()
    assert over(x, x.lazy()[0, :, None]).attrs["dimension_names"] == ["lat", None]
    assert ops.map_blocks(abs, fresh(), out=fast_path, overwrite=True).attrs == {
        "dimension_names": ["time", "lat"]
    }


def test_attributes_that_others_set_survive(fast_path):
    x = arraystore.save(fast_path, VALUES, attrs={"a": 1})
    arraystore.open(fast_path, "r+").attrs["b"] = 2
    assert over(x, x, codec="zstd").attrs == {"a": 1, "b": 2}
    assert over(x, x, codec="lz4").codec == "lz4"  # a copy of the same values leaves the handle current


def test_a_fill_value_does_not_stop_an_array_from_becoming_sparse(fast_path):
    x = arraystore.save(fast_path, VALUES, fill_value=np.nan, codec="zstd")
    y = over(x, x, sparse=True)
    assert (y.fill_value, y.codec) == (0, "zstd")
    assert_array_equal(y[...].toarray(), VALUES)


@pytest.mark.parametrize("wrap", [xr.DataArray, lambda x: xr.DataArray(x.to_dask()) * 1])
def test_an_xarray_object_is_made_from_what_it_wraps(fast_path, wrap):
    x = arraystore.save(fast_path, VALUES, codec="zstd")
    arraystore.open(fast_path, "r+").append(VALUES)
    with pytest.raises(arraystore.ConflictError):
        over(x, wrap(x))
    y = over(x, wrap(x))
    assert y.codec == "zstd"
    assert_array_equal(y[...], np.vstack([VALUES, VALUES]))
