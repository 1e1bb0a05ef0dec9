"""Axis names, labels and categories."""

import numpy as np
import pytest

import arraystore

A = np.arange(24.0).reshape(6, 4)
DAYS = np.datetime64("2024-01-01") + np.arange(6)
NAMES = np.array(list("abcd"), "T")


def named(x):
    return x.dims, [None if each is None else each.tolist() for each in x.labels]


@pytest.fixture
def x(path):
    return arraystore.save(
        path, A, dims=("day", "kind"), labels={"day": DAYS, 1: NAMES}, categories={"c": ["u"]}
    )


def test_names_are_given_and_assigned(path, x):
    assert named(arraystore.open(path)) == (("day", "kind"), [DAYS.tolist(), list("abcd")])
    assert x.attrs["columns"] == list("abcd")
    with x.transaction():
        x.dims = None, "site"
        x.labels[0] = list("uvwxyz")
        x.labels["site"] = [1.5, 2.5, 3.5, 4.5]
        assert named(x) == ((None, "site"), [list("uvwxyz"), [1.5, 2.5, 3.5, 4.5]])
    assert named(arraystore.open(path)) == named(x)
    assert "columns" not in x.attrs
    del x.labels[0]
    assert x.labels[0] is None
    with pytest.raises(arraystore.InvalidError, match="needs 6 labels"):
        x.labels[0] = [1, 2]


def test_labels_may_be_too_many_for_attributes(path):
    genes = np.strings.add("a long name for gene ", np.arange(60_000).astype("T"))
    x = arraystore.create(path, (2, len(genes)), labels={1: genes})
    assert not x.attrs
    assert np.array_equal(x.labels[1], genes)


def test_append_and_resize_keep_the_labels_whole(x):
    for grow in lambda: x.append(A), lambda: x.resize((7, 4)):
        with pytest.raises(arraystore.InvalidError, match="has labels"):
            grow()
    x.append(A[:2], labels=DAYS[:2] + 6)
    x.append(A[0], labels=DAYS[2] + 6)
    x.resize((10, 5), labels={"day": DAYS[3:4] + 6, "kind": ["e"]})
    assert named(x)[1] == [(DAYS[0] + np.arange(10)).tolist(), list("abcde")]
    x.resize((3, 2))
    assert (named(x)[1], x.categories) == ([DAYS[:3].tolist(), list("ab")], {})


def test_categories_are_extended_and_replaced(path, x):
    for wanted in {"c": ["u", "v"], "a": []}, {"c": ["u", "v", ""], "a": ["u"]}, {"d": ["z"]}, {}:
        x.categories = wanted
        assert {key: each.tolist() for key, each in arraystore.open(path).categories.items()} == wanted
    with pytest.raises(arraystore.InvalidError, match="no such column"):
        x.categories = {"q": []}


