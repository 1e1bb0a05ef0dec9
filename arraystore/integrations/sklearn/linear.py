"""`Ridge` and `LogisticRegression`."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_softmax, softmax
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from arraystore.algorithms import arguments, linreg_cg
from arraystore.algorithms.descent import newton
from arraystore.face.array import Array
from arraystore.face.expression import Expression, compute
from arraystore.integrations.sklearn.base import Estimator, Given, expression, loaded, row_weights, source
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import InvalidError


class _Linear(Estimator):
    def _targets(self, y: Given, **checks: object) -> "Expression | np.ndarray":
        if y is None:
            raise InvalidError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if isinstance(y, Array | Expression):
            return y.lazy()
        return check_array(y, ensure_2d=False, input_name="y", **checks)

    def _decide(self, X: Given) -> np.ndarray:
        found = np.asarray(loaded(self._table(X) @ self.coef_.T + self.intercept_))
        if not np.isfinite(found).all():
            raise InvalidError("X holds NaN or infinity; drop or fill those rows first")
        return found


class Ridge(MultiOutputMixin, RegressorMixin, _Linear):
    """Least squares with an L2 penalty, by `linreg_cg`, whose `tolerance` and `max_iterations` the last two are."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        tol: float = 1e-9,
        max_iter: int | None = None,
    ) -> None:
        self.alpha, self.fit_intercept, self.tol, self.max_iter = alpha, fit_intercept, tol, max_iter

    def fit(self, X: Given, y: Given, sample_weight: "Given | None" = None) -> Self:
        """`y` is a vector, or has a column for each target."""
        table, wanted = self._table(X, fitting=True), self._targets(y, dtype=np.float64)
        check_flag(self.fit_intercept, "fit_intercept")
        x_mean, y_mean = np.zeros(table.shape[1]), 0.0
        if sample_weight is not None:  # centred and scaled rows have the same solution, with no intercept
            arguments.targets(wanted, table.shape[0], "Ridge", several=True)
            weights, total = row_weights(sample_weight, table.shape[0])
            table, wanted = expression(table), expression(wanted)
            if self.fit_intercept:
                x_mean, y_mean = compute(*(weights[:, 0] @ each / total for each in (table, wanted)))
            roots = np.sqrt(weights)
            table, wanted = (
                (table - x_mean) * roots,
                (wanted - y_mean) * (roots if wanted.ndim > 1 else roots[:, 0]),
            )
        fit = linreg_cg(
            source(table),
            wanted,
            arguments.number(self.alpha, "alpha"),
            intercept=self.fit_intercept and sample_weight is None,
            tolerance=self.tol,
            max_iterations=self.max_iter,
        )
        self._warn_unless(fit.converged)
        self.coef_ = fit.coefficients.T.reshape(-1) if np.size(fit.intercept) == 1 else fit.coefficients.T
        self.intercept_ = fit.intercept + y_mean - x_mean @ fit.coefficients if self.fit_intercept else 0.0
        self.n_iter_ = fit.iterations + 1
        return self

    def predict(self, X: Given) -> np.ndarray:
        """A NumPy array, also for stored rows."""
        return self._decide(X)

    def score(self, X: Given, y: Given, sample_weight: ArrayLike | None = None) -> float:
        """The R² of the predictions."""
        return float(super().score(X, loaded(y), sample_weight))


class LogisticRegression(ClassifierMixin, _Linear):
    """Logistic regression with an L2 penalty, multinomial for more than two classes, by Newton's method.

    It stops when at most `tol` of the loss is left to remove. `max_iter` counts scans. `C=np.inf` is no penalty.
    """

    def __init__(
        self, *, C: float = 1.0, fit_intercept: bool = True, tol: float = 1e-10, max_iter: int = 1000
    ) -> None:
        self.C, self.fit_intercept, self.tol, self.max_iter = C, fit_intercept, tol, max_iter

    def fit(self, X: Given, y: Given, sample_weight: "Given | None" = None) -> Self:
        """`y` has a label for each row."""
        name, labels = type(self).__name__, self._targets(y, dtype=None)
        x = arguments.table(source(self._table(X, fitting=True)), name)
        if isinstance(labels, np.ndarray):
            labels = column_or_1d(labels, warn=True)
        classes = np.asarray(loaded(np.unique(labels)))
        # scikit-learn warns if most labels are distinct, so a stored vector's classes stand in for it repeated.
        check_classification_targets(labels if isinstance(labels, np.ndarray) else classes.repeat(3))
        if len(classes) < 2:
            raise InvalidError(f"{name} needs at least 2 classes, but y has only one class")
        check_flag(self.fit_intercept, "fit_intercept")
        numbers, total = np.searchsorted(classes, labels), float(rows := x.shape[0])
        wanted = arguments.targets(numbers, rows, name, several=False)
        if sample_weight is not None:
            shares, total = row_weights(sample_weight, rows)
            wanted = source(np.column_stack([numbers, shares * (rows / total)]))
        weights, offsets, converged, scans = newton.logistic(
            x,
            wanted,
            len(classes),
            0 if np.inf == self.C else 1 / arguments.number(self.C, "C", zero=False) / total,
            self.fit_intercept,
            arguments.number(self.tol, "tol"),
            arguments.integer(self.max_iter, "max_iter", 1),
        )
        self._warn_unless(converged)
        self.classes_, self.coef_, self.intercept_, self.n_iter_ = (
            classes,
            weights.T,
            offsets,
            np.array([scans]),
        )
        return self

    def decision_function(self, X: Given) -> np.ndarray:
        """A score for each row and class. For two classes, only that of the second."""
        scores = self._decide(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Given) -> np.ndarray:
        """Each row's likeliest class."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)]

    def score(self, X: Given, y: Given, sample_weight: ArrayLike | None = None) -> float:
        """The share of the rows that are predicted rightly."""
        return float(super().score(X, loaded(y), sample_weight))

    def predict_proba(self, X: Given) -> np.ndarray:
        """A probability for each row and class."""
        scores = self._decide(X)
        return expit(scores * [-1, 1]) if scores.shape[1] == 1 else softmax(scores, axis=1)

    def predict_log_proba(self, X: Given) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        scores = self._decide(X)
        return log_softmax(scores * [0, 1] if scores.shape[1] == 1 else scores, axis=1)
