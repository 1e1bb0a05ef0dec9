"""Values that NumPy would convert with a loss: masked arrays and data frames."""

import dask.array as da
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore import InvalidError, UnsupportedError

BIG = 1234567890123456789


def saved(path, value, dtype):
    return arraystore.save(path, value)


def appended(path, value, dtype):
    x = arraystore.create(path, (0, *np.shape(value)[1:]), dtype)
    x.append(value)
    return x


def assigned(path, value, dtype):
    x = arraystore.create(path, np.shape(value), dtype)
    x[np.arange(len(x))] = value
    return x


WAYS = pytest.mark.parametrize("way", [saved, appended, assigned])
FORMS = pytest.mark.parametrize("form", [lambda m: m, list, lambda m: da.from_array(m, chunks=(2, 3000))])


@WAYS
@FORMS
@pytest.mark.parametrize("width", [3, 3000])
def test_masked_floats_become_nan(fast_path, way, form, width):
    masked = np.ma.masked_greater(np.arange(4.0 * width).reshape(4, width) % 5, 3)
    assert_array_equal(way(fast_path, form(masked), float)[...], masked.filled(np.nan))


@WAYS
@FORMS
def test_other_masked_values_are_refused(fast_path, way, form):
    with pytest.raises(UnsupportedError, match="masked cells"):
        way(fast_path, form(np.ma.masked_equal([[1, -9, 3]], -9)), int)


def test_masks_in_streams_and_mapped_blocks(fast_path):
    masked = np.ma.masked_equal([1.0, -9, 3], -9)
    x = arraystore.save(fast_path, [(np.arange(3)[:, None], masked)], shape=(3,), sparse=False)
    assert_array_equal(x[...], [1, np.nan, 3])
    assert_array_equal(arraystore.ops.map_blocks(lambda a: np.ma.masked_equal(a, 3), x), [1, np.nan, np.nan])
    with pytest.raises(UnsupportedError, match="masked"):
        arraystore.ops.map_blocks(np.add, x, masked)


def test_masks_and_integer_arrays(fast_path):
    x = arraystore.save(fast_path, np.ma.masked_equal([1, 2, 3], -9))  # nothing is masked
    for value in (np.ma.masked, np.ma.masked_equal([-9.0], -9)):
        with pytest.raises(UnsupportedError, match="int64 has no NaN"):
            x[:1] = value
    assert x[...].tolist() == [1, 2, 3]


@WAYS
@pytest.mark.parametrize("length", [4, 10_000])
def test_a_netcdf_variable_keeps_its_gaps(tmp_path, fast_path, way, length):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", length)
        for dtype in ("f4", "i4"):
            file.createVariable(dtype, dtype, ("time",))[:3] = [280, 281, 282]
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        assert_array_equal(way(fast_path, file["f4"], "f4")[...], file["f4"][:].filled(np.nan))
        with pytest.raises(UnsupportedError, match="masked"):
            way(tmp_path / "i.arr", file["i4"], "i4")


@pytest.mark.parametrize("way", [appended, assigned])
@pytest.mark.parametrize("form", [pd.DataFrame, pa.table])
@pytest.mark.parametrize("other", [[0.5, 1.5], np.array([1, 2], "u8")])
def test_ids_are_never_rounded(fast_path, way, form, other):
    with pytest.raises(InvalidError, match=f"'id' holds {BIG}"):
        way(fast_path, form({"score": other, "id": [BIG, BIG + 1]}), float)


def test_a_frame_is_saved_with_its_names(fast_path):
    frame = pd.DataFrame({"n": [1, 2**53], "ok": [True, False], "gap": pd.array([None, 4], "Int32"), 7: 0.5})
    x = arraystore.save(fast_path, frame, attrs={"k": 1})
    assert_array_equal(x[...], [[1, 1, np.nan, 0.5], [2**53, 0, 4, 0.5]])
    assert (x.attrs["columns"], x.attrs["k"]) == (["n", "ok", "gap", "7"], 1)
    ids = arraystore.save(fast_path, pd.DataFrame({0: [BIG], 1: np.int8(1)}), name="ids")
    assert (ids[...].tolist(), ids.labels[1]) == ([[BIG, 1]], None)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.Series([BIG, None], dtype="Int64"), "missing values"),
        (pd.DataFrame({"n": [1, 2], "city": ["Oslo", 3]}), "'city'"),
        (pd.DataFrame({"n": [1], "bin": pd.cut([1], 2)}), "'bin'"),
    ],
)
def test_what_cannot_be_kept_is_named(fast_path, data, message):
    with pytest.raises(arraystore.Error, match=message):
        arraystore.save(fast_path, data)


