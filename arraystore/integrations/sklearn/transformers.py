"""`StandardScaler`, `PCA` and `KMeans`. Each transforms stored rows into an expression, and others into an array."""

from collections.abc import Callable
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from arraystore.algorithms import arguments, clusters, kmeans, pca
from arraystore.face.array import Array
from arraystore.face.expression import Expression, compute
from arraystore.integrations.sklearn.base import (
    IN_MEMORY,
    Estimator,
    Given,
    Seed,
    Table,
    expression,
    float_dtype,
    loaded,
    row_weights,
    seed_of,
    source,
)
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import InvalidError

_EPSILON = np.finfo(np.float64).eps


class _Transformer(TransformerMixin, Estimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _mapped(self, table: Table, function: Callable[[Table], Table]) -> Table:
        """A SciPy array goes through an expression, which centres it without making it dense."""
        found = function(expression(table) if issparse(table) else table)
        found = found if found.dtype == float_dtype(table) else found.astype(float_dtype(table))
        return loaded(found) if issparse(table) else found


def _moments(table: Expression) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
    """Each column's mean and variance without NaN, and how many values those rest on."""
    mean, variance = compute(table.mean(0, dtype=np.float64), table.var(0, dtype=np.float64))
    if np.isfinite(variance).all():
        return mean, variance, table.shape[0]
    skipping = np.nanmean(table, 0, np.float64), np.nanvar(table, 0, np.float64)
    mean, variance, gaps = compute(*map(expression, skipping), np.isnan(table).sum(0))
    return mean, variance, table.shape[0] - gaps


@np.errstate(all="ignore")
def _weighted_moments(
    table: Expression, sample_weight: Given
) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
    column, total = row_weights(sample_weight, table.shape[0])
    weights, gaps = column[:, 0], np.isnan(table)
    sums, missed = compute(weights @ np.where(gaps, 0, table), weights @ gaps)
    seen = (weights @ ~gaps).compute() if missed.any() else total
    squares = (weights @ np.where(gaps, 0, np.square(table - sums / seen))).compute()
    return sums / seen, squares / seen, seen


class StandardScaler(OneToOneFeatureMixin, _Transformer):
    """Centres each column and scales it to unit variance. NaN is skipped, and stays NaN.

    A stored sparse matrix may be centred: its products and solvers then still cost only what its entries cost.
    """

    def __init__(self, *, with_mean: bool = True, with_std: bool = True) -> None:
        self.with_mean, self.with_std = with_mean, with_std

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = True, not self.with_mean
        return tags

    def fit(self, X: Given, y: object = None, sample_weight: "Given | None" = None) -> Self:
        """Measure the columns, in one scan unless some hold NaN or the rows have weights."""
        check_flag(self.with_mean, "with_mean")
        check_flag(self.with_std, "with_std")
        table = expression(self._columns(X, fitting=True))
        if not table.shape[0]:
            raise InvalidError("StandardScaler needs at least one row")
        mean, variance, seen = (
            _moments(table) if sample_weight is None else _weighted_moments(table, sample_weight)
        )
        if len(bad := np.flatnonzero(~np.isfinite(variance) & (seen > 0))):
            raise InvalidError(f"column {bad[0]} of X holds infinity or a value too large to square")
        # A spread that the rounding of the mean could explain is none.
        is_constant = variance <= np.square(table.shape[0] * _EPSILON * mean)
        self.n_samples_seen_, self.mean_ = seen, mean if self.with_mean or self.with_std else None
        self.var_ = variance if self.with_std else None
        self.scale_ = np.where(is_constant, 1, np.sqrt(variance)) if self.with_std else None
        return self

    def transform(self, X: Given) -> Table:
        """`(X - mean_) / scale_`."""

        def standardized(x: Table) -> Table:
            x = x - self.mean_ if self.with_mean else x
            return x / self.scale_ if self.with_std else x

        return self._mapped(self._columns(X), standardized)

    def inverse_transform(self, X: Given) -> Table:
        """`X * scale_ + mean_`."""

        def restored(x: Table) -> Table:
            x = x * self.scale_ if self.with_std else x
            return x + self.mean_ if self.with_mean else x

        return self._mapped(self._columns(X), restored)

    def _columns(self, X: Given, *, fitting: bool = False) -> Table:
        table = self._table(X, fitting=fitting, ensure_all_finite="allow-nan")
        if self.with_mean and issparse(table):
            raise InvalidError(
                "a centred sparse matrix would be dense in memory; pass with_mean=False, or store it with "
                "arraystore.save"
            )
        return table


class PCA(ClassNamePrefixFeaturesOutMixin, _Transformer):
    """Principal components, by `pca`, whose `method` and `tolerance` are `svd_solver` and `tol` here.

    `n_components` is an integer, or None for all. `svd_solver` is "auto", "covariance_eigh" or "randomized".
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: bool = False,
        svd_solver: Literal["auto", "covariance_eigh", "randomized"] = "auto",
        tol: float = 1e-6,
        random_state: Seed = 0,
    ) -> None:
        self.n_components, self.whiten, self.svd_solver = n_components, whiten, svd_solver
        self.tol, self.random_state = tol, random_state

    def fit(self, X: Given, y: object = None) -> Self:
        """Find the components. A sparse matrix is centred implicitly."""
        check_flag(self.whiten, "whiten")
        if self.svd_solver not in ("auto", "covariance_eigh", "randomized"):
            raise InvalidError(
                f"unknown svd_solver {self.svd_solver!r}; choose from auto, covariance_eigh, randomized"
            )
        x = source(self._table(X, fitting=True, ensure_min_samples=2))
        count = min(x.shape) if self.n_components is None else self.n_components
        method: Literal["auto", "gram", "randomized"] = (
            "gram" if self.svd_solver == "covariance_eigh" else self.svd_solver
        )
        found = pca(x, count, method=method, seed=seed_of(self.random_state), tolerance=self.tol)
        self.components_, self.mean_, variances = found.components, found.mean, found.explained_variance
        self.explained_variance_, self.explained_variance_ratio_ = variances, found.explained_variance_ratio
        self.singular_values_ = np.sqrt(variances * (x.shape[0] - 1))
        self.n_samples_, self.n_components_, self._n_features_out = x.shape[0], count, count
        left = variances.sum() / (found.explained_variance_ratio.sum() or 1) - variances.sum()
        self.noise_variance_ = max(left, 0) / (min(x.shape) - count or np.inf)
        return self

    def transform(self, X: Given) -> Table:
        """The rows' scores."""
        table = self._table(X)
        axes = self.components_.T / self._deviations()
        return self._mapped(table, lambda x: (x - self.mean_) @ axes)

    def inverse_transform(self, X: Given) -> Table:
        """The rows that have these scores."""
        check_is_fitted(self)
        table = X.lazy() if isinstance(X, Array | Expression) else check_array(X, **IN_MEMORY)
        return self._mapped(table, lambda x: x @ (self.components_.T * self._deviations()).T + self.mean_)

    def _deviations(self) -> np.ndarray | float:
        return np.maximum(np.sqrt(self.explained_variance_), _EPSILON) if self.whiten else 1.0


class KMeans(ClassNamePrefixFeaturesOutMixin, ClusterMixin, _Transformer):
    """Lloyd's algorithm, by `kmeans`. Of `n_init` runs of k-means++, the one of least inertia is kept."""

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Literal["k-means++"] | ArrayLike = "k-means++",
        n_init: int | Literal["auto"] = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Seed = 0,
    ) -> None:
        self.n_clusters, self.init, self.n_init = n_clusters, init, n_init
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    def fit(self, X: Given, y: object = None) -> Self:
        """Find the centers, and each row's label."""
        x, first = source(self._table(X, fitting=True)), seed_of(self.random_state)
        runs = 1 if self.n_init == "auto" else arguments.integer(self.n_init, "n_init", 1)
        arguments.integer(self.n_clusters, "n_clusters", 1, x.shape[0], f", as n_samples={x.shape[0]}")
        fits = (
            kmeans(
                x,
                self.n_clusters,
                init=self.init,
                seed=first + run,
                tolerance=self.tol,
                max_iterations=self.max_iter,
            )
            for run in range(runs if isinstance(self.init, str) else 1)
        )
        best = min(fits, key=lambda fit: fit.inertia)
        self.cluster_centers_, self.labels_, self.inertia_ = best.centers, best.labels, best.inertia
        self.n_iter_, self._n_features_out = best.iterations, self.n_clusters
        return self

    def predict(self, X: Given) -> np.ndarray:
        """Each row's nearest center."""
        return self._assigned(X)[0]

    def score(self, X: Given, y: object = None) -> float:
        """Minus the sum of the rows' squared distances to their nearest centers."""
        return -self._assigned(X)[1]

    def transform(self, X: Given) -> Table:
        """Each row's distance to each center."""
        table = self._table(X)
        middle = self.cluster_centers_.mean(axis=0)  # distances keep their digits about it
        centers = self.cluster_centers_ - middle

        def distances(x: Table) -> Table:
            rows = x - middle
            squares = (rows * rows).sum(1, keepdims=True) - rows @ (2 * centers.T) + np.square(centers).sum(1)
            return np.sqrt(np.maximum(squares, 0))

        return self._mapped(table, distances)

    def _assigned(self, X: Given) -> tuple[np.ndarray, float]:
        return clusters.assign(arguments.table(source(self._table(X)), "KMeans"), self.cluster_centers_)
