"""Masked values for a store or an operator. `np.asarray` alone would drop the mask and keep what lies under it."""

import sys
from typing import Any

import numpy as np

from arraystore.runtime.errors import UnsupportedError


def filled(value: Any, dtype: np.dtype | None = None) -> Any:
    """`value` with NaN in its masked cells, if it has any. `dtype` is the one that it will be stored as."""
    if not _has_masked_cells(value):
        return value
    if isinstance(value, list | tuple):
        return [filled(item, dtype) for item in value]
    for each in (value.dtype, value.dtype if dtype is None else dtype):
        if not _has_nan(each):
            raise UnsupportedError(
                f"the values have masked cells, and {each} has no NaN to stand for them; store them as floats "
                "in a float array, choose a value with .filled(value), or store the mask beside them"
            )
    return value.filled(np.nan)


def unmasked(value: object) -> np.ndarray:
    """`np.asarray(value)`, unless that has masked cells. A netCDF4 variable shows its mask only once converted."""
    if type(value) is np.ndarray:
        return value
    array = np.asanyarray(value)
    if _has_masked_cells(array) or _has_masked_cells(value):
        raise UnsupportedError(
            "an operand has masked cells, which would count as the values under the mask; give it as a "
            "plain array, such as operand.filled(np.nan) or operand.filled(0)"
        )
    return np.asarray(array)


def _has_masked_cells(value: object) -> bool:
    # Nothing is masked until numpy.ma has been imported, and importing it here could race with a fork.
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    if masked is None:
        return False
    if isinstance(value, list | tuple):
        nested = any(issubclass(kind, list | tuple | masked) for kind in set(map(type, value)))
        return nested and any(map(_has_masked_cells, value))
    return isinstance(value, masked) and not value.dtype.names and bool(value.mask.any())


def _has_nan(dtype: np.dtype) -> bool:
    is_float = dtype.kind == "c" or "float" in dtype.name
    return is_float and bool(np.isnan(np.array(np.nan).astype(dtype)))  # some small floats have none
