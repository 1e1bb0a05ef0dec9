"""A ufunc's methods, and its `out=` and `where=`, which is also how `x *= 2` arrives."""

from typing import Any

import numpy as np

from arraystore.face.expression import Arithmetic, elementwise, refuse_out
from arraystore.face.functions.running import accumulate
from arraystore.face.functions.table import into, lazy
from arraystore.runtime.errors import InvalidError, UnsupportedError

_REDUCING: dict[np.ufunc, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.fmin: np.nanmin,
    np.fmax: np.nanmax,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


def apply(ufunc: np.ufunc, method: str, inputs: tuple, options: dict[str, Any]) -> Any:
    (out, *more), dtype = options.pop("out", (None,)), options.pop("dtype", None)
    typed = {} if dtype is None else {"dtype": dtype}
    if method == "reduce" and ufunc in _REDUCING and (ufunc in (np.add, np.multiply) or dtype is None):
        return _REDUCING[ufunc](inputs[0], **{"axis": 0} | options, **typed, out=out)
    if method == "accumulate" and options.keys() <= {"axis"} and lazy(inputs[0]).ndim:
        return accumulate(ufunc, inputs[0], options.get("axis", 0), dtype, out)
    if method == "outer" and not options and not more:
        left, right = map(lazy, inputs)
        return into(out, ufunc(left[(..., *[None] * right.ndim)], right, **typed))
    if method == "__call__" and out is not None and not more and options.keys() <= {"where", "casting"}:
        return _into(out, ufunc, inputs, typed, **options)
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    raise UnsupportedError(
        f"np.{name}({', '.join([*options, *typed])}) is not supported; use it on x[a:b] or x[...]"
    )


def _into(
    out: Any, ufunc: np.ufunc, inputs: tuple, typed: dict[str, Any], where: Any = True, **casting: Any
) -> Any:
    if not isinstance(out, Arithmetic | np.ndarray):
        refuse_out(out)
    operands = [each if np.isscalar(each) else lazy(each) for each in inputs]
    if not ufunc.signature:  # NumPy judges the cast
        empty = [np.empty(0, each.dtype) if isinstance(each, Arithmetic) else each for each in operands]
        ufunc(*empty, out=np.empty(0, out.dtype), **typed, **casting)
    result = ufunc(*operands, **typed)
    result = lazy(result).astype(out.dtype, casting=casting.get("casting", "same_kind"))
    if np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise InvalidError(f"a result of shape {result.shape} does not fit an output of shape {out.shape}")
    if where is not True:
        result = elementwise(np.where, where, result, out)
    return into(out, result if result.shape == out.shape else np.broadcast_to(result, out.shape))
