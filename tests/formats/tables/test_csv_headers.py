"""First rows that are all numbers, and tables with row names."""

import io

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore import InvalidError, export_file, import_file

RANDOM = np.random.default_rng(0)
FLOATS, COUNTS = RANDOM.normal(60, 5, (12, 3)).round(3), RANDOM.integers(0, 90, (12, 3))
NAMES = {
    "from zero": [0, 1, 2],
    "from one": [1, 2, 3],
    "years": [2019, 2020, 2021],
    "census years": [1991.0, 2001.0, 2016.0],
    "sensors": [773869, 767541, 767542],
    "wavelengths": [4000.5, 4002.25, 4007.0],
}


@pytest.fixture
def load(fast_folder):
    def load(text, **options):
        (fast_folder / "in.csv").write_text(text)
        return import_file(fast_folder / "in.csv", fast_folder / "s.arr", overwrite=True, **options)["data"]

    return load


def assert_table(x, values, names):
    assert_array_equal(x[...], values)
    assert x.attrs.get("columns") == (names and list(map(str, names)))


def saved(values, **options):
    np.savetxt(text := io.StringIO(), values, **options)
    return text.getvalue()


@pytest.mark.parametrize("values", [FLOATS, COUNTS], ids=["floats", "integers"])
@pytest.mark.parametrize("kind", NAMES)
def test_numbers_as_names_never_become_a_row(load, kind, values):
    frame = pd.DataFrame(values, columns=NAMES[kind])
    for labels in (
        range(12),
        RANDOM.permutation(99)[:12],
        list("abcdefghijkl"),
        pd.date_range("2020", periods=12),
    ):
        with pytest.warns(UserWarning, match="row labels"):
            assert_table(load(frame.set_axis(labels).to_csv()), values, NAMES[kind])
    with pytest.raises(InvalidError, match=r"line 1: cannot tell.*header=True.*header=False"):
        load(text := frame.to_csv(index=False))
    assert_table(load(text, header=True), values, NAMES[kind])
    assert_table(load(text, header=False), [NAMES[kind], *values], None)


@pytest.mark.parametrize(
    "text",
    [
        "0\n0.5\n1.0\n1.5\n",
        "0\n3\n1\n2\n",
        "2020\n31\n450\n",
        "0,1\n10,11\n12,13\n",
        "0,1,2\n1,0.5,3\n2,0.25,4\n3,0.75,5\n",
        "1,2,3\n0,1,2\n3,4,5\n6,7,8\n",
        "7,3\n1.5,2\n2.5,8\n",
        "0.1,0.9\n0.8273645,0.1928374\n0.3746253,0.5647382\n",
        "0.25,0.75\n3,9\n1,4\n7,2\n",
        "3,11,12,30,41,47,60\n9,1,50,3,22,8,4\n33,70,2,9,5,61,7\n",
        "2019;2020\n1,5;2,5\n",
        ",4,7\n5,1,9\n5,8,2\n",
        "#DIV/0!,2\n3,4\n",
        ",NA,2020\n0,5,6\n1,7,9\n",
        "Sales,,\n2019,2020,2021\n5,6,7\n",
        ",\n2019,2020\n5,6\n",
        "0,2019,2020\n1,5,6\n2,7,9\n3,1,4\n",
    ],
)
def test_a_first_row_that_could_be_either_is_asked_about(load, text):
    with pytest.raises(InvalidError, match="cannot tell whether this is a header"):
        load(text)


@pytest.mark.parametrize(
    ("text", "values", "names"),
    [
        ("0,1\nTrue,False\n", [[True, False]], [0, 1]),
        ("2020-01-01,2020-02-01\n1,2\n", [[1, 2]], ["2020-01-01", "2020-02-01"]),
        (saved(FLOATS, delimiter=",", header="2019,2020,2021"), FLOATS, NAMES["years"]),
    ],
)
def test_plain_headers_without_text(load, text, values, names):
    assert_table(load(text), values, names)


@pytest.mark.parametrize("title", ["Sales,,\n", "Sales,,\n,,\n"])
def test_a_padded_title_is_no_header(load, title):
    assert_table(load(title + "4,1,9\n2,8,3\n"), [[4, 1, 9], [2, 8, 3]], None)
    with pytest.warns(UserWarning, match="row labels"):
        assert_table(load(title + ",2019,2020\n0,5,6\n1,7,9\n"), [[5, 6], [7, 9]], [2019, 2020])


