"""The callback of long work."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # called with the amount done and the total
