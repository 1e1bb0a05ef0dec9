import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import arraystore
from arraystore import InvalidError, UnsupportedError
from tests.formats.peers import assert_same_bits, random_bits


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.parquet"


def export(path, values, row_lists=None, **options):
    with arraystore.save(path.with_name("from"), values, **options) as x:
        arraystore.export_file(x, path, row_lists=row_lists)


def load(path, **options):
    return arraystore.import_file(path, path.with_name("to"), overwrite=True, **options)["data"]


def imported(path, columns_, **options):
    pq.write_table(pa.table(columns_), path, row_group_size=2)
    return load(path, **options)


@pytest.mark.parametrize("row_lists", [False, True])
@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "i8", "u8", "f2", "f4", "f8", "M8[ns]", "m8[us]"])
def test_exports_are_equal_bit_for_bit(path, dtype, row_lists):
    model = random_bits((700, 3), dtype)
    export(path, model, row_lists)
    table, frame = pq.read_table(path), pd.read_parquet(path)
    if row_lists:
        flat = table["values"].combine_chunks().flatten()
        assert_same_bits(flat.to_numpy(zero_copy_only=False), model.ravel())
        assert_same_bits(np.stack(frame["values"]), model)
    else:
        assert_same_bits(np.stack([column.to_numpy() for column in table.columns], 1), model)
        assert_same_bits(frame.to_numpy(), model)
    x = load(path)
    assert_same_bits(x[...], model)
    assert not x.attrs.asdict()


@pytest.mark.parametrize("shape", [(), (5,), (5, 1), (0,), (0, 3), (4, 0), (2, 0, 3), (3, 101), (4, 3, 2, 2)])
def test_shape_fill_value_and_attributes_return(path, shape):
    model = random_bits(shape, "i2")
    export(path, model, fill_value=7, attrs={"unit": ["m", 1]})
    pq.read_table(path).validate(full=True)
    x = load(path)
    assert_same_bits(x[...], model)
    assert (x.fill_value, x.attrs.asdict()) == (7, {"unit": ["m", 1]})


@pytest.mark.parametrize("dtype", ["M8[Y]", "M8[D]", "M8[s]", "m8[h]", "m8[s]"])
def test_units_of_time_and_nat_return(path, dtype):
    model = np.array([3, -2, "NaT"], dtype)
    export(path, model)
    np.testing.assert_array_equal(pq.read_table(path)["values"].to_numpy(), model)
    assert_same_bits(load(path)[...], model)


@pytest.mark.parametrize("row_lists", [None, True])
@pytest.mark.parametrize("names", [["a.b", "a"], ["a", "a"], ["0", "1"]])
def test_column_names_return(path, names, row_lists):
    export(path, np.eye(2), row_lists, attrs={"columns": names})
    assert (list(pd.read_parquet(path)) == names) == (not row_lists and names != ["a", "a"])
    assert load(path).attrs.asdict() == {"columns": names}


@pytest.mark.parametrize(
    ("values", "row_lists", "match"),
    [
        (np.zeros(2, complex), None, "Parquet lacks"),
        (np.array([2**40], "M8[D]"), None, "beyond the range"),
        (np.array([2**62], "M8[s]"), None, "beyond the range"),
        (np.zeros((2, 2, 2)), False, "at most two axes"),
        (np.zeros(2), True, "two axes or more"),
        (np.eye(2), "no", "True or False"),
    ],
)
def test_refused_exports_leave_nothing(path, values, row_lists, match):
    with pytest.raises(arraystore.Error, match=match):
        export(path, values, row_lists)
    assert [entry.name for entry in path.parent.iterdir()] == ["from"]


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.slice(1),
        lambda table: table.select([1]),
        lambda table: table.set_column(0, "0", pa.array([0.5, 1, 2])),
        lambda table: table.set_column(0, "0", pa.array([None, 1, 2])),
        lambda table: table.replace_schema_metadata({"arraystore": json.dumps({"shape": "x"})}),
    ],
)
def test_metadata_that_does_not_fit_is_distrusted(path, change):
    export(path, np.arange(6).reshape(3, 2), fill_value=7)
    table = change(pq.read_table(path))
    pq.write_table(table, path)
    with pytest.warns(UserWarning, match="left out"):
        x = load(path)
    assert_same_bits(x[...], table.to_pandas().to_numpy())
    assert x.fill_value == 0


def test_columns_are_picked_and_the_index_labels_the_rows(path):
    frame = pd.DataFrame(
        {"a": [1, 2], "city": ["x", "y"], "b": [0.5, 1.5]}, index=pd.Index([7, 9], name="id")
    )
    frame.to_parquet(path)
    assert load(path).labels[0].tolist() == [7, 9]
    x = load(path, columns=["b", 0, "id", "b"])
    assert_same_bits(x[...], [[0.5, 1, 7, 0.5], [1.5, 2, 9, 1.5]])
    frame[["a", "b"]].to_parquet(path)
    assert load(path).attrs["columns"] == ["a", "b"]


def test_columns_after_a_struct_are_found(path):
    x = imported(path, {"s": [{"a": 1, "b": 2}], "s.a": [3], "c": [4]}, columns=["c", "s.a"])
    assert_same_bits(x[...], [[4, 3]])
    with pytest.raises(UnsupportedError, match=r"'s' \(struct.*columns="):
        load(path)