D, N = DAYS.tolist(), list("abcd")
FOLLOWED = {
    "slices": (lambda X: X[::-2, [3, 0]], ("day", "kind"), [D[::-2], ["d", "a"]]),
    "a column": (lambda X: X[:, 1], ("day",), [D]),
    "a new axis": (lambda X: X[2, None], (None, "kind"), [None, N]),
    "filters": (lambda X: (Y := X[X[:, 0] > 5])[Y[:, 0] < 20][1:], ("day", "kind"), [D[3:5], N]),
    "a filter of columns": (lambda X: X[:, X.sum(0) > 66], ("day", "kind"), [D, N[2:]]),
    "a filter of cells": (lambda X: X[X > 3], (None,), [None]),
    "sorted rows": (lambda X: X[np.argsort(-X[:, 0])], ("day", "kind"), [D[::-1], N]),
    "a transpose": (lambda X: X.T, ("kind", "day"), [N, D]),
    "element-wise": (lambda X: np.exp(X - X.mean(0)) / X.sum(1, keepdims=True) + A, ("day", "kind"), [D, N]),
    "unlike operands": (lambda X: X[1:] - X[:-1], ("day", "kind"), [None, N]),
    "a reduction": (lambda X: X.std(0), ("kind",), [N]),
    "a product": (lambda X: X.T @ X, ("kind", "kind"), [N, N]),
    "joined rows": (lambda X: np.concatenate([X, X[:1] * 2]), ("day", "kind"), [D + D[:1], N]),
    "joined columns": (lambda X: np.hstack([X[:, 2:], X]), ("day", "kind"), [D, N[2:] + N]),
    "joined to no labels": (lambda X: np.concatenate([X, A]), ("day", "kind"), [None, N]),
    "a reshape": (lambda X: X.reshape(3, 2, 4), (None, None, "kind"), [None, None, N]),
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_names_follow_an_expression_and_are_saved_with_it(path, x, case):
    make, dims, labels = FOLLOWED[case]
    result = make(x.lazy())
    assert named(result) == (dims, labels)
    assert named(arraystore.save(path, result, overwrite=True)) == (dims, labels)


def test_categories_stay_with_their_codes(path, x):
    X, store = x.lazy(), arraystore.Store(path, "r+")
    kept = X[X[:, 0] > 3][:, ::-1], np.concatenate([X, X]), X[:, 2], X + 1, X.T
    assert [list(each.categories) for each in kept] == [["c"], ["c"], [0], [], []]
    assert store.save("copy", kept[0]).categories["c"].tolist() == ["u"]
    other = store.save("other", x, categories={"c": ["v"]})
    for call in lambda: x.append(other), lambda: store.save("both", np.concatenate([x, other])):
        with pytest.raises(arraystore.InvalidError, match="different categories"):
            call()
    x.append(kept[0])
    assert (x.labels[0].tolist(), x[6:].tolist()) == (D + D[1:], A[1:].tolist())


def test_an_expression_exports_its_names_as_text(x, tmp_path):
    x.categories, x.labels[0], x.labels[1] = None, ["=1+1", *"vwxyz"], ["a", "@b", "c", "d"]
    arraystore.export_file(x.lazy()[:1, 1:3], tmp_path / "x.csv")
    assert (tmp_path / "x.csv").read_text() == '"day","\'@b","c"\n"\'=1+1",1.0,2.0\n'


def test_xarray_gets_distinct_names(path):
    xr = pytest.importorskip("xarray")
    x = arraystore.save(path, A, dims=(None, "kind"))
    assert (xr.DataArray(x).dims, xr.DataArray(x.T.lazy() @ x.lazy()).dims) == (
        ("dim_0", "kind"),
        ("kind", "dim_1"),
    )


def test_a_format_without_labels_says_so(x, tmp_path):
    x.dims, x.labels[1], x.categories = None, None, None
    with pytest.warns(UserWarning, match="no labels"):
        arraystore.export_file(x, tmp_path / "x.npy")
    with pytest.warns(UserWarning, match="labels, so those of axis 0"):
        arraystore.export_file(x.lazy()[::2], tmp_path / "some.npy")


@pytest.mark.filterwarnings("ignore:.*has no labels")
def test_codes_are_not_exported_without_their_categories(x, tmp_path):
    for source in x, x.lazy()[:, 2]:
        with pytest.raises(arraystore.UnsupportedError, match="categories of array"):
            arraystore.export_file(source, tmp_path / "x.npy")
    arraystore.export_file(x.lazy() + 0, tmp_path / "x.npy")
    assert np.array_equal(np.load(tmp_path / "x.npy"), A)


def test_values_do_not_leave_their_labels_or_categories(x, tmp_path):
    other = arraystore.save(tmp_path / "other", A + 1, categories={2: ["v"]})
    for axis in 0, -1:
        with pytest.raises(arraystore.UnsupportedError, match="sorting"):
            x.sort(axis)
    for key, value in (..., other), (np.s_[:, 2], other.lazy()[:, 2]), ([0, 1], other.lazy()[:2]):
        with pytest.raises(arraystore.InvalidError, match="different categories"):
            x[key] = value
    with pytest.raises(arraystore.InvalidError, match="coded in only some"):
        arraystore.save(tmp_path / "joined", np.concatenate([x.lazy(), x.lazy()[:, ::-1]]))
    x[:2] = x.lazy()[4:]
    assert np.array_equal(x[...], A[[4, 5, 2, 3, 4, 5]])


def test_a_column_is_not_coded_while_another_writer_removes_it(path, x):
    with pytest.raises(arraystore.ConflictError), x.transaction():
        x.categories = {"c": ["u"], "d": ["v"]}
        arraystore.open(path, "r+").resize((6, 3))
    assert list(arraystore.open(path).categories) == ["c"]


@pytest.mark.parametrize("key", ["dimension_names", "_ARRAY_DIMENSIONS"])
def test_the_attributes_that_importers_wrote_are_names(path, key):
    x = arraystore.save(path, A, attrs={key: ["day", "kind"]}, labels={1: range(4)})
    x.attrs["columns"] = N
    assert named(x) == (("day", "kind"), [None, N])
    x = arraystore.save(path, x.T, overwrite=True)
    assert (named(x), dict(x.attrs)) == ((("kind", "day"), [N, None]), {"dimension_names": ["kind", "day"]})
