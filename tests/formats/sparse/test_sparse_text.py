"""Matrix Market, LIBSVM and .tns, against SciPy, scikit-learn and pyttb."""

import bz2
import gzip

import numpy as np
import pytest
import scipy.io
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import arraystore
from arraystore import export_file
from tests.formats.sparse.sparse_checks import assert_refused, imported, listed, scattered, values_of
from tests.paths import DATASETS

SAMPLES = DATASETS / "formats"
REAL = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = {
    "a.mtx": (REAL + "% note\n2 3 2\n1 3 1.5\n2 1 -2\n", "data", "%"),
    "a.tns": ("# note\n2\n2 3\n1 3 1.5\n2 1 -2\n", "data", "#"),
    "a.svm": ("# note\n1 3:1.5\n0 1:-2\n", "X", "#"),
}
HABITS = {
    "bom": lambda text, _: b"\xef\xbb\xbf" + text,
    "crlf": lambda text, _: text.replace(b"\n", b"\r\n"),
    "cr": lambda text, _: text.replace(b"\n", b"\r"),
    "blank lines": lambda text, _: b"\n" + text.replace(b"\n", b"\n \n\n"),
    "tabs": lambda text, _: text.replace(b" ", b"\t"),
    "spaces": lambda text, _: text.replace(b" ", b"  ").replace(b"\n", b" \n "),
    "capitals": lambda text, _: text.upper(),
    "no last newline": lambda text, _: text.rstrip() + b" ",
    "comments": lambda text, mark: text.replace(b"\n", b"\n" + mark + b" caf\xe9 1 2\n"),
    "plus": lambda text, _: text.replace(b"1.5", b"+15e-1"),
    "gzip": lambda text, _: gzip.compress(text),
    "bzip2": lambda text, _: bz2.compress(text),
}


