import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, decomposition, linear_model, preprocessing
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import arraystore
from arraystore.sklearn import PCA, KMeans, LogisticRegression, Ridge, StandardScaler


def table(rows=400, columns=9):
    rng = np.random.default_rng(0)
    values = (
        rng.gamma(2, size=(rows, columns)) * (rng.random((rows, columns)) < 0.5) * np.logspace(0, 1, columns)
    )
    values[:, 3] = 0
    return values, values @ (rng.normal(size=columns) / np.logspace(0, 1, columns)) + rng.normal(size=rows)


def dense(values):
    values = values.compute() if isinstance(values, arraystore.Expression) else values
    return values.toarray() if scipy.sparse.issparse(values) else values


@pytest.fixture(params=["numpy", "scipy", "dense", "sparse", "centred"])
def given(request, fast_path):
    """Makes one of the forms that an estimator takes."""

    def make(values):
        if request.param in ("numpy", "scipy"):
            return values if request.param == "numpy" else scipy.sparse.csr_matrix(values)
        if request.param == "centred":
            return arraystore.save(
                fast_path, values - 2 * (np.arange(values.shape[1]) == 1), sparse=True
            ) + 2.0 * (np.arange(values.shape[1]) == 1)
        return arraystore.save(fast_path, values, sparse=request.param == "sparse")

    return make


@pytest.mark.parametrize("kind", [Ridge, LogisticRegression, PCA, KMeans, StandardScaler])
def test_scikit_learns_checks(kind):
    results = check_estimator(kind(), on_skip=None, on_fail=None)
    assert len(results) > 30
    assert not {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"}


@pytest.mark.sampled
@pytest.mark.parametrize("intercept", [True, False])
def test_linear_models_match(given, intercept):
    values, y = table()
    x = given(values)
    for wanted in (y, y[:, None], np.column_stack([y, y**2])):
        ours, theirs = Ridge(3, fit_intercept=intercept), linear_model.Ridge(3, fit_intercept=intercept)
        assert_allclose(ours.fit(x, wanted).coef_, theirs.fit(values, wanted).coef_, atol=1e-9, strict=True)
        assert_allclose(ours.predict(x), theirs.predict(values), atol=1e-8, strict=True)
    for labels in (y > 0, np.array(["c", "a", "b"])[np.digitize(y, np.quantile(y, [0.3, 0.6]))]):
        ours = LogisticRegression(C=0.5, fit_intercept=intercept).fit(x, labels)
        theirs = linear_model.LogisticRegression(
            C=0.5, fit_intercept=intercept, solver="newton-cg", tol=1e-10
        ).fit(values, labels)
        assert_allclose(ours.coef_, theirs.coef_, atol=1e-4, strict=True)
        assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-4, strict=True)
        assert_allclose(ours.predict_proba(x), theirs.predict_proba(values), atol=1e-4)
        assert_array_equal(ours.predict(x), theirs.predict(values))


def test_rows_may_have_weights(given, fast_path):
    (values, y), weights = table(), np.random.default_rng(1).integers(4, size=400) / 3
    x, stored = given(values), arraystore.save(fast_path.with_name("weights"), weights)
    newton = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10)
    for ours, theirs, wanted, names in [
        (Ridge(3), linear_model.Ridge(3), np.column_stack([y, y**2]), ["coef_", "intercept_"]),
        (LogisticRegression(), newton, np.digitize(y, np.quantile(y, [0.3, 0.6])), ["coef_", "intercept_"]),
        (StandardScaler(with_mean=False), preprocessing.StandardScaler(), None, ["mean_", "scale_"]),
    ]:
        ours.fit(x, wanted, stored), theirs.fit(values, wanted, weights)
        for name in names:
            assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4, strict=True)


