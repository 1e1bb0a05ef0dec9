"""CSV and TSV, against pyarrow, pandas and the values written."""

import bz2
import csv
import gzip
import os

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore import export_file, import_file
from tests.paths import DATASETS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SAMPLES = DATASETS / "matrices"
NAN, BIG = np.nan, 2**53 + 1
CLEAN = "a,b,c\n1,2.5,-3\n4,,6.25\n7,8,9\n"
VALUES = [[1, 2.5, -3], [4, NAN, 6.25], [7, 8, 9]]
HABITS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("2.5", '"2,5"').replace("6.25", '"6,25"'),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", ", "),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n \n"),
    "title": "Sales by month\n\n" + CLEAN,
    "padded title": "Sales,,\n,,\n" + CLEAN,
    "comments": "# made today\n# " + CLEAN,
    "NA": CLEAN.replace(",,", ",NA,"),
    "spare delimiter": CLEAN.replace("\n", ",\n"),
    "quotes": '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
}


@pytest.fixture
def load(fast_folder):
    def load(text, **options):
        (fast_folder / "in.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return import_file(fast_folder / "in.csv", fast_folder / "s.arr", **options)["data"]

    return load


@pytest.mark.parametrize("habit", HABITS)
def test_files_as_people_save_them(load, habit):
    x = load(HABITS[habit])
    assert_array_equal(x[...], np.array(VALUES), strict=True)
    assert x.attrs["columns"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "options", "values", "names"),
    [
        ("1,2\n3,4\n", {}, [[1, 2], [3, 4]], None),
        ("1.5 2\n3  4\n", {}, [[1.5, 2], [3, 4]], None),
        ("x\n1\n2\n", {}, [[1], [2]], ["x"]),
        ("a,b\nTRUE,false\n", {}, [[True, False]], ["a", "b"]),
        ("t\n2020-01-02\nNA\n", {}, np.array([["2020-01-02"], ["NaT"]], "M8[D]"), ["t"]),
        (f"a,b\n{BIG},-1\n", {}, [[BIG, -1]], ["a", "b"]),
        (f"a,b\n{2**64 - 1},1\n", {}, np.array([[2**64 - 1, 1]], "u8"), ["a", "b"]),
        (f"a\n{BIG}\n2.0\n", {"dtype": "int64"}, [[BIG], [2]], ["a"]),
        (f"a,b\n{BIG},.5\n", {"dtype": "float64"}, [[2.0**53, 0.5]], ["a", "b"]),
        ("1,2\n3,4\n", {"header": True}, [[3, 4]], ["1", "2"]),
        (
            "1,2\n3.5,4.5\n5.5,6.5\n7.5,8.5\n",
            {"header": False, "columns": 0},
            [[1], [3.5], [5.5], [7.5]],
            None,
        ),
        ("a,b\n", {"header": True}, np.empty((0, 2)), ["a", "b"]),
        ('n,a,b\n"x,\ny",1,2\nz,3,4\n', {"columns": ["b", 1]}, [[2, 1], [4, 3]], ["b", "a"]),
        ("n;a\nAda;1,5\nAlan;2,5\n", {"columns": "a"}, [[1.5], [2.5]], ["a"]),
        ("1,500\n2,250\n", {"delimiter": ","}, [[1, 500], [2, 250]], None),
        ("1,500\n2,250\n", {"decimal": ","}, [[1.5], [2.25]], None),
        ("a;b\n1.234;2\n", {"decimal": ","}, [[1234, 2]], ["a", "b"]),
        ("run,7\na,b,c\n1,2,3\n", {"skip_rows": 1}, [[1, 2, 3]], ["a", "b", "c"]),
        ("a,b\n?,-999\n1,2\n", {"missing": ["-999"]}, [[NAN, NAN], [1, 2]], ["a", "b"]),
        ("a,b\n-9.0, -9\n1, 2\n", {"missing": "-9"}, [[NAN, NAN], [1, 2]], ["a", "b"]),
        ("a\n1\n \n2\n", {"empty_rows": "skip"}, [[1], [2]], ["a"]),
        ("a,b\n,\n1,2\n", {"empty_rows": "skip"}, [[1, 2]], ["a", "b"]),
        ("a,b\n1,2\n,\n", {"empty_rows": "keep"}, [[1, 2], [NAN, NAN]], ["a", "b"]),
        ("a\n1\n\n2\n", {"empty_rows": "keep"}, [[1], [NAN], [2]], ["a"]),
        ("é\tb\r\n1\t2\r\n".encode("utf-16"), {"text_encoding": "utf-16"}, [[1, 2]], ["é", "b"]),
        (gzip.compress(b"\xe9,b\n1,2\n", mtime=0), {"text_encoding": "latin-1"}, [[1, 2]], ["é", "b"]),
    ],
)
def test_dtypes_and_options(load, text, options, values, names):
    x = load(text, **options)
    assert_array_equal(x[...], np.array(values), strict=True)
    assert x.attrs.get("columns") == names


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("\n \n", {}, "is empty"),
        ("a,b\n", {}, "line 1.*header=True"),
        (CLEAN.encode("utf-16"), {}, "line 1.*text_encoding="),
        (b"a,b\n1,2\n\xe9,3\n", {}, "line 3.*text_encoding="),
        (CLEAN + "1,2\n", {}, "line 5.*2 fields"),
        (CLEAN + "\n1,2,3,4\n", {}, "line 6.*4 fields"),
        (CLEAN + "1,#DIV/0!,3\n", {}, "line 5.*column 'b'.*missing='#DIV/0!'.*text='b'"),
        ("a,b\n1,#REF!\n2,#REF!\n3,4\n", {}, "line 2.*column 'b'.*#REF!"),
        ("t,a\n2020-01-02,1\nsoon,2\n", {}, "line 3.*column 't'.*'soon'"),
        (CLEAN + "1,(2),3\n", {}, "line 5.*column 'b'.*Save numbers plainly"),
        (CLEAN + '1,"2,3\n', {}, "line 5.*quote"),
        ("run,7\na,b,c\n1,2,3\n4,5,6\n", {}, "line 1.*skip_rows=1"),
        ("a;b\n1.234;2\n", {}, "line 2.*decimal="),
        ("1,500\n2,250\n", {}, "line 1.*delimiter=.*decimal="),
        ("a,b\n0x10,1\n2,3\n", {}, "line 2.*not a number"),
        (f"a\n.5\n{BIG}\n", {}, "line 3.*rounded.*dtype="),
        ("a,b\n1,2\n3,300\n", {"dtype": "int8"}, "line 3.*'b'.*int8"),
        ("a,b\n1,2\n3,\n", {"dtype": "int8"}, "line 3.*'b'.*missing"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], {}, "cannot read"),
        (CLEAN, {"columns": ["z"]}, "no column 'z'.*'a', 'b', 'c'"),
        (CLEAN, {"header": "yes"}, "header must be"),
        (CLEAN, {"delimiter": "ab"}, "delimiter must be"),
        (CLEAN, {"text_encoding": "none"}, "unknown"),
        (CLEAN, {"width": 3}, "does not apply"),
    ],
)
def test_refusals_name_the_cause_and_leave_nothing(load, fast_folder, text, options, message):
    with pytest.raises(arraystore.Error, match=message):
        load(text, **options)
    assert os.listdir(fast_folder) == ["in.csv"]