def test_columns_are_matched_by_name(fast_path):
    frame = pd.DataFrame({"age": [30], "income": [5e4]})
    x, turned = arraystore.save(fast_path, frame), frame[["income", "age"]]
    x.append(turned), x.append(turned.iloc[0]), x.append(pa.Table.from_pandas(turned))
    x.append(pd.DataFrame(frame.to_numpy()))  # no names, so by position
    x[:1] = turned
    for wrong in (frame.rename(columns={"age": "Age"}), frame[["age"]], frame.assign(extra=1)):
        with pytest.raises(InvalidError, match="matched by name"):
            x.append(wrong)
    assert x[...].tolist() == [[30, 5e4]] * 5


@pytest.mark.parametrize(
    "key", [np.s_[:, :], np.s_[:2, ...], np.s_[[0, 1], :], np.s_[..., :], np.s_[:, :2], (slice(2),)], ids=repr
)
def test_every_key_of_whole_rows_matches_by_name(fast_path, key):
    frame = pd.DataFrame({"a": [1, 2], "b": [10, 20]})
    x = arraystore.save(fast_path, frame * 0)
    x[key] = frame[["b", "a"]]
    assert_array_equal(x[...], frame)


def test_a_key_that_picks_columns_goes_by_position(fast_path):
    x = arraystore.save(fast_path, pd.DataFrame({"a": [0], "b": [0]}))
    x[:, ::-1] = pd.DataFrame({"b": [2], "a": [1]})
    assert x[...].tolist() == [[1, 2]]


@pytest.mark.parametrize("names", [["a", "b"], [1, 0]])
def test_other_named_rows_are_matched_too(tmp_path, fast_path, names):
    frame = pd.DataFrame([[1, 10]], columns=names)
    x, turned = arraystore.save(fast_path, frame), frame[names[::-1]]
    x.append(turned), x.append([turned.iloc[0], frame.iloc[0]])
    x.append(arraystore.save(tmp_path / "more.arr", turned.rename(columns=str)))
    assert x[...].tolist() == [[1, 10]] * 5


@WAYS
@pytest.mark.parametrize(
    "column",
    [
        pa.array([BIG, None]),
        pa.chunked_array([[BIG], [None]]),
        pa.array([BIG, None]).dictionary_encode(),
        pd.array([BIG, None]),
        pd.Index([BIG, None], dtype="Int64"),
        pd.Series(pd.Categorical([BIG, None])),
    ],
    ids=lambda column: type(column).__name__,
)
def test_no_kind_of_column_rounds_ids(fast_path, way, column):
    with pytest.raises(InvalidError, match="missing values"):
        way(fast_path, column, float)


@pytest.mark.parametrize("way", [appended, assigned])
def test_a_series_of_ids_is_not_rounded_to_the_arrays_dtype(fast_path, way):
    with pytest.raises(InvalidError, match=f"holds {BIG}"):
        way(fast_path, pd.Series([BIG]), float)


def test_an_arrow_dictionary_keeps_its_gaps(fast_path):
    table = pa.table({"code": pa.array([7, None, 8]).dictionary_encode()})
    assert_array_equal(arraystore.save(fast_path, table)[:, 0], [7, np.nan, 8])


@pytest.mark.parametrize("way", [appended, assigned])
def test_missing_values_do_not_become_integers(fast_path, way):
    with pytest.raises(InvalidError, match="int64 has no NaN"):
        way(fast_path, pd.Series([1, None], dtype="Int64"), int)


@pytest.mark.parametrize("chunks", [2, -1])
@pytest.mark.parametrize("model", [np.arange(12.0).reshape(4, 3), np.array(["a", "bb", "c"], "T")], ids=len)
def test_dask_gets_numpy_chunks(fast_path, model, chunks):
    wrapped = da.from_array(arraystore.save(fast_path, model), chunks=chunks)
    for found in wrapped.compute(), wrapped.blocks[0].compute(), wrapped[1:].compute():
        assert type(found) is np.ndarray
    assert wrapped.compute().tolist() == model.tolist()
