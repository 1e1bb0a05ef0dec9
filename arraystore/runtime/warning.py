"""Warnings that point at the user's line, which is deeper for some calls than for others."""

import sys
import warnings

_SKIPPED = ("arraystore", "contextlib")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _SKIPPED:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