def test_transformers_match(given):
    values = table()[0]
    x = given(values)
    centring = not scipy.sparse.issparse(x)
    for ours, theirs in [
        (StandardScaler(with_mean=centring), preprocessing.StandardScaler(with_mean=centring)),
        (StandardScaler(with_mean=False), preprocessing.StandardScaler(with_mean=False)),
        (PCA(3, whiten=True), decomposition.PCA(3, whiten=True)),
        (KMeans(4, init=values[:4]), cluster.KMeans(4, init=values[:4])),
    ]:
        found, expected = ours.fit_transform(x), theirs.fit_transform(values)
        assert isinstance(found, arraystore.Expression) == isinstance(
            x, arraystore.Array | arraystore.Expression
        )
        assert_allclose(dense(found), expected, atol=1e-8)
        for name in (name for name in vars(theirs) if name.endswith("_")):
            assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9, err_msg=name)
        if hasattr(theirs, "inverse_transform"):
            assert_allclose(
                dense(ours.inverse_transform(found)), theirs.inverse_transform(expected), atol=1e-8
            )
    assert_array_equal(ours.predict(x[:50]), theirs.predict(values[:50]))
    assert_allclose(ours.score(x), theirs.score(values))


def test_the_scaler_skips_nan_and_the_others_refuse_it(given):
    values, y = table()
    model = Ridge().fit(values, y)
    values[::7, 2] = np.nan
    x, theirs = given(values), preprocessing.StandardScaler(with_mean=False).fit(values)
    ours = StandardScaler(with_mean=False).fit(x)
    assert_allclose(dense(ours.transform(x)), theirs.transform(values), atol=1e-12)
    assert_array_equal(ours.n_samples_seen_, theirs.n_samples_seen_)
    for call in (model.predict, PCA(2).fit, KMeans(2).fit, lambda x: LogisticRegression().fit(x, y > 0)):
        with pytest.raises(ValueError, match="NaN"):
            call(x)


@pytest.mark.slow
def test_a_pipeline_runs_above_the_budget(fast_path):
    values, y = table(25_000, 60)
    x, labels = (
        arraystore.save(fast_path, values, name="x"),
        arraystore.save(fast_path, 5 * (y > 0), name="y"),
    )
    theirs = make_pipeline(
        preprocessing.StandardScaler(), decomposition.PCA(5), linear_model.LogisticRegression(tol=1e-8)
    )
    expected = theirs.fit(values, 5 * (y > 0)).predict_proba(values)
    arraystore.configure(memory="10MB")
    tracemalloc.start()
    try:
        ours = make_pipeline(StandardScaler(), PCA(5), LogisticRegression()).fit(x, labels)
        found, score = ours.predict_proba(x), ours.score(x, labels)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
    assert_allclose(found, expected, atol=1e-4)
    assert_allclose(score, theirs.score(values, 5 * (y > 0)), atol=1e-3)


@pytest.mark.slow
def test_a_scaled_sparse_matrix_stays_implicit(fast_path):
    """It has too many cells for any pass over them to be allowed."""
    rng, rows, columns = np.random.default_rng(0), 300_000, 20_000
    y = np.arange(rows) % 2
    places = np.arange(0, rows, 5).repeat(4)
    blocks = np.where(
        np.arange(len(places)) % 4 < 3,
        y[places] * 3 + np.arange(len(places)) % 4,
        rng.integers(6, columns, len(places)),
    )
    x = arraystore.save(
        fast_path, scipy.sparse.csr_array((np.ones(len(places)), (places, blocks)), (rows, columns))
    )
    for steps in ([PCA(2), Ridge()], [LogisticRegression(C=1e-4, tol=1e-2)]):
        predicted = make_pipeline(StandardScaler(), *steps).fit(x, y).predict(x)
        assert_array_equal(predicted[::5] > 0.5, y[::5])


def test_a_fit_that_stops_short_warns():
    values, y = table()
    with pytest.warns(ConvergenceWarning):
        LogisticRegression(max_iter=2).fit(values, y > 0)


def test_scikit_learns_own_estimators_refuse_a_stored_sparse_matrix(fast_path):
    values, y = table()
    x = arraystore.save(fast_path, values, sparse=True)
    for each, remedy in ((x, r"x\[\.\.\.\]"), (x * 2, "compute")):
        with pytest.raises(arraystore.UnsupportedError, match=f"{remedy}.*arraystore.sklearn"):
            linear_model.Ridge().fit(each, y)
    assert_array_equal(np.asarray(x), values)
    assert linear_model.Ridge().fit(x[...], y).score(values, y) > 0.5
