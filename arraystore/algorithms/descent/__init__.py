"""Stochastic gradient descent: `order` picks windows of rows, and `steps` takes a model through one."""

from arraystore.algorithms.descent.training import SGDResult, sgd

__all__ = ["SGDResult", "sgd"]