@pytest.fixture
def put(fast_folder):
    def put(name, text):
        (fast_folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return fast_folder / name

    return put


@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(put, name):
    text, member, mark = CLEAN[name]
    for habit, change in HABITS.items():
        found = values_of(put(name, change(text.encode(), mark.encode())), member)
        assert found.toarray().tolist() == [[0, 0, 1.5], [-2, 0, 0]], habit
    assert_refused(put(name, gzip.compress(text.encode())[:-9]), "damaged or truncated")
    assert_refused(put(name, text.encode("utf-16")), "UTF-16", arraystore.UnsupportedError)


@pytest.mark.parametrize("form", [np.array, sparse.coo_array])
@pytest.mark.parametrize(
    ("field", "symmetry"),
    [
        ("real", "general"),
        ("integer", "symmetric"),
        ("real", "skew-symmetric"),
        ("complex", "hermitian"),
        ("pattern", "symmetric"),
    ],
)
def test_matrix_market_is_read_as_scipy_reads_it(fast_folder, form, field, symmetry):
    low = np.tril(scattered((150, 150), 9000, {"integer": "i8", "complex": "c16"}.get(field, "f8")).toarray())
    matrix = {"general": low[:, :90], "skew-symmetric": low - low.T}.get(symmetry, low + low.conj().T)
    source, field = fast_folder / "a.mtx", None if form is np.array else field
    scipy.io.mmwrite(source, form(matrix), field=field, symmetry=symmetry)
    found, expected = values_of(source), scipy.io.mmread(source)
    assert (sparse.issparse(found), found.dtype) == (form is not np.array, expected.dtype)
    assert listed(found) == listed(expected)


@pytest.mark.parametrize(
    ("name", "text", "match"),
    [
        ("a.mtx", "", "is empty"),
        ("a.mtx", "2 2 1\n1 1 1\n", "line 1: expected a banner"),
        ("a.mtx", REAL.replace("real", "text"), "line 1: .*'text'"),
        ("a.mtx", REAL + "2 2\n", "line 2: expected the numbers"),
        ("a.mtx", REAL.replace("general", "symmetric") + "2 3 0\n", "must be square"),
        ("a.mtx", REAL + "2 2 2\n1 1 1\n", "declares 2 entries, but the file ends after 1"),
        ("a.mtx", REAL + f"2 2 {10**18}\n1 1 1\n", "more than the file can hold"),
        ("a.mtx", REAL.replace("coordinate", "array") + f"{10**9} {10**9}\n1\n", "more than the file"),
        ("a.mtx", REAL + "2 2 1\n1 1 1\n\n2 2 2\n", "line 5: there are more entries"),
        ("a.mtx", REAL + "2 2 2\n1 1 1\n0 2 2\n", "line 4: row 0 is not from 1 to 2"),
        ("a.mtx", REAL + "2 2 2\n1 1 1\n2 3 2\n", "line 4: column 3"),
        ("a.mtx", REAL + "2 2 1\n1 1 1,5\n", "line 3: '1,5' is not a number"),
        ("a.mtx", REAL + "2 2 2\n1 1 1\n2 2 1.5.2\n", "line 4: '1.5.2' is not a number"),
        ("a.mtx", REAL + "2 2 2\n1 1 1\n2 2 1-2\n", "line 4: '1-2' is not a number"),
        ("a.mtx", REAL + "2 2 2\n1 1 1\n2 2 1e\n", "line 4: '1e' is not a number"),
        ("a.mtx", REAL + "2 2 2\n1 1 1\n2 1.5 1\n", "line 4: '1.5' is not an integer"),
        ("a.mtx", REAL + "2 2 2\n1 1\n2 2 2 2\n", "line 3: expected 3 fields"),
        ("a.mtx", REAL + "2 2 1\n1 1 1 2 2 2\n", "line 3: expected 3 fields"),
        ("a.mtx", REAL.replace("real", "integer") + "2 2 1\n1 1 1.5\n", "line 3: '1.5' is not an integer"),
        ("a.tns", "1 1 1 1\n# note\n2 2 2\n", "line 3: expected 4 fields"),
        ("a.tns", "2\n2 2\n1 1 1\n3 1 1\n", r"line 4: the indices \(3, 1\) are outside shape"),
        ("a.tns", "2\n2 2\n2 1 1\n0 1 1\n", "line 3: .* count from 0"),
        ("a.tns", "1 1 1\n1 -1 1\n", "line 2: the indices"),
        ("a.tns", "sptensor\n2\n2 2\n2\n1 1 1\n", "declares 2 entries, but it has 1"),
        ("a.tns", f"sptensor\n2\n2 2\n{10**18}\n1 1 1\n", "more than the file can hold"),
        ("a.tns", "3\n2 2\n1 1 1 1\n", "line 2: expected the lengths of 3 axes"),
        ("a.tns", "# nothing\n", "no entries"),
        ("a.svm", "1 1:1\ncat 1:1\n", "line 2: 'cat' is not a label"),
        ("a.svm", "1 1:1,5\n", "line 1: '1:1,5' needs a number"),
        ("a.svm", "1 1:\n", "needs a number"),
        ("a.svm", "1 -1:1\n", "needs an index"),
        ("a.svm", "1 2 3\n", "'2' is not of the form"),
        ("a.svm", "1 2:1 1:1 2:3\n", "has an index twice"),
        ("a.svm", "1 qid:1 1:1\n1 1:1\n", "line 2: there is no qid"),
        ("a.svm", "1,2 1:1\n-1 1:1\n", "line 2: line 1 has several labels"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(put, name, text, match):
    assert_refused(put(name, text), match)


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("a.mtx", REAL + "9 9 30001\n", "1 1 1\n"),
        ("a.tns", "2\n9 9\n", "1 1 1\n"),
        ("a.svm", "\n\n", "1 1:1\n"),
    ],
)
def test_lines_are_counted_across_blocks(put, name, head, line):
    assert_refused(put(name, head + line * 30_000 + "1 1 x\n"), "line 30003: ")


def test_matrix_market_values(put):
    found = values_of(put("a.mtx", REAL + "1 4 5\n1.0 1.0 3\n1 2 inf\n1 3 nan\n1 4 1\n1 4 2\n"))
    np.testing.assert_array_equal(found.toarray(), [[3, np.inf, np.nan, 3]])
    text = REAL.replace("real", "integer") + f"1 {2**40} 1\n1 {2**40} {2**53 + 1}\n"
    assert listed(values_of(put("no-suffix", text))) == ((1, 2**40), [(0, 2**40 - 1, 2**53 + 1)])


@pytest.mark.parametrize("dtype", ["f4", "i2", "u8", "c16", "?"])
@pytest.mark.parametrize("dense", [False, True])
def test_matrix_market_export(fast_folder, dtype, dense):
    matrix, attrs = scattered((30, 20), 99, dtype), {"columns": ["é\n%", "b"]}
    x = arraystore.save(
        fast_folder / "x.arr", matrix.toarray() if dense else matrix, attrs=attrs, order="column"
    )
    export_file(x, target := fast_folder / ("x.mtx.bz2" if dense else "x.mtx.gz"))
    assert listed(scipy.io.mmread(target)) == listed(matrix)
    found, kept = imported(target)["data"]
    assert (listed(found), kept, sparse.issparse(found)) == (listed(matrix), attrs, not dense)


@pytest.mark.parametrize(
    "header", ["", "3\n2 3 4\n", "3 2\n2 3 4\n", "3\n2 3 4\n2\n", "sptensor\n3 \n2 3 4 \n2 \n"]
)
def test_tns_headers_and_bases(put, header):
    shape, cells = (2, 3, 4 if header else 2), [(0, 2, 0, 1.5), (1, 0, 1, 7)]
    assert listed(values_of(put("a.tns", header + "2 1 2 7\n1 3 1 1.5\n"))) == (shape, cells)
    assert listed(values_of(put("a.tns", header + "1 0 1 7\n0 2 0 1.5\n"))) == (shape, cells)


def test_tns_options(put):
    source = put("a.tns", f"1 2 {2**53 + 1}\n")
    assert listed(values_of(source, base=0, shape=(5, 5), dtype="i8")) == ((5, 5), [(1, 2, 2**53 + 1)])
    assert_refused(source, "has 2 indices", shape=(5, 5, 5))
    assert_refused(source, "0 or 1", base=2)
    assert_refused(put("a.tns", "0 1 1\n"), "line 1: .* count from 1", base=1)
    assert listed(values_of(put("a.tns", "2 1\n5 5\n1 2 3\n"))) == ((5, 5), [(0, 1, 3)])
    assert listed(values_of(put("a.tns", "2 1\n5 5\n1 2\n"))) == ((5,), [(0, 2), (1, 1), (4, 5)])


@pytest.mark.slow
def test_tns_export(fast_folder):
    pyttb = pytest.importorskip("pyttb")
    tensor = scattered((9, 8, 7000), 5000, "f4")
    x = arraystore.save(fast_folder / "x.arr", tensor, attrs={"unit": "m"})
    export_file(x, target := fast_folder / "x.tns")
    peer = pyttb.import_data(str(target))
    assert listed(sparse.coo_array((peer.vals[:, 0], peer.subs.T), peer.shape)) == listed(tensor)
    found, attrs = imported(target)["data"]
    assert (listed(found), attrs) == (listed(tensor), {"unit": "m"})
    export_file(x, target, header=False, overwrite=True)
    assert np.loadtxt(target).shape == (tensor.nnz, 4)


def test_libsvm_needs_no_suffix_and_no_options(put):
    text = b"# note\n+1 qid:12345678901234567 3:0.1 1:2\n-1 qid:7\n2.5 qid:7 2:-1e-320\n"
    found = imported(put("a9a.gz", gzip.compress(text)))
    assert found["X"][0].toarray().tolist() == [[2, 0, 0.1], [0, 0, 0], [0, -1e-320, 0]]
    assert found["y"][0].tolist() == [1, -1, 2.5]
    found = imported(put("a.txt", text), dtype="float32", tile=(2, 2))  # options are for X
    assert (found["X"][0].dtype, found["qid"][0].tolist()) == (np.float32, [12345678901234567, 7, 7])


def test_libsvm_base_and_width_line_up_columns(put):
    train, test = put("train.svm", "1 0:1 3:4\n"), put("test.svm", "1 1:2\n")
    assert values_of(train, "X").toarray().tolist() == [[1, 0, 0, 4]]
    assert values_of(test, "X", base=0, width=4).toarray().tolist() == [[0, 2, 0, 0]]
    assert_refused(train, "line 1: there is an index 0", base=1)
    assert_refused(train, "line 1: an index is past width=3", width=3)


@pytest.mark.parametrize("multilabel", [False, True])
def test_libsvm_both_ways(fast_folder, multilabel):
    x, qid = scattered((3000, 40), 6000, "i4").tocsr(), np.arange(3000) + 10**16
    x.indices, x.indptr = x.indices.astype("i4"), x.indptr.astype("i4")
    y = scattered((3000, 5), 4000, "?").toarray().astype(int) if multilabel else np.arange(3000) / 4
    dump_svmlight_file(x, y, str(source := fast_folder / "a.svm"), query_id=qid, multilabel=multilabel)
    with arraystore.import_file(source, fast_folder / "x.arr") as store:
        assert listed(store["X"][...]) == listed(x)
        assert listed(store["y"][...]) == listed(y)
        store["X"].resize((3000, 50))
        export_file(store, target := fast_folder / "b.svm.gz")
    options = {"multilabel": multilabel, "query_id": True}
    found, expected = (
        load_svmlight_file(target, **options),
        load_svmlight_file(source, n_features=50, **options),
    )
    assert listed(found[0]) == listed(expected[0])
    assert (list(found[1]), list(found[2])) == (list(expected[1]), list(qid))


def test_libsvm_export_keeps_empty_rows(fast_folder):
    with arraystore.Store(fast_folder / "x.arr", mode="a") as store:
        store.save("X", np.array([[0, 0], [0, 0.5], [0, 0]]))
        store.save("y", np.array([[0, 0], [1, 1], [0, 0]]))
        export_file(store, fast_folder / "a.svm", base=0)
        assert (fast_folder / "a.svm").read_text() == " 1:0\n0,1 1:0.5\n 1:0\n"
        with pytest.warns(UserWarning, match="every row gets 0"):
            export_file(store["X"], fast_folder / "b.svm")
        assert (fast_folder / "b.svm").read_text() == "0\n0 2:0.5\n0\n"
        store.save("other", np.ones(3))
        with pytest.raises(arraystore.InvalidError, match="members="):
            export_file(store, fast_folder / "c.svm")


@pytest.mark.skipif(not SAMPLES.exists(), reason="the sample files are not beside the checkout")
def test_samples_of_other_programs(put):
    for path in (SAMPLES / "mtx").iterdir():
        assert listed(values_of(put(path.name, path.read_bytes()))) == listed(scipy.io.mmread(path)), path
    for path in (SAMPLES / "svmlight").iterdir():
        expected = load_svmlight_file(path, multilabel=True)[0]
        assert listed(values_of(put(path.name, path.read_bytes()), "X")) == listed(expected), path
