import itertools
import math
import pickle
from functools import partial

import _arraystore_kernels as kernels
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse

import arraystore
from arraystore.algorithms import sgd
from arraystore.algorithms.descent import newton, order, steps
from arraystore.runtime.errors import BudgetError, InvalidError, UnsupportedError

LOSSES = ("squared", "logistic", "hinge")


def problem(rows, columns, loss="logistic", dtype="float32"):
    """Sorted by label, which is the hard case for the order."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)).astype(dtype)
    y = x @ rng.normal(size=columns) * 2 / math.sqrt(columns) + 0.5 + rng.normal(size=rows)
    by_label = y.argsort()
    return x[by_label], y[by_label] if loss == "squared" else y[by_label] > 0


def objective(x, y, loss, w, b, penalty=0.0):
    z = x @ w + b
    margin = np.where(y > 0, z, -z)
    each = {"squared": (z - y) ** 2 / 2, "logistic": np.logaddexp(0, -margin), "hinge": (1 - margin).clip(0)}
    return each[loss].mean() + penalty / 2 * w @ w


def score(x, y, loss, fit, penalty=0.0):
    return objective(x, y, loss, fit.coefficients, fit.intercept, penalty)


def twin(stored, tables, y, loss, step, penalty, intercept=True, replicas=1):
    """The same steps, one row at a time and with the penalty applied at once. `tables` has each epoch's values."""
    runs, w, b, losses = order.cut_runs(stored._source()), np.zeros(stored.shape[1]), 0.0, []
    for epoch, table in enumerate(tables):
        windows, ends, total = order.windows(runs, 0, epoch, replicas), [], 0.0
        for lane in range(replicas):
            visits = np.concatenate([window.rows()[window.order()] for window in windows[lane::replicas]])
            v, c = w.copy(), b
            for t, i in enumerate(visits):
                size = step * (1 - (epoch + t / len(visits)) / len(tables))
                row, sign = table[i].astype(float), 1 if y[i] > 0 else -1
                z, norm = row @ v + c, row @ row + intercept
                if loss == "squared":
                    total += (y[i] - z) ** 2 / 2
                    move = size * (y[i] - z) / (1 + size * norm)
                elif loss == "logistic":
                    total += np.logaddexp(0, -sign * z)
                    move = size * sign / (1 + math.exp(sign * z)) / (1 + size * norm / 4)
                else:
                    total += (lack := max(1 - sign * z, 0))
                    move = sign * min(size, lack / norm)
                v, c = (v + move * row) * math.exp(-size * penalty), c + move * intercept
            ends.append((v, c))
        w, b = (np.mean(part, axis=0) for part in zip(*ends, strict=True))
        losses.append(total / len(y) + penalty / 2 * w @ w)
    return w, b, losses


def check(stored, table, y, loss="logistic", rtol=1e-9, tables=None, precision=None, **options):
    fit = sgd(stored, y, loss, epochs=2, step=0.05, penalty=0.02, precision=precision, **options)
    w, b, losses = twin(stored, tables or [table] * 2, y, loss, 0.05, 0.02, **options)
    np.testing.assert_allclose(fit.coefficients, w, rtol=rtol, atol=rtol)
    np.testing.assert_allclose([fit.intercept, *fit.losses], [b, *losses], rtol=rtol, atol=rtol)
    return fit


def bits(fit):
    return fit.coefficients.tobytes(), fit.intercept, fit.losses.tobytes()


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(order, "WINDOW_BYTES", 16 << 10)


