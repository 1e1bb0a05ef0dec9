"""scikit-learn estimators that run on stored arrays. This module imports scikit-learn; `arraystore` does not."""

from arraystore.integrations.sklearn import PCA, KMeans, LogisticRegression, Ridge, StandardScaler

__all__ = ["PCA", "KMeans", "LogisticRegression", "Ridge", "StandardScaler"]
