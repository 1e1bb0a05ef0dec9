"""What the estimators share: checking their input, which may be stored or in memory, dense or sparse."""

import warnings
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from arraystore.algorithms import arguments
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.face.array import Array
from arraystore.face.expression import Expression, compute, node_of
from arraystore.ops.expressions import zeros
from arraystore.runtime.errors import InvalidError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Given: TypeAlias = "Array | Expression | ArrayLike | csr_array"
Table: TypeAlias = "Expression | np.ndarray | csr_array"
Seed: TypeAlias = int | np.random.RandomState | None

IN_MEMORY = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


class Estimator(BaseEstimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _table(self, X: Given, *, fitting: bool = False, **checks: object) -> Table:
        """A stored matrix as an expression, and any other as scikit-learn would take it."""
        if not fitting:
            check_is_fitted(self)
        if not isinstance(X, Array | Expression):
            return validate_data(self, X, reset=fitting, **IN_MEMORY, **checks)
        if X.ndim != 2:
            raise InvalidError(f"{type(self).__name__} takes a matrix, not an array of shape {X.shape}")
        arguments.require_real(X.dtype, "X")
        validate_data(self, np.empty((0, X.shape[1])), reset=fitting, skip_check_array=True)
        return X.lazy()

    def _warn_unless(self, converged: bool) -> None:
        if not converged:
            message = f"{type(self).__name__} did not converge; raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)


def expression(table: Table) -> Expression:
    return Expression(node_of(table))


def source(table: Table) -> Source:
    return InMemory(table) if isinstance(table, np.ndarray) else expression(table)._source()


def loaded(values: Given) -> ArrayLike:
    """For predictions, and the targets that they are compared with."""
    return values.lazy().compute() if isinstance(values, Array | Expression) else values


def row_weights(sample_weight: Given, rows: int) -> tuple[Expression, float]:
    """A column of the weights, and their sum. They may be stored, or be one number for all rows."""
    is_stored = isinstance(sample_weight, Array | Expression)
    given = sample_weight if is_stored else np.asarray(sample_weight, np.float64)
    weights = Expression(node_of(given)).astype(np.float64)
    if weights.shape not in ((), (rows,)):
        raise InvalidError(f"sample_weight must have shape ({rows},) to match X, not {weights.shape}")
    weights = Expression(zeros.with_zeros(node_of(np.broadcast_to(weights, rows))))
    total, least = compute(weights.sum(), weights.min(initial=0))
    if not (0 < total < np.inf and least == 0):
        raise InvalidError(
            "sample weights must be finite and not negative, with at least one non-zero weight"
        )
    return weights[:, None], float(total)


def float_dtype(table: Table) -> type[np.floating]:
    """Of a transformer's result."""
    return np.float32 if table.dtype == np.float32 else np.float64


def seed_of(random_state: Seed) -> int:
    return int(check_random_state(random_state).randint(1 << 31, dtype=np.int64))