@pytest.mark.usefixtures("small_windows")
class TestTwin:
    @pytest.mark.parametrize("loss", LOSSES)
    @pytest.mark.parametrize("sparse", [False, True])
    @pytest.mark.parametrize("options", [{}, {"replicas": 3, "intercept": False}])
    def test_steps(self, fast_path, loss, sparse, options):
        x, y = problem(600, 19, loss)
        x[x < 0.3] = 0
        check(arraystore.save(fast_path, scipy.sparse.csr_array(x) if sparse else x), x, y, loss, **options)

    @pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float32", "float64"])
    def test_dtypes_and_encodings(self, fast_path, dtype):
        x, y = problem(500, 6)
        x = abs(x * 2).astype(int).astype(dtype)
        check(arraystore.save(fast_path, x), x, y)

    @pytest.mark.parametrize("sparse", [False, True])
    def test_layouts_with_patches(self, fast_path, matrix_layout, sparse):
        x, y = problem(500, 13)
        arraystore.save(fast_path, x, layout=matrix_layout, sparse=sparse)
        with arraystore.open(fast_path, "r+") as stored:
            for key, value in [(np.s_[100:260], x[:160] / 2), (np.s_[300:490, 2:9], 0.5), (np.s_[7, 3], 4)]:
                stored[key] = x[key] = value
            check(stored, x, y)

    @pytest.mark.parametrize(
        "options", [{"order": "column"}, {"order": "z"}, {"tile": (64, 5)}, {"tile": (37, 13)}]
    )
    def test_tilings(self, fast_path, options):
        x, y = problem(500, 13)
        check(arraystore.save(fast_path, x, **options), x, y)

    def test_rows_longer_than_a_page(self, fast_path):
        x, y = problem(12, 7001, dtype="float64")
        check(arraystore.save(fast_path, x), x, y)

    def test_unwritten_rows(self, fast_path):
        x, y = problem(500, 8)
        x[300:] = 0.25
        stored = arraystore.create(fast_path, x.shape, x.dtype, fill_value=0.25)
        stored[:300] = x[:300]
        check(stored, x, y)

    @pytest.mark.parametrize("per", ["column", "array"])
    @pytest.mark.parametrize(
        ("name", "dtype"), [("int8", "float32"), ("int8", "float64"), ("int4", "float32")]
    )
    def test_quantized(self, fast_path, name, dtype, per):
        x, y = problem(500, 11, dtype=dtype)
        stored = arraystore.save(
            fast_path, x, encoding=arraystore.Lossy(name, per=per, rounding="stochastic")
        )
        check(stored, stored[...], y, rtol=1e-6)  # steps on codes do not round the levels to float32

    def test_bit_planes_at_rising_precision(self, fast_path):
        x, y = problem(500, 9)
        stored = arraystore.save(fast_path, x, encoding="bitplanes")
        tables = [stored.at_precision(b)[...] for b in (2, 8)]
        assert check(stored, None, y, tables=tables, precision=[2, 8]).precisions == (2, 8)
        assert sgd(stored, y, "hinge", precision=[3, 5], epochs=4).precisions == (3, 5, 5, 5)
        assert sgd(stored, y, "hinge", precision="rising", epochs=6).precisions == (2, 4, 4, 8, 16, 16)
        assert sgd(stored, y, "hinge", precision="rising", epochs=2).precisions == (8, 16)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_defaults_match_scikit_learn_on_sorted_data(fast_path, loss):
    from sklearn.linear_model import SGDClassifier, SGDRegressor

    x, y = problem(24_000, 50, loss)
    stored = arraystore.save(fast_path, x)
    named = {"logistic": "log_loss", "hinge": "hinge"}
    peer = SGDRegressor() if loss == "squared" else SGDClassifier(named[loss])
    peer.set_params(alpha=1e-2, max_iter=10, tol=None, random_state=0).fit(x, y)
    theirs = objective(x, y, loss, peer.coef_.ravel().astype(float), peer.intercept_[0], 1e-2)
    for mode in ({}, {"replicas": 4}, {"workers": 2}):
        fit = sgd(stored, y, loss, penalty=1e-2, epochs=10, **mode)
        assert score(x, y, loss, fit, 1e-2) < theirs * 1.005
        assert fit.losses[-1] == pytest.approx(theirs, rel=0.05)


def unlike(rows=8000, columns=8):
    """Columns of eight orders of size, most of them far from zero, and the same ones standardized."""
    rng = np.random.default_rng(1)
    standard = rng.normal(size=(rows, columns))
    y = standard @ rng.normal(size=columns) + rng.normal(size=rows)
    x = (standard + 100 * rng.normal(size=columns)) * np.logspace(-4, 4, columns)
    x[:, 5] *= rng.random(rows) < 0.1  # for a sparse matrix: a rare column, and a nearly full one
    x[:, 6] *= rng.random(rows) < 0.99
    return x[y.argsort()], np.sort(y)


def least(x, y, loss, penalty, intercept):
    """The optimum by SciPy, on whitened columns. Hinge loss is nearly smooth over many rows."""
    design = np.column_stack([x, np.ones(len(x))]) if intercept else x
    ridge = np.sqrt(penalty) * np.eye(x.shape[1], design.shape[1])
    whiten = np.linalg.inv(np.linalg.qr(np.vstack([design / np.sqrt(len(x)), ridge]), "r"))

    def value(v):
        w = whiten @ v
        return objective(x, y, loss, w[: x.shape[1]], w[-1] * intercept, penalty)

    return scipy.optimize.minimize(value, np.zeros(len(whiten)), tol=1e-4).fun


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("penalty", "intercept"), [(0, True), (1e-2, True), (1e-3, False)])
def test_columns_of_unlike_scale_and_offset(fast_folder, loss, penalty, intercept):
    x, y = unlike()
    y = y + 1000 * intercept if loss == "squared" else y > 0
    best = least(x, y, loss, penalty, intercept)
    for name, options in {
        "dense": {},
        "sparse": {"sparse": True},
        "planes": {"encoding": "bitplanes"},
    }.items():
        stored = arraystore.save(fast_folder / name, x, **options)
        fit = sgd(stored, y, loss, penalty=penalty, intercept=intercept, epochs=20)
        assert score(x, y, loss, fit, penalty) == pytest.approx(best, rel=3e-3)
        assert fit.losses[-1] == pytest.approx(best, rel=2e-2)
        assert intercept or fit.intercept == 0


