"""The reducers, by NumPy's names."""

import numpy as np
from numpy.typing import DTypeLike

from arraystore.ops.dtypes import widened
from arraystore.ops.reductions.products import Prod
from arraystore.ops.reductions.reducers import Extreme, Moments, NanExtreme, Reducer, Sum
from arraystore.ops.reductions.skipping import Skipping
from arraystore.runtime.errors import UnsupportedError


def reducer_of(name: str, values: np.dtype, asked: DTypeLike | None = None, ddof: float = 0) -> Reducer:
    """NumPy's function of that name, except that floats narrower than float32 are summed as float32.

    `nanprod` is a `prod` of values whose NaN have been made 1.
    """
    cell = np.zeros(1, values)  # on which NumPy judges the arguments, and names the result's dtype
    skips, name = name.startswith("nan") and values.kind not in "biu", name.removeprefix("nan")
    if name == "prod":
        return Prod(np.prod(cell, dtype=asked).dtype)
    if name in ("min", "max", "any", "all"):
        return NanExtreme(name, values) if skips else Extreme(name, getattr(np, name)(cell).dtype)
    spread = name in ("var", "std")
    if values.kind == "M" or (values.kind == "m" and spread):
        raise UnsupportedError(f"{name} cannot be taken of {values} values; convert them with astype")
    if asked is not None:
        asked = np.dtype(asked)
        loses_part = values.kind == "c" and asked.kind != "c"
        if asked.kind in "OSUT" or asked.names or (spread and (asked.kind in "biu" or loses_part)):
            raise UnsupportedError(
                f"a {name} of {values} values cannot be taken as {asked}; leave out dtype="
            )
    elif values.kind not in "bium" and widened(values) != values:
        asked = widened(values)
    dtype = getattr(np, name)(cell, dtype=asked).dtype
    plain = Moments(name, dtype, values, ddof) if spread else Sum(name, dtype)
    return Skipping(plain) if skips and values.kind != "m" else plain
