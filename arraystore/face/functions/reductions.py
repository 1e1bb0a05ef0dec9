"""Reductions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from arraystore.face.expression import Arithmetic, Axes, Expression, elementwise, node_of
from arraystore.face.functions.table import Operand, Table
from arraystore.ops.dtypes import widened
from arraystore.ops.expressions import builders
from arraystore.ops.reductions import positions
from arraystore.ops.reductions.reducers import NanExtreme, nan_of


def _skipping_nan(kind: str, *names: str) -> Callable[..., Any]:
    """A NaN reduction, computed at once. `names` are its positional arguments after the array."""

    def function(*args: Any, **named: Any) -> Any:
        options = dict(zip(("a", *names), args, strict=False)) | named
        x, out = options.pop("a"), options.pop("out", None)
        if not isinstance(x, Arithmetic):
            return NotImplemented
        x = x.lazy()
        if x.dtype.kind in "biu" and options.keys() <= {"axis", "dtype", "ddof", "keepdims"}:
            result = getattr(x, kind)(**options).compute()
        elif x.dtype.kind in ("biuc" if kind in ("min", "max") else "biumM") or not x.size:
            return NotImplemented
        else:
            result = _SKIPPING[kind](_selected(x, options.pop("where", True)), **options)
        if out is None:
            return result
        out[...] = result
        return out

    return function


def _selected(x: Expression, where: Operand) -> Expression:
    return x if where is True else elementwise(np.where, where, x, nan_of(x.dtype)[()])


def _total(x: Expression, axis: Axes, keepdims: bool) -> Expression:
    """In double precision, whatever the values."""
    wide = np.result_type(widened(x.dtype), np.float64)
    return elementwise(_nan_as, x, 0).sum(axis, wide, keepdims=keepdims)


def _length(x: Expression, axis: Axes) -> int:
    return x.size if axis is None else math.prod(x.shape[a] for a in normalize_axis_tuple(axis, x.ndim))


def _count(x: Expression, axis: Axes, keepdims: bool) -> Expression:
    return _length(x, axis) - elementwise(np.isnan, x).sum(axis, keepdims=keepdims)


def _nan_as(values: np.ndarray, fill: float) -> np.ndarray:
    return np.where(np.isnan(values), values.dtype.type(fill), values)


def _nansum(
    x: Expression,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    initial: float = 0,
) -> Any:
    return (_total(x, axis, keepdims) + initial).astype(dtype or widened(x.dtype)).compute()


def _nanmean(x: Expression, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
    mean = _total(x, axis, keepdims) / _count(x, axis, keepdims)
    return mean.astype(dtype or widened(x.dtype)).compute()


def _nanvar(
    x: Expression,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    mean: Operand | None = None,
    correction: float | None = None,
    *,
    power: float = 1,
) -> Any:
    count = _count(x, axis, True)
    mean = _total(x, axis, True) / count if mean is None else mean
    # Zeros are counted apart, so that a sparse array stays sparse.
    zeros = _length(x, axis) - (x != 0).sum(axis, keepdims=True)
    squares = elementwise(_squared_distance, x, mean).sum(axis, keepdims=True) + zeros * np.abs(mean) ** 2
    freedom = count - (ddof if correction is None else correction)
    variance = elementwise(np.where, freedom > 0, squares / freedom, np.nan)
    result = (variance**power).astype(dtype or np.finfo(widened(x.dtype)).dtype).compute()
    return result if keepdims else result.squeeze(axis)[()]


def _squared_distance(values: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.where((values == 0) | np.isnan(values), 0, np.abs(values - mean) ** 2)


def _nanextreme(
    name: str, x: Expression, axis: Axes = None, keepdims: bool = False, initial: object = None
) -> Any:
    reducer = NanExtreme(name, x.dtype)
    found = Expression(builders.reduce(node_of(x), reducer, axis, keepdims)).compute()
    return found if initial is None else reducer.better(found, np.array(initial, x.dtype))


_SKIPPING: dict[str, Callable[..., Any]] = {
    "sum": _nansum,
    "mean": _nanmean,
    "var": _nanvar,
    "std": partial(_nanvar, power=0.5),
    "min": partial(_nanextreme, "min"),
    "max": partial(_nanextreme, "max"),
}

FUNCTIONS: Table = {
    **positions.FUNCTIONS,
    np.nansum: _skipping_nan("sum", "axis", "dtype", "out", "keepdims", "initial", "where"),
    np.nanmean: _skipping_nan("mean", "axis", "dtype", "out", "keepdims"),
    np.nanvar: _skipping_nan("var", "axis", "dtype", "out", "ddof", "keepdims"),
    np.nanstd: _skipping_nan("std", "axis", "dtype", "out", "ddof", "keepdims"),
    np.nanmin: _skipping_nan("min", "axis", "out", "keepdims", "initial", "where"),
    np.nanmax: _skipping_nan("max", "axis", "out", "keepdims", "initial", "where"),
}
