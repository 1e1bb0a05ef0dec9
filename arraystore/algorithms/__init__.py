"""Solvers on stored arrays. Each stays on one version, keeps to the budget and, but for lock-free SGD, repeats."""

from arraystore.algorithms.clusters import KMeansResult, kmeans
from arraystore.algorithms.components import PCAResult, pca
from arraystore.algorithms.decomposition import CPResult, cp_als
from arraystore.algorithms.descent import SGDResult, sgd
from arraystore.algorithms.regression import LinregResult, linreg_cg

__all__ = [
    "CPResult",
    "KMeansResult",
    "LinregResult",
    "PCAResult",
    "SGDResult",
    "cp_als",
    "kmeans",
    "linreg_cg",
    "pca",
    "sgd",
]