@pytest.mark.slow
def test_standardized_steps_work_in_every_mode_and_repeat(fast_path):
    x, y = unlike()
    stored, best = arraystore.save(fast_path, x), least(x, y > 0, "logistic", 1e-4, True)
    train = partial(sgd, stored, y > 0, "logistic", penalty=1e-4, epochs=20)
    first = train()
    for fit in (train(replicas=3), train(workers=2), train(step=first.step / 2)):
        assert score(x, y > 0, "logistic", fit, 1e-4) == pytest.approx(best, rel=5e-3)
    arraystore.configure(memory="12MiB", threads=1)
    assert bits(train()) == bits(first) == bits(train(step=first.step))


@pytest.mark.parametrize("side", [1, -1], ids=["right", "wrong"])
def test_an_outlier_does_not_set_a_columns_scale(fast_path, side):
    x, y = problem(8000, 5, dtype="float64")
    column = abs(np.corrcoef(x.T, y)[-1, :-1]).argmax()
    clean = least(x if side > 0 else np.delete(x, column, 1), y, "logistic", 0, True)
    x[-1, column] = 1e7 * side * np.sign(np.corrcoef(x[:, column], y)[0, 1])
    fit = sgd(arraystore.save(fast_path, x), y, "logistic", epochs=20)
    assert score(x, y, "logistic", fit) == pytest.approx(clean, rel=5e-3)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("columns", [6, 260])
def test_a_default_run_fits_nearly_equal_columns(fast_path, columns, sparse, loss):
    rng = np.random.default_rng(1)
    x = 50 + rng.normal(size=(600, 1)) + 0.003 * rng.normal(size=(600, columns))
    gap = (x[:, 1] - x[:, 2]) / 0.003
    y = gap if loss == "squared" else gap > 0
    fit = sgd(arraystore.save(fast_path, x, sparse=sparse), y, loss)
    assert score(x, y, loss, fit) < 0.05 < 0.3 < fit.losses[-1]  # steps alone learn next to nothing


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("penalty", [0, 1e-3])
def test_a_default_run_reaches_least_squares_beside_an_outlying_row(fast_path, penalty, intercept):
    x, y = problem(3000, 5, "squared", "float64")
    x[100] *= 1e6
    design = np.c_[x, np.full(3000, intercept)]
    ridge = math.sqrt(3000 * penalty) * np.eye(5, 6)
    best = np.linalg.lstsq(np.r_[design, ridge], np.r_[y, np.zeros(5)])[0]
    fit = sgd(arraystore.save(fast_path, x), y, penalty=penalty, intercept=intercept)
    assert np.append(fit.coefficients, fit.intercept) == pytest.approx(best, abs=1e-5)


@pytest.mark.slow
def test_a_default_run_fits_many_columns_beside_an_outlying_row_and_an_offset(fast_folder):
    x, y = problem(1000, 260, "squared", "float64")
    assert sgd(arraystore.save(fast_folder / "a", x), 1e9 + x[:, 0]).coefficients[0] == pytest.approx(
        1, abs=0.01
    )
    x[100] *= 1e6
    least_loss = np.linalg.lstsq(np.c_[x, np.ones(1000)], y)[1][0] / 2000
    assert score(x, y, "squared", sgd(arraystore.save(fast_folder / "b", x), y)) < 1.1 * least_loss


def defeated():
    x, y = problem(3000, 5, dtype="float64")
    x[0] = x[-1] * 1e6  # far on the wrong side in every column, which no scaling mends
    return x, y


@pytest.mark.slow
def test_a_default_run_gives_way_to_an_outlier_on_the_wrong_side(fast_path):
    x, y = defeated()
    # At the optimum that row's score is next to nothing beside its size, so the rest are fitted across it.
    across = x[1:] @ scipy.linalg.null_space(x[:1])
    stored, results = arraystore.save(fast_path, x), set()
    for memory, threads in [("12MiB", 1), ("256MiB", 4)]:
        arraystore.configure(memory=memory, threads=threads)
        results.add(bits(fit := sgd(stored, y, "logistic")))
    assert len(results) == 1
    assert score(x, y, "logistic", fit) == pytest.approx(least(across, y[1:], "logistic", 0, True), rel=0.03)


