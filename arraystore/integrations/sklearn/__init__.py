"""scikit-learn's estimators, over the solvers. Users import them from `arraystore.sklearn`."""

from arraystore.runtime.exports import optional_import

with optional_import("arraystore.sklearn needs scikit-learn", "sklearn", "sklearn"):
    import sklearn  # noqa: F401

from arraystore.integrations.sklearn.linear import LogisticRegression, Ridge
from arraystore.integrations.sklearn.transformers import PCA, KMeans, StandardScaler

__all__ = ["PCA", "KMeans", "LogisticRegression", "Ridge", "StandardScaler"]
