"""`groupby`, against pandas."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import arraystore
from tests import internals
from tests.model import assert_bits

pd = pytest.importorskip("pandas")

NAMES = ["sum", "mean", "var", "std", "min", "max", "count"]
FORMS = {
    "rows": lambda path, values: arraystore.save(path, values, tile=(64, 5)),
    "columns": lambda path, values: arraystore.save(path, values, tile=(100, 2), order="column"),
    "sparse": lambda path, values: arraystore.save(path, scipy.sparse.csr_array(values)),
    "filtered": lambda path, values: (
        x := arraystore.save(path, np.c_[values, values * 0 + 1, np.ones(300, values.dtype)]).lazy()
    )[x[:, -1] > 0][:, :5],
}


def table(dtype="f8"):
    rng = np.random.default_rng(0)
    values, labels = (
        (rng.normal(size=(300, 5)) * 9 * (rng.random((300, 5)) < 0.7)).astype(dtype),
        rng.integers(20, size=300),
    )
    values[labels == 3] = abs(values[labels == 3]) + 1  # no zero is implied here
    if values.dtype.kind == "f":
        values[rng.random(values.shape) < 0.05] = values[labels == 5, 0] = np.nan
    labels[7] = 99  # a group of one
    return values, labels


def expected(values, labels, name, skipna, **options):
    groups = pd.DataFrame(values.astype(float)).groupby(labels, dropna=False)
    found, missing = (
        getattr(groups, name)(**options).to_numpy(),
        groups.size().to_numpy()[:, None] - groups.count().to_numpy(),
    )
    return found if skipna else found + missing if name == "count" else np.where(missing, np.nan, found)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["f8", "f4", "i2"])
def test_statistics_match_pandas(fast_path, monkeypatch, form, dtype):
    internals.replace(monkeypatch, block_bytes=2048, piece_bytes=2048, piece_entries=200)
    values, labels = table(dtype)
    groups = FORMS[form](fast_path, values).groupby(labels)
    assert_array_equal(groups.labels, np.unique(labels))
    for name in NAMES:
        for skipna in (False, True):
            options = {"ddof": int(skipna)} if name in ("var", "std") else {}
            found = getattr(groups, name)(skipna=skipna, **options)
            assert isinstance(found, arraystore.Expression if form == "filtered" else np.ndarray)
            assert found.dtype == (np.intp if name == "count" else getattr(values, name)().dtype)
            assert_allclose(found, expected(values, labels, name, skipna, **options), 1e-6, 1e-9)


@pytest.mark.parametrize(
    "relabel",
    [
        lambda k: np.where(k == 4, np.nan, k / -2),
        lambda k: np.char.add("group ", k.astype(str)),
        lambda k: pd.Series(k.astype(str), dtype="category"),
        lambda k: k.astype("M8[D]"),
        lambda k: list(k > 9),
    ],
)
def test_labels_may_be_anything_that_sorts(fast_folder, relabel):
    values, labels = table()
    x, labels = arraystore.save(fast_folder / "x.arr", values), relabel(labels)
    forms, own = [labels], np.asarray(labels)
    if own.dtype.kind not in "OU":
        forms += [stored := arraystore.save(fast_folder / "k.arr", own), stored.lazy()[::-1][::-1]]
    for each in forms:
        assert_array_equal(x.groupby(each).labels, np.unique(own))
        assert_allclose(x.groupby(each).mean(skipna=True), expected(values, own, "mean", True))


@pytest.mark.parametrize("dtype", ["?", "u8", "i8", "f2", "c16", "m8[s]"])
@pytest.mark.parametrize("shape", [(60,), (60, 2, 3)])
def test_other_dtypes_and_ranks_go_as_in_numpy(fast_path, dtype, shape):
    rng = np.random.default_rng(0)
    values, labels = rng.integers(-9, 9, shape).astype(dtype), np.arange(60) % 4
    values = values + 1j * values[::-1] if dtype == "c16" else values
    groups = arraystore.save(fast_path, values).groupby(labels)
    for name in set(NAMES) - {"count", *(("var", "std") if dtype == "m8[s]" else ())}:
        own = np.array(
            [getattr(values[labels == k].astype("f4" if dtype == "f2" else dtype), name)(0) for k in range(4)]
        )
        for skipna in (False, True):
            found = getattr(groups, name)(skipna=skipna)
            assert_allclose(found, own, 1e-6) if own.dtype.kind in "fc" else assert_bits(found, own)


def test_variance_keeps_its_digits_far_from_zero(fast_path):
    rng = np.random.default_rng(0)
    values, labels = rng.integers(100, size=(5000, 2)) / 64, rng.integers(3, size=5000)
    x = arraystore.save(fast_path, values + 1e9 * labels[:, None])
    assert_allclose(x.groupby(labels).var(), expected(values, labels, "var", False, ddof=0), 1e-11)


def test_a_lazy_statistic_is_an_expression_like_any_other(fast_path, capsys):
    values, labels = table("i2")
    X = arraystore.save(fast_path, values).lazy()
    centred, own = X - X.groupby(labels % 20).mean()[labels % 20], labels % 20
    centred.explain()
    assert "mean by group" in capsys.readouterr().out
    assert_allclose(
        pickle.loads(pickle.dumps(centred)).compute(), values - expected(values, own, "mean", False)[own]
    )


def test_labels_must_match_the_rows(fast_path):
    x = arraystore.save(fast_path, np.ones((4, 2)))
    with pytest.raises(ValueError, match="one label for each row"):
        x.groupby([1, 2, 3])
    assert x.lazy()[:0].groupby([]).mean().compute().shape == (0, 2)
