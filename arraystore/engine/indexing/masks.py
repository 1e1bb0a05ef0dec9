"""Masked values on their way into a store. `np.asarray` alone would drop the mask and keep what lies under it."""

import sys
from typing import Any

import numpy as np

from arraystore.errors import UnsupportedError


def filled(value: Any, dtype: np.dtype | None = None) -> Any:
    """`value` with NaN in its masked cells, if it has any. `dtype` is the one that it will be stored as."""
    masks = sys.modules.get("numpy.ma")  # nothing is masked until that has been imported
    if masks is None:
        return value
    if isinstance(value, list | tuple):
        nested = any(issubclass(kind, list | tuple | masks.MaskedArray) for kind in set(map(type, value)))
        return [filled(item, dtype) for item in value] if nested else value
    if not isinstance(value, masks.MaskedArray):
        return value
    if value.dtype.names or not masks.is_masked(value):
        return masks.getdata(value)
    for each in (value.dtype, value.dtype if dtype is None else dtype):
        if not _has_nan(each):
            raise UnsupportedError(
                f"the values have masked cells, and {each} has no NaN to stand for them; store them as floats "
                "in a float array, choose a value with .filled(value), or store the mask beside them"
            )
    return value.filled(np.nan)


def _has_nan(dtype: np.dtype) -> bool:
    is_float = dtype.kind == "c" or "float" in dtype.name
    return is_float and bool(np.isnan(np.array(np.nan).astype(dtype)))  # some small floats have none