@pytest.mark.parametrize("statistics", [True, False])
def test_nulls_are_nan_or_refused(path, statistics):
    table = pa.table({"a": [1, 2, 3], "b": [True, False, None]})
    pq.write_table(table, path, row_group_size=2, write_statistics=statistics)
    assert_same_bits(load(path)[...], [[1, 1], [2, 0], [3, np.nan]])
    with pytest.raises(InvalidError, match=r"row 2 .*'b'.*missing"):
        load(path, dtype="int32")


@pytest.mark.parametrize("other", [[0.5, 1.0], [None, 1]])
def test_integers_are_rounded_only_when_asked(path, other):
    x = imported(path, {"id": [1, 2**53 + 1], "b": other})
    assert arraystore.open(x.path, name="id")[...].tolist() == [1, 2**53 + 1]
    assert load(path, dtype="float64")[1, 0] == 2.0**53
    assert int(load(path, columns="id")[1, 0]) == 2**53 + 1


def test_unsigned_beside_signed(path):
    large = pa.array([2**64 - 1], "uint64")
    assert imported(path, {"a": large, "b": [1]})[...].tolist() == [[2**64 - 1, 1]]
    x = imported(path, {"a": large, "b": [-1]})
    assert (x[...].tolist(), arraystore.open(x.path, name="a")[0]) == ([[-1]], 2**64 - 1)


def test_lists_and_tensors(path):
    model = random_bits((5, 2, 3), "f4")
    assert_same_bits(imported(path, {"t": pa.FixedShapeTensorArray.from_numpy_ndarray(model)})[...], model)
    x = imported(path, {"e": [None, [1, 2], [None, 4]], "y": [5, 6, 7]})
    assert_same_bits(x[...], [[np.nan, np.nan, 5], [1, 2, 6], [np.nan, 4, 7]])
    assert x.attrs["columns"] == ["e[0]", "e[1]", "y"]
    with pytest.raises(InvalidError, match=r"row 2 .*1 items where the first has 2"):
        imported(path, {"e": [[1, 2], [3, 4], [5], [6, 7, 8]]})


def test_times_and_decimals(path):
    x = imported(path, {"t": pa.array([5], pa.timestamp("ms", "+02:00"))})
    assert_same_bits(x[0], np.array([5], "M8[ms]"))
    assert imported(path, {"t": [datetime.time(1)]})[0, 0] == np.timedelta64(1, "h")
    assert imported(path, {"d": [decimal.Decimal("0.3")]})[0, 0] == 0.3


@pytest.mark.parametrize("tile", [None, (5000, 20), (60_000, 1)])
def test_a_row_group_larger_than_the_budget(path, tile):
    model = random_bits((60_000, 40), "f4")
    pq.write_table(pa.table({f"c{i}": each for i, each in enumerate(model.T)}), path, use_dictionary=False)
    arraystore.configure(memory=8 << 20)
    before, held = pa.total_allocated_bytes(), []
    x = load(path, tile=tile, progress=lambda *_: held.append(pa.total_allocated_bytes() - before))
    assert_same_bits(x[...], model)
    assert max(held) < 4 << 20


def test_damage_is_reported_and_leaves_no_store(path):
    export(path, random_bits((1000, 2), "f8"))
    data = path.read_bytes()
    for damaged in (data[:-20], data[:500] + bytes(8) + data[508:], b""):
        path.write_bytes(damaged)
        with pytest.raises(InvalidError, match=r"cannot read .*x\.parquet"):
            load(path)
        assert not path.with_name("to").exists()


FAR = np.array(["2020-01-01T00:00:00.000001", "NaT", "9999-12-31", "1600-01-01"], "M8[us]")
PRECISE = np.array(
    ["2020-01-01T00:00:00.000000001", "NaT", "1969-12-31T23:59:59.999999999", "2262"], "M8[ns]"
)


def write_int96(path, columns, metadata=None):
    table = pa.table(columns, metadata=metadata)
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, row_group_size=2)


def test_int96_times_take_the_unit_that_holds_them(path):
    lists = pa.ListArray.from_arrays([0, 1, 2, 3, 4], pa.array(FAR))
    write_int96(path, {"far": FAR, "precise": PRECISE, "near": FAR[[0, 0, 1, 0]], "lists": lists})
    assert_same_bits(load(path, columns="precise")[:, 0], PRECISE)
    assert_same_bits(load(path, columns="lists")[:, 0], FAR)
    assert_same_bits(load(path, columns=["near", "far"])[...], np.c_[FAR[[0, 0, 1, 0]], FAR])
    with pytest.raises(InvalidError, match=r"9999-12-31.*nanoseconds in column 'precise'.*columns="):
        load(path)
    with pytest.raises(InvalidError, match=r"9999-12-31.* cannot be stored"):
        load(path, columns="far", dtype="M8[ns]")


def test_int96_times_in_the_julian_calendar_are_refused(path):
    write_int96(
        path, {"new": FAR, "old": FAR - np.timedelta64(9999, "D")}, {"org.apache.spark.legacyINT96": ""}
    )
    assert_same_bits(load(path, columns="new")[:, 0], FAR)
    with pytest.raises(InvalidError, match=r"'old'.*before 1582.*CORRECTED"):
        load(path)