def test_floats_after_many_integers(load, fast_folder):
    arraystore.configure(memory="16MB")
    text = "a,b\n" + "".join(f"{row},{-row}\n" for row in range(100_000)) + "1.5,\n"
    with pytest.raises(arraystore.InvalidError, match=r"line 100002: in column 'a', 1\.5"):
        load(text, dtype="int64")
    assert os.listdir(fast_folder) == ["in.csv"]
    calls = []
    x = load(text, progress=lambda *call: calls.append(call))
    assert_array_equal(x[:-1], np.arange(100_000.0)[:, None] * [1, -1], strict=True)
    assert_array_equal(x[-1], [1.5, NAN])
    assert len(calls) > 5 and calls == sorted(calls) and calls[-1] == (len(text), len(text))


def test_a_large_integer_is_not_rounded_by_a_later_block(load):
    arraystore.configure(memory="16MB")
    text = f"a,b\n1,{BIG}\n" + "1,2\n" * 100_000
    assert load(text)[0, 1] == BIG
    x = load(text + "1.5,2\n", overwrite=True)
    assert x[-1].tolist() == [1.5] and arraystore.open(x.path, name="b")[0] == BIG
    with pytest.raises(arraystore.InvalidError, match=r"line 2: in column 'b'.*rounded"):
        load(text + "1,2.5\n", overwrite=True)


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_wide_table_with_missing_cells(load, quote):
    values = np.random.default_rng(0).integers(-99, 99, (30, 150)) / 4
    values[3, 0] = values[7, 70] = values[29, 149] = NAN
    rows = (
        ",".join("" if cell != cell else f"{quote}{cell}{quote}" for cell in row) for row in values.tolist()
    )
    assert_array_equal(load("\r\n".join(rows) + "\r\n")[...], values, strict=True)


