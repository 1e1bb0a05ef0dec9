"""Whole tables, in and out, against pandas and pyarrow."""

import csv
import datetime
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import arraystore
from arraystore import InvalidError, Store, export_file, import_file
from tests.paths import DATASETS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BIG, ROWS = 2**53 + 1, 200
RANDOM = np.random.default_rng(0)
TIMES = pd.date_range("2024-03-30", periods=ROWS, freq="h", tz="Europe/Oslo")
FRAME = pd.DataFrame(
    {
        "id": BIG + np.arange(ROWS),
        "city": RANDOM.choice(np.array(["Oslo", "=1+1", "", "NA", None, ' a,"b"\n']), ROWS),
        "at": TIMES,
        "small": RANDOM.integers(-9, 9, ROWS, np.int8),
        "note": [f"né {row}" if row % 7 else None for row in range(ROWS)],
        "score": np.where(np.arange(ROWS) % 5, RANDOM.random(ROWS), np.nan).astype("f4"),
        "size": pd.Categorical(
            RANDOM.choice(np.array(["L", "S", None]), ROWS), ["S", "M", "L"], ordered=True
        ),
        "grade": pd.Categorical(RANDOM.choice([3, 1], ROWS), [3, 2, 1]),
        "ok": RANDOM.random(ROWS) < 0.5,
        "maybe": pd.array(RANDOM.choice(np.array([True, False, None]), ROWS), "boolean"),
        "gaps": pd.array([BIG, None] * (ROWS // 2), "Int64"),
        "word": pd.array(["a", None] * (ROWS // 2), "string"),
        "wait": pd.to_timedelta(np.arange(ROWS), "s"),
        "data": [datetime.date(2020, 1, 1), None] * (ROWS // 2),
    }
)
FRAMES = {
    "mixed": FRAME,
    "no rows": FRAME[["id", "at", "size", "score"]][:0],
    "filtered": FRAME[FRAME.ok],
    "sliced": FRAME[50:],
    "by text": FRAME.dropna(subset="note").set_index("note"),
    "by time": FRAME[["small", "city"]].set_axis(TIMES),
    "by two": FRAME.set_index(["size", "id"]),
    "texts alone": FRAME[["note"]],
    "times alone": FRAME[["at"]],
    "numbers alone": FRAME[["score"]],
    "years as names": pd.DataFrame(np.eye(2), ["a", "b"], [2019, 2020]),
    "by text with gaps": FRAME[["small", "note"]].set_index("note"),
    "by a named range": FRAME[["small"]].rename_axis("n"),
    "no names": FRAME[["at", "city", "small"]].set_axis(range(3), axis=1),
    "all missing": pd.DataFrame({"a": [None, None], "b": [1, 2]}),
    "two levels of names": FRAME.groupby("ok").agg({"score": ["min", "max"], "small": "sum"}),
}


@pytest.fixture
def store(fast_path):
    return Store(fast_path, "a")


def loaded(folder, text, name="in.csv", /, **options):
    (folder / name).write_text(text)
    return import_file(folder / name, folder / "s.arr", overwrite=True, **options)


@pytest.mark.parametrize("kind", FRAMES)
def test_frames_come_back(fast_folder, store, kind):
    frame = FRAMES[kind]
    store.update(frame)
    assert_frame_equal(store.to_pandas(), frame)
    frame.to_parquet(fast_folder / "a.parquet")
    expected = pd.read_parquet(fast_folder / "a.parquet")
    again = import_file(fast_folder / "a.parquet", fast_folder / "again")
    assert_frame_equal(again.to_pandas(), expected)
    export_file(again, fast_folder / "b.parquet")
    assert_frame_equal(pd.read_parquet(fast_folder / "b.parquet"), expected)


def test_what_shares_the_matrix(fast_path):
    arraystore.save(fast_path, FRAME)
    x, store = arraystore.open(fast_path), Store(fast_path)
    assert x.labels[1].tolist() == ["city", "small", "score", "size", "grade", "ok", "maybe", "word"]
    assert x.categories["size"].tolist() == ["S", "M", "L"] and set(x.categories) == {"city", "size", "word"}
    assert_array_equal(x[:, 3], FRAME["size"].cat.codes.replace(-1, np.nan))
    assert set(store) == {"data", "id", "at", "note", "gaps", "gaps.missing", "wait", "data~1"}
    assert {store[name].dims[0] for name in store} == {"row"}
    assert store["id"][...].tolist() == FRAME["id"].tolist()
    assert store["note"][:2].tolist() == [None, "né 1"]
    assert_array_equal(store["at"][...], TIMES.tz_convert(None))
    arraystore.save(fast_path, FRAME[["small", "at"]], overwrite=True)
    assert set(Store(fast_path)) == {"data", "at"}
    for index in ("gaps", ["small", "gaps"]):
        arraystore.save(fast_path, FRAME.set_index(index), overwrite=True)
        assert_frame_equal(Store(fast_path).to_pandas(), FRAME.set_index(index))


def test_an_index_that_no_array_holds_becomes_text(store):
    with pytest.warns(UserWarning, match="period"):
        store.update(pd.DataFrame({"a": [1]}, pd.period_range("2020-05", periods=1, freq="M")))
    assert store["data"].labels[0].tolist() == ["2020-05"]
    levels = [[pd.Period("2020-05")], [BIG]]
    with pytest.warns(UserWarning, match="period"):
        store.update(pd.DataFrame({"a": [1, 2]}, pd.MultiIndex(levels, [[0, 0], [0, -1]], names=["p", "id"])))
    assert store.to_pandas().reset_index().to_dict("list") == dict(
        p=["2020-05"] * 2, id=[BIG, None], a=[1, 2]
    )


def test_a_range_that_pandas_only_describes_is_an_index_like_any_other(fast_folder):
    parts = [FRAME[["small"]][5:9:2], FRAME[["small"]][20:23]]
    (folder := fast_folder / "in").mkdir()
    for number, part in enumerate(parts):
        part.to_parquet(folder / f"{number}.parquet")
    store = import_file(folder / "0.parquet", fast_folder / "a")
    store.append(pa.table(parts[1]))
    assert_frame_equal(store.to_pandas(), pd.concat(parts))
    assert_frame_equal(import_file(folder, fast_folder / "b").to_pandas(), pd.read_parquet(folder))


@pytest.mark.parametrize(
    "values",
    [
        [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)],
        [datetime.datetime(2020, 1, 1), 5],
        [TIMES[0], datetime.datetime(2020, 1, 1)],
        [pd.Timestamp(1)],
        [datetime.time(1, tzinfo=datetime.UTC)],
    ],
)
def test_time_objects_that_would_change_are_refused(store, values):
    with pytest.raises(arraystore.UnsupportedError, match=r"'t'.*would become"):
        store.update(pd.DataFrame({"t": pd.Series(values, dtype=object)}))
    assert not list(store)


def test_categories_keep_their_zone_and_order(store):
    def sizes(*levels):
        return pd.DataFrame(
            {"size": pd.Categorical(levels[-1:], levels, True), "at": pd.Categorical(TIMES[:1])}
        )

    store.update(sizes("S", "L"))
    with pytest.raises(InvalidError, match=r"'size'.*orders"):
        store.append(sizes("S", "M", "L"))
    assert_frame_equal(store.to_pandas(), sizes("S", "L"))
    store.append(sizes("S", "L", "XL"))
    assert store.to_pandas()["size"].max() == "XL"


def test_arrow_types_come_back(fast_folder):
    table = pa.table(
        {
            "price": pa.array([Decimal("0.10"), None], pa.decimal128(9, 2)),
            "exact": pa.array([Decimal("12345678901234567890.123"), None], pa.decimal128(30, 3)),
            "clock": pa.array([datetime.time(1, 2, 3), None], pa.time32("ms")),
            "vector": pa.array([[1, 2], [3, None]], pa.list_(pa.float32())),
            "large": pa.array(["x", None], pa.large_string()),
            "unsigned": pa.array([2**64 - 1, None], pa.uint64()),
            "nothing": pa.nulls(2),
        }
    )
    x = arraystore.save(fast_folder / "s.arr", table, name="T", attrs={"k": 1})
    assert x.labels[1].tolist() == ["price", "vector[0]", "vector[1]", "large", "nothing"]
    x.append(table)
    export_file(Store(x.path), fast_folder / "a.parquet")
    assert pq.read_table(fast_folder / "a.parquet").equals(pa.concat_tables([table, table]))
    assert import_file(fast_folder / "a.parquet", fast_folder / "again")["data"].attrs["k"] == 1


def test_csv_exports_keep_texts_as_text(fast_folder, store):
    frame = (
        FRAME[["id", "city", "at", "note", "score", "ok", "gaps"]]
        .assign(zip="007")
        .set_axis([f"@{row}" for row in range(ROWS)])
    )
    store.update(frame)
    export_file(store, target := fast_folder / "a.csv")
    with target.open(newline="") as file:
        assert not any(cell.startswith(("=", "@")) for row in csv.reader(file) for cell in row)
    with pytest.warns(UserWarning, match="row labels"):
        back = import_file(target, fast_folder / "again").to_pandas()
    assert_frame_equal(back, frame.astype({"at": "datetime64[ns, UTC]", "score": float}), check_dtype=True)
    export_file(store.save("texts", ["-a", "b"]), target, overwrite=True)
    assert target.read_text() == '"\'-a"\n"b"\n'


PEOPLE = pd.DataFrame({"name": ["Ada L", "Bo, M", "Ada L"], "age": [36, np.nan, 7], "n": [1, 2, 3]})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'name,age,n\nAda L,36,1\n"Bo, M",?,2\nAda L,7,3\n'),
        ("a.csv", 'name, age, n\nAda L, 36, 1\n"Bo, M", ?, 2\nAda L, 7, 3\n'),
        ("a.csv", "Staff\n\nname;age;n\r\nAda L;36,0;1\r\nBo, M;;2\r\nAda L;7,0;3"),
        ("a.csv", '"name","age","n"\n"Ada L","36","1"\n"Bo, M","NA","2"\n"Ada L","7","3"\n'),
        ("a.txt", "name\tage\tn\nAda L\t36\t1\nBo, M\tNA\t2\nAda L\t7\t3\n"),
        ("a.txt", '"name" "age" "n"\n"1" "Ada L" 36 1\n"2" "Bo, M" NA 2\n"3" "Ada L" 7 3\n'),
        ("a.txt", 'name     age  n\n"Ada L"   36  1\n"Bo, M"   NA  2\n"Ada L"    7  3\n'),
    ],
)
def test_text_columns_as_people_save_them(fast_folder, name, text):
    assert_frame_equal(loaded(fast_folder, text, name).to_pandas().reset_index(drop=True), PEOPLE)


def test_a_file_without_a_header_and_text_on_request(fast_folder):
    store = loaded(fast_folder, "5.1,007,setosa\n4.9,12,setosa\n6.3,X,virginica\n", text=1)
    expected = pd.DataFrame([[5.1, "007", "setosa"], [4.9, "12", "setosa"], [6.3, "X", "virginica"]])
    assert_frame_equal(store.to_pandas(), expected)


def test_leading_zeros_are_kept_or_named(fast_folder, store):
    store.update(frame := pd.DataFrame({"zip": ["90210", "00501"], "city": ["a", "b"]}))
    export_file(store, target := fast_folder / "a.csv")
    assert_frame_equal(import_file(target, fast_folder / "again").to_pandas(), frame)
    with pytest.warns(UserWarning, match="start with 0, in column 'zip';"):
        assert loaded(fast_folder, "zip,month\n00501,01\n").to_pandas().values.tolist() == [[501, 1]]


def test_what_a_column_holds_shows_late(fast_folder):
    arraystore.configure(memory="16MB")
    early = "".join(f"{row:06},,{row},{row}\n" for row in range(30_000))
    late = "".join(f"T{row},x,{BIG},.5\n" for row in range(10))
    with pytest.warns(UserWarning, match="'ticket'.*text"):
        store = loaded(fast_folder, "ticket,rare,id,v\n" + early + late)
    expected = pd.read_csv(fast_folder / "in.csv", dtype={"ticket": str, "rare": str})
    assert_frame_equal(store.to_pandas().fillna(""), expected.fillna(""))
    assert set(store) == {"data", "ticket", "id"}
    with pytest.raises(InvalidError, match=r"line 30002: in column 'v', '#DIV/0!'"):
        loaded(fast_folder, "ticket,rare,id,v\n" + early + "1,,1,#DIV/0!\n")


@pytest.mark.parametrize("odd", ["plain", "a,b"])
def test_a_wide_file_with_text_and_times(fast_folder, odd):
    frame = (
        pd.DataFrame(RANDOM.integers(-9, 99, (9, 80))).add_prefix("c").assign(c3=0.5, c70=[np.nan, 1, 2] * 3)
    )
    frame.insert(0, "day", pd.date_range("2020", periods=9, freq="h", unit="s"))
    frame.insert(9, "kind", ["x.y", None, odd] * 3)
    frame["last"] = ["p", "q", "7up"] * 3
    assert_frame_equal(loaded(fast_folder, text := frame.to_csv(index=False)).to_pandas(), frame)
    picked = list(frame.columns[:2:-1])
    assert_frame_equal(loaded(fast_folder, text, columns=picked).to_pandas(), frame[picked])


@pytest.mark.parametrize("cell", ["$5", "5 kg", "1/2/2024", "March 3, 2024", "Total"])
def test_text_that_may_be_meant_otherwise_is_named(fast_folder, cell):
    with pytest.warns(UserWarning, match=re.escape(repr(cell))):
        assert loaded(fast_folder, f'a,n\n"{cell}",1\n').to_pandas().a.tolist() == [cell]


def test_a_folder_of_parquet_files(fast_folder):
    parts = [pa.table({"n": [i], "t": [f"t{i % 2}"]} | ({"late": [0.5]} if i > 9 else {})) for i in range(12)]
    for number, part in enumerate(parts):
        (folder := fast_folder / "in" / f"site={'ab'[number > 10]}").mkdir(parents=True, exist_ok=True)
        pq.write_table(part, folder / f"part-{number}.parquet")
    (fast_folder / "in" / "_SUCCESS").touch()
    expected = pa.concat_tables(parts, promote_options="default").to_pandas().assign(site=["a"] * 11 + ["b"])
    assert_frame_equal(import_file(fast_folder / "in", fast_folder / "s.arr").to_pandas(), expected)


@pytest.mark.parametrize("kind", ["mixed", "filtered", "by text", "by two", "texts alone", "no names"])
def test_appends_match_by_name(store, kind):
    frame = FRAMES[kind]
    store.update(frame[:90])
    store.append(frame[90:95][frame.columns[::-1]])
    assert store["data"].append(pa.Table.from_pandas(frame[95:]), at=95) == 95
    assert_frame_equal(store.to_pandas(), frame)
    assert len(store.history()) == 4


@pytest.mark.parametrize(
    ("first", "more"),
    [
        (["a"], ["b"]),
        (["a"], [np.nan]),
        ([np.nan], ["a"]),
        ([1], [np.nan]),
        ([1], [0.5]),
        (np.int8([1]), [300]),
        ([1], [BIG]),
        ([BIG], [1.0, np.nan]),
        ([np.nan], [BIG]),
        ([1], np.uint64([2**64 - 1])),
        (np.int8([1]), [2.0**24 + 1, np.nan]),
        (["x" * 99], [None]),
        (np.array(["2020"], "M8[s]"), np.array(["2020-01-01T00:00:00.5"], "M8[ms]")),
    ],
)
@pytest.mark.parametrize("other", [np.int8(1), 0.5, np.float32(0.5)])
def test_the_layout_gives_way_to_new_values(store, first, more, other):
    parts = [pd.DataFrame({"v": each, "other": other, "k": key}) for each, key in ((first, "p"), (more, "q"))]
    store.save("data", parts[0], attrs={"unit": "m"})
    store.append(parts[1])
    frame, x = store.to_pandas(), store["data"]
    assert [None if pd.isna(v) else v for v in frame.v] == [
        None if pd.isna(v) else v for v in [*first, *more]
    ]
    assert (x.categories["k"].tolist(), x.attrs["unit"], list(frame)) == (
        ["p", "q"],
        "m",
        ["v", "other", "k"],
    )


def test_files_are_appended_and_strangers_are_named(fast_folder):
    store = loaded(fast_folder, "code,n\nA1,1\nB2,2\n")
    (fast_folder / "more.csv").write_text("n;code\n3;007\n")
    store.append(fast_folder / "more.csv")
    pd.DataFrame({"n": [4], "code": "A1"}).to_parquet(fast_folder / "more.parquet")
    store["data"].append(str(fast_folder / "more.parquet"))
    for wrong, message in [
        ({"code": ["A"], "m": 1}, "lacks 'n', and has 'm'"),
        ({"code": ["A"], "n": "x"}, "'n' has text"),
    ]:
        with pytest.raises(InvalidError, match=message):
            store.append(pd.DataFrame(wrong))
    assert store.to_pandas().to_dict("list") == {"code": ["A1", "B2", "007", "A1"], "n": [1, 2, 3, 4]}


def test_concurrent_writers_extend_the_categories(store):
    def rows(n):
        return pd.DataFrame({"n": [n], "word": f"w{n // 2}", "at": np.datetime64(n, "s"), "note": f"{n:040}"})

    def write(first):
        own = Store(store.path, "r+")
        for n in range(first, 25, 3):
            own.append(rows(n))

    store.update(rows(0))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, (1, 2, 3)))
    frame = Store(store.path).to_pandas().sort_values("n", ignore_index=True)
    assert_frame_equal(frame, pd.concat(map(rows, range(25)), ignore_index=True))