def test_a_default_run_that_cannot_be_finished_raises(fast_path, monkeypatch):
    x, y = defeated()
    monkeypatch.setattr(newton, "MOST_SCANS", 3)
    with pytest.raises(arraystore.ConvergenceError, match="clip outliers") as caught:
        sgd(arraystore.save(fast_path, x), y, "logistic")
    assert caught.value.result.coefficients.shape == (5,)


def test_a_default_run_that_is_good_enough_keeps_its_steps_model(fast_path):
    x, y = problem(50_000, 5)
    stored = arraystore.save(fast_path, x)
    assert bits(sgd(stored, y, "logistic")) == bits(sgd(stored, y, "logistic", epochs=10))


def test_the_order_does_not_depend_on_how_well_rows_compress(fast_folder):
    x = np.eye(50, dtype="float32")[np.arange(60_000) // 1200]
    small, plain = (arraystore.save(fast_folder / name, x, encoding=name) for name in ("auto", "plain"))
    assert small.stats().pool_ratio > 10
    assert order.cut_runs(small._source()).strata >= order.cut_runs(plain._source()).strata


@pytest.mark.slow
def test_sparse_columns_may_far_outnumber_the_entries(fast_path):
    rng = np.random.default_rng(0)
    words = rng.choice(2_000_000, 200, replace=False)
    picked = rng.integers(0, 200, (3000, 5))
    x = scipy.sparse.csr_array(
        (np.ones(picked.size), (np.arange(3000).repeat(5), words[picked.ravel()])), (3000, 2_000_000)
    )
    y = (picked < 100).sum(axis=1) > 2
    fit = sgd(arraystore.save(fast_path, x), y, "logistic", penalty=1e-5, epochs=5, workers=2)
    assert ((x @ fit.coefficients + fit.intercept > 0) == y).mean() > 0.99
    assert set(fit.coefficients.nonzero()[0]) == set(words)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 3])
def test_bits_do_not_depend_on_threads_budget_or_cache(fast_folder, replicas):
    x, y = problem(32_000, 100)  # larger than the small budget
    stored, labels = arraystore.save(fast_folder / "x", x), arraystore.save(fast_folder / "y", y)
    results = set()
    for memory, threads in [("12MiB", 1), ("12MiB", 4), ("256MiB", 4)]:
        arraystore.configure(memory=memory, threads=threads)
        results.add(bits(sgd(stored, labels, "logistic", epochs=2, replicas=replicas)))
    results.add(bits(sgd(stored, np.where(y, 1, -1), "logistic", epochs=2, replicas=replicas, workers=1)))
    assert len(results) == 1
    assert bits(sgd(stored, y, "logistic", epochs=2, replicas=replicas, seed=1)) not in results
    arraystore.configure(memory="4MiB")
    with pytest.raises(BudgetError, match="sgd needs"):
        sgd(stored, y, "logistic")


def test_every_window_is_a_fair_sample_and_pages_are_not_split(fast_path):
    x = arraystore.save(fast_path, problem(40_000, 100)[0])._source()
    runs = order.cut_runs(x)
    epochs = [order.windows(runs, 0, epoch, 1) for epoch in (0, 1)]
    for windows in epochs:
        assert len(windows) > 2
        assert np.array_equal(np.sort(np.concatenate([w.rows() for w in windows])), np.arange(40_000))
        for window in windows:
            assert abs(np.histogram(window.rows(), 4, (0, 40_000))[0] / len(window) - 0.25).max() < 0.03
    assert not np.array_equal(epochs[0][0].starts, epochs[1][0].starts)
    assert np.median(np.diff(runs.bounds)) == (32 << 10) // 400