def test_a_long_row_does_not_make_up_for_a_short_one(load):
    arraystore.configure(memory="16MB")
    rows = "1,2,3\n" * 50_000
    with pytest.raises(arraystore.InvalidError, match=r"line 50001.* 2 fields"):
        load(rows + "1,2\n1,2,3,4\n" + rows)


def test_quoted_line_ends_across_blocks(load):
    arraystore.configure(memory="16MB")
    text = "note,a\r\n" + "".join(f'"x\r\n""y"",\r\n",{row}\r\n' for row in range(20_000))
    with pytest.raises(arraystore.InvalidError, match="line 60002"):
        load(text + "z,oops\r\n", columns="a")
    assert_array_equal(load(text, columns="a")[:, 0], np.arange(20_000))


def test_the_index_of_pandas_labels_the_rows(load):
    with pytest.warns(UserWarning, match="row labels"):
        x = load(pd.DataFrame(VALUES).to_csv())
    assert_array_equal(x[...], VALUES)
    assert x.labels[0] is None
    with pytest.warns(UserWarning, match="row labels"):
        assert load(pd.DataFrame(VALUES, [0, 1, 3]).to_csv(), overwrite=True).labels[0].tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", np.array([[0.1, -0.0, 1e300], [NAN, np.inf, 5e-324]])),
        ("a.csv.gz", np.array([[BIG, -(2**63)], [0, 2**63 - 1]])),
        ("a.tsv", np.random.default_rng(0).normal(size=(500, 7)).astype("f4")),
        ("a.tsv.gz", np.array([[True, False], [False, False]])),
        ("a.csv", np.array([1.0, NAN, 3.0])),
    ],
)
def test_exports_open_in_pyarrow_and_pandas(fast_folder, name, data):
    matrix, target, mark = data.reshape(len(data), -1), fast_folder / name, "\t" if "tsv" in name else ","
    names = [f'é, "{index}"' for index in range(matrix.shape[1])]
    export_file(arraystore.save(fast_folder / "x.arr", data, attrs={"columns": names}), target)
    table = pyarrow.csv.read_csv(target, parse_options=pyarrow.csv.ParseOptions(delimiter=mark))
    for frame in (table.to_pandas(), pd.read_csv(target, sep=mark, float_precision="round_trip")):
        assert list(frame.columns) == names
        assert_array_equal(frame.to_numpy(), matrix)
    back = import_file(target, fast_folder / "y.arr")["data"]
    assert back.attrs["columns"] == names and back.dtype.kind == data.dtype.kind
    assert_array_equal(back[...], matrix)


@pytest.mark.parametrize(
    "names",
    [
        ["=1+1", "+a", "-b", "@c", "\t=d", "'=e"],
        ["", " a ", "a\nb", "NA", "a", "a"],
        list("012345"),
        ["# n", *"abcde"],
    ],
)
def test_names_come_back_and_are_no_formulas(fast_folder, names):
    data, target = np.arange(12).reshape(2, 6), fast_folder / "a.csv"
    export_file(arraystore.save(fast_folder / "x.arr", data, attrs={"columns": names}), target)
    with target.open(newline="") as file:
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in next(csv.reader(file)))
    back = import_file(target, fast_folder / "y.arr")["data"]
    assert back.attrs["columns"] == names
    assert_array_equal(back[...], data)


def test_export_options_and_refusals(fast_folder):
    x, target = arraystore.save(fast_folder / "x.arr", np.array([[1, 2]])), fast_folder / "a.csv"
    export_file(x, target)
    assert target.read_text() == "1,2\n"
    export_file(x, target, header=True, delimiter=";", overwrite=True)
    assert target.read_text() == '"0";"1"\n1;2\n'
    for index, data in enumerate([np.ones((2, 2, 2)), np.ones(2, complex)]):
        with pytest.raises(arraystore.UnsupportedError):
            export_file(arraystore.save(fast_folder / f"{index}.arr", data), fast_folder / "b.csv")
    assert not list(fast_folder.glob("b.csv*"))


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample data is absent")
def test_a_real_file(fast_path):
    source = SAMPLES / "higgs_7500.tsv.gz"
    assert_array_equal(import_file(source, fast_path)["data"][...], np.loadtxt(source), strict=True)