def test_edited_arrays_have_the_last_word(store):
    store.update(FRAME[["small", "size", "maybe", "score", "at", "wait"]])
    x = store["data"]
    x[0, :3], x.labels[1] = [0.5, 1, 2], ["a", "b", "c", "d"]
    del store["wait"]
    frame = store.to_pandas()
    assert list(frame) == ["a", "b", "c", "d", "at"] and frame.iloc[0, :3].tolist() == [0.5, "M", 2]
    x[0, 1] = 3
    with pytest.raises(InvalidError, match=r"'b'.*holds 3"):
        store.to_pandas()
    x.append(np.zeros(4))
    with pytest.raises(InvalidError, match=r"'at'.*201 rows"):
        store.to_pandas()


def test_expressions_keep_their_texts_and_a_shuffle_leaves_the_other_arrays(fast_folder, store):
    store.update(frame := FRAME[["size", "score", "at"]])
    x = store["data"]
    export_file(x.lazy()[::2], fast_folder / "a.parquet")
    assert pq.read_table(fast_folder / "a.parquet")["size"].equals(
        pa.chunked_array([pa.array(frame["size"][::2]).cast("string")])
    )
    store.save("data", x, order="column", overwrite=True)
    assert_frame_equal(store.to_pandas(), frame)
    store.save("data", x.lazy()[::-1], overwrite=True)
    assert list(store.to_pandas()) == ["size", "score"]


@pytest.mark.slow
@pytest.mark.skipif(not DATASETS.is_dir(), reason="the sample data is absent")
def test_real_files(fast_folder):
    flights = DATASETS / "matrices/nycflights13.csv.gz"
    frame = import_file(flights, fast_folder / "a").to_pandas()
    expected = pd.read_csv(flights, parse_dates=["time_hour"]).astype({"time_hour": "datetime64[s, UTC]"})
    assert_frame_equal(frame.fillna({"tailnum": ""}), expected.fillna({"tailnum": ""}))
    x = import_file(text := DATASETS / "real/krumsiek11.txt", fast_folder / "b")["data"]
    assert_array_equal(x[...], np.loadtxt(text))
    assert x.attrs["columns"][:2] == ["it", "Gata2"]
    decimals = DATASETS / "real/int32_decimal.parquet"
    assert_frame_equal(import_file(decimals, fast_folder / "c").to_pandas(), pd.read_parquet(decimals))
