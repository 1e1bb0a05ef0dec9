"""Checks of the two kinds of option that every room takes: flags and progress callbacks."""

import numpy as np

from arraystore.runtime.errors import UnsupportedError


def check_flag(value: object, name: str) -> bool:
    """Truthiness will not do: "no" is true."""
    if not isinstance(value, bool | np.bool_):
        raise UnsupportedError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_progress(value: object) -> None:
    if value is not None and not callable(value):
        raise UnsupportedError(f"progress must be a function of (done, total), not {value!r}")