@pytest.mark.parametrize("values", [[1, 2, 3], [10, 20, 30, 40], [-1, -2, -3]])
def test_a_series_that_counts_on_from_its_lone_zero_is_asked_about(load, values):
    text = pd.Series(values).to_csv(index=False)
    with pytest.raises(InvalidError, match="header=True"):
        load(text)
    assert load(text, header=True)[:, 0].tolist() == values


TIMES = np.linspace(0, 1, 12)
TABLES = {
    "floats": FLOATS,
    "integers": COUNTS,
    "counting": np.arange(36).reshape(12, 3),
    "one counter": np.arange(1, 13)[:, None],
    "years as data": np.c_[2000 + np.arange(12), COUNTS],
    "running totals": COUNTS.cumsum(0)[:, :1],
    "from rest": np.c_[TIMES, np.cos(TIMES)],
    "zeros first": np.r_[np.zeros((1, 3)), FLOATS],
    "a gap first": np.where(np.eye(12, 3), np.nan, FLOATS),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", TABLES)
def test_ordinary_tables_without_a_header_need_no_option(load, kind):
    values = TABLES[kind]
    for text in (saved(values), pd.DataFrame(values).to_csv(header=False, index=False)):
        assert_table(load(text), values, None)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("mark", [" ", "\t", ",", ";"])
@pytest.mark.parametrize(
    ("text", "values", "names"),
    [
        ('"a"|"b"\n"1"|0.5|2\n"2"|NA|3\n', [[0.5, 2], [np.nan, 3]], ["a", "b"]),
        ('"mpg"|"cyl"\n"Fiat 128"|32.4|4\n"Valiant"|18.1|6\n', [[32.4, 4], [18.1, 6]], ["mpg", "cyl"]),
        ('"2019"|"2020"\n"17"|5|6\n"4"|7|8\n', [[5, 6], [7, 8]], [2019, 2020]),
        ('"x"\n"a"|NA\n"b"|1.5\n', [[np.nan], [1.5]], ["x"]),
        ('"p"|"q"\n"1"|TRUE|FALSE\n', [[True, False]], ["p", "q"]),
        ("a|b\n1|0.5|2\n2|1.5|3\n", [[0.5, 2], [1.5, 3]], ["a", "b"]),
        ("10|20\ngene|1|2\nother|3|4\n", [[1, 2], [3, 4]], [10, 20]),
    ],
)
def test_write_table_of_r(load, mark, text, values, names):
    ways = [{"header": True, "delimiter": mark}]
    if mark != "," or '"' in text:
        ways += [{}, {"header": True}]
    for options in ways:
        assert_table(load(text.replace("|", mark), **options), values, names)


def test_row_names_that_may_be_data(load):
    text = "a\tb\n7\t0.5\t2\n3\t1.5\t3\n"
    with pytest.raises(InvalidError, match=r"2 fields.*header=True and delimiter='\\t'"):
        load(text)
    assert_table(load(text, header=True, delimiter="\t"), [[0.5, 2], [1.5, 3]], ["a", "b"])
    assert_table(load(text, header=True, columns="b"), [[2], [3]], ["b"])
    with pytest.warns(UserWarning, match="row labels"):
        assert_table(load('"1" 0.5 2\n"2" 1.5 3\n'), [[0.5, 2], [1.5, 3]], None)
    for options in ({}, {"header": True}):
        with pytest.raises(InvalidError, match="decimal commas"):
            load("x\n1,5\n2,25\n3,5\n", **options)
        with pytest.raises(InvalidError, match="2 fields"):
            load("name,height\nAda,1,65\nAlan,1,8\n", **options)


@pytest.mark.parametrize("names", [["a", "b"], ["a", "b", "c", "d"], "abc"])
def test_names_that_do_not_fit_the_width_are_no_header(fast_path, names):
    x = arraystore.save(fast_path, COUNTS, attrs={"columns": names})
    for suffix in (".csv", ".parquet"):
        with pytest.warns(UserWarning, match="names no columns"):
            export_file(x, fast_path.with_suffix(suffix))
    assert_array_equal(np.loadtxt(fast_path.with_suffix(".csv"), delimiter=","), COUNTS)
    assert pq.read_schema(fast_path.with_suffix(".parquet")).names == ["0", "1", "2"]
