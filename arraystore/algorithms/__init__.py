"""Solvers on stored arrays. Each stays on one version, keeps to the budget, and repeats exactly."""

__all__: list[str] = []