def test_bit_planes_are_read_about_once_an_epoch_out_of_core(fast_path, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_BYTES", 512 << 10)
    x, y = problem(60_000, 64)
    stored = arraystore.save(fast_path, x, encoding="bitplanes")
    arraystore.configure(memory="5MiB")
    before = arraystore.io_stats()["bytes_read"]
    sgd(stored, y, "logistic", epochs=2, step=0.01, precision=8)
    assert arraystore.io_stats()["bytes_read"] - before < 2 * 1.5 * x.size


@pytest.mark.parametrize(
    ("encoding", "rows"), [("plain", 1000), ("int8", 1000), (arraystore.Lossy("int8", per="column"), 8200)]
)
def test_plain_pages_and_codes_are_not_decoded(fast_path, monkeypatch, encoding, rows):
    x, y = problem(rows, 8)  # a tile of the most rows lists its columns' levels twice
    stored, seen, real = arraystore.save(fast_path, x, encoding=encoding), [], kernels.descend_dense

    def spy(held, decoded, *rest):
        decoded[:] = 0
        seen.append(real(held, decoded, *rest))
        assert not decoded.any()
        return seen[-1]

    monkeypatch.setattr(steps.kernels, "descend_dense", spy)
    check(stored, stored[...], y, rtol=1e-6)
    assert seen


def test_progress_and_the_version_of_the_call(fast_path):
    x, y = problem(300, 4, "squared")
    arraystore.save(fast_path, x)
    with arraystore.open(fast_path, "r+") as stored:
        expected, told = sgd(stored, y, epochs=3), []

        def progress(*counts):
            told.append(counts)
            stored[...] = 0

        fit = sgd(stored, y, epochs=3, progress=progress)
    assert bits(fit) == bits(expected) and told == [(1, 3), (2, 3), (3, 3)]
    assert fit.seconds.shape == (3,) and fit.precisions == (None,) * 3


def test_values_that_are_not_finite(fast_folder):
    x, y = problem(300, 4)
    for index, (value, sparse) in enumerate(itertools.product([np.nan, np.inf], [False, True])):
        x[123, 2] = value
        with pytest.raises(InvalidError, match=f"{value} in row 123, column 2"):
            sgd(arraystore.save(fast_folder / str(index), x, sparse=sparse), y, "hinge")


def test_tiny_values_have_a_finite_step(fast_path):
    x, y = problem(300, 2, "squared", "float64")
    assert sgd(arraystore.save(fast_path, x * 1e-160), y, intercept=False, epochs=1).step < 5


def test_divergence(fast_path):
    x, y = problem(300, 2, "squared", "float64")
    x[::2] *= 1e-4
    with pytest.raises(arraystore.ConvergenceError, match="diverged") as caught:
        sgd(arraystore.save(fast_path, x), y, intercept=False, step=1e12, epochs=2)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, InvalidError) and error.result.losses[-1] > 10 * (y**2).mean() / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "log"}, "unknown loss"),
        ({"y": np.zeros(9)}, "shape"),
        ({"y": np.full(10, np.nan)}, r"finite, but y\[0\]"),
        ({"y": np.arange(10), "loss": "hinge"}, r"y\[2\] is 2"),
        ({"y": np.arange(10) % 3 - 1, "loss": "logistic"}, "both 0 and -1"),
        ({"y": np.full(10, "a")}, "real numbers"),
        ({"y": np.full(10, 1e200)}, "squares of y overflow"),
        ({"intercept": "no"}, "intercept"),
        ({"precision": True}, "number of bits"),
        ({"precision": np.array(4)}, "bitplanes"),
        ({"penalty": -1}, "penalty"),
        ({"step": 0}, "step"),
        ({"step": 1, "penalty": 100}, "at most 0.3"),
        ({"epochs": 0}, "epochs"),
        ({"replicas": 11}, "replicas"),
        ({"replicas": 2, "workers": 2}, "not both"),
        ({"precision": "falling"}, "precision"),
        ({"precision": [2, 4], "epochs": 1}, "lists 2"),
        ({"precision": 4}, "bitplanes"),
    ],
)
def test_bad_arguments(fast_path, options, message):
    with pytest.raises((InvalidError, UnsupportedError), match=message):
        sgd(arraystore.save(fast_path, np.ones((10, 2))), **{"y": np.zeros(10), **options})


@pytest.mark.parametrize("penalty", [1e3, 1e12])
def test_a_huge_penalty_leaves_the_intercept_free(path, penalty):
    x, y = problem(4000, 5, "squared")
    stored, labels = arraystore.save(path, x), y > -1
    odds = math.log(labels.mean() / (1 - labels.mean()))
    for loss, target, best in (
        ("squared", y + 7, y.mean() + 7),
        ("logistic", labels, odds),
        ("hinge", labels, 1),
    ):
        fit = sgd(stored, target, loss, penalty=penalty, epochs=20)
        assert fit.intercept == pytest.approx(best, abs=0.05) and abs(fit.coefficients).max() < 10 / penalty
    assert sgd(stored, labels, "hinge", penalty=penalty, epochs=20, step=fit.step).intercept == fit.intercept
    with pytest.raises(InvalidError, match="penalty"):
        sgd(stored, y, penalty=1e308)
