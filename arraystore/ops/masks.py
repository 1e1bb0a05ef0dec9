"""Operands in memory as NumPy arrays. `np.asarray` alone would drop a mask and expose the values under it."""

import numpy as np

from arraystore.errors import UnsupportedError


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
    if isinstance(value, list | tuple):
        return any(_has_masked_cells(item) for item in value if not isinstance(item, int | float))
    return isinstance(value, np.ma.MaskedArray) and not value.dtype.names and np.ma.is_masked(value)
