"""The scan engine, and the operators that run on it."""

__all__: list[str] = []
