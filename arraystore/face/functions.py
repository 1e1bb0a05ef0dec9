"""The NumPy functions that take stored arrays and expressions without loading them.

An entry of `FUNCTIONS` takes the arguments of NumPy's function. If it returns NotImplemented, NumPy's own code runs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from arraystore.engine.graph.nodes import Constant, Node
from arraystore.engine.plan import shape_of
from arraystore.face.expression import Arithmetic, Axes, Expression, elementwise, node_of, refuse_out
from arraystore.ops.dtypes import widened
from arraystore.ops.expressions import builders, equality
from arraystore.ops.reductions import positions
from arraystore.ops.reductions.reducers import NanExtreme, nan_of
from arraystore.read.indexing.masks import unmasked
from arraystore.runtime import allowances
from arraystore.runtime.errors import Error

Operand = Arithmetic | ArrayLike


def _dot(a: Any, b: Any, out: np.ndarray | None = None) -> Any:
    return np.matmul(a, b) if out is None and {np.ndim(a), np.ndim(b)} <= {1, 2} else NotImplemented


def _where(*operands: Operand) -> Any:
    return elementwise(np.where, *operands) if len(operands) == 3 else NotImplemented


def _clip(*operands: Any, **options: object) -> Any:
    if len(operands) != 3 or options:
        return NotImplemented
    return Expression(node_of(operands[0])).clip(*operands[1:])


def _with_scalars(function: Callable[..., np.ndarray], *args: Any, **options: Any) -> Any:
    if not all(map(np.isscalar, [*args[1:], *options.values()])):
        return NotImplemented
    if function is np.nan_to_num and (args[1:] or "copy" in options):
        refuse_out(args[0])
    return elementwise(function, *args, **options)


def _loading(function: Callable[..., np.ndarray], a: Operand, *args: object, **options: object) -> Any:
    """NumPy's code would call a stored array's lazy `transpose`, but these functions give its values."""
    return NotImplemented if isinstance(a, Expression) else function(np.asarray(a), *args, **options)


def _full_like(
    a: Arithmetic, fill_value: ArrayLike, dtype: DTypeLike | None = None, *more: object, **options: object
) -> Any:
    """An expression, where NumPy could not load `a`. xarray asks for one when it compares integers."""
    like = a.lazy()
    loadable = like.nbytes <= allowances.INDIVISIBLE() and not (isinstance(a, Expression) and a.sparse)
    if more or options or loadable:
        return NotImplemented
    values = np.broadcast_to(np.array(fill_value, like.dtype if dtype is None else dtype), like.shape)
    return Expression(builders.constant(values))


def _array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> bool:
    a, b = _compared(a1), _compared(a2)
    return a is not None and b is not None and shape_of(a) == shape_of(b) and equality.equal(a, b, equal_nan)


def _array_equiv(a1: Operand, a2: Operand) -> bool:
    a, b = _compared(a1), _compared(a2)
    if a is None or b is None:
        return False
    fit = all(m == n or 1 in (m, n) for m, n in zip(shape_of(a)[::-1], shape_of(b)[::-1], strict=False))
    return fit and equality.equal(a, b, False)


def _compared(value: object) -> Node | None:
    """None if it is no array, such as a ragged list. The answer comes at once, so values in memory need no copy."""
    if isinstance(value, Arithmetic) or hasattr(value, "tocoo"):
        return node_of(value)
    try:
        return Constant(unmasked(value))
    except Error:
        raise
    except ValueError:
        return None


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

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.dot: _dot,
    np.where: _where,
    np.clip: _clip,
    np.round: partial(_with_scalars, np.round),
    np.around: partial(_with_scalars, np.round),
    np.nan_to_num: partial(_with_scalars, np.nan_to_num),
    **{function: partial(_loading, function) for function in (np.transpose, np.moveaxis, np.rollaxis)},
    np.full_like: _full_like,
    np.array_equal: _array_equal,
    np.array_equiv: _array_equiv,
    **positions.FUNCTIONS,
    np.nansum: _skipping_nan("sum", "axis", "dtype", "out", "keepdims", "initial", "where"),
    np.nanmean: _skipping_nan("mean", "axis", "dtype", "out", "keepdims"),
    np.nanvar: _skipping_nan("var", "axis", "dtype", "out", "ddof", "keepdims"),
    np.nanstd: _skipping_nan("std", "axis", "dtype", "out", "ddof", "keepdims"),
    np.nanmin: _skipping_nan("min", "axis", "out", "keepdims", "initial", "where"),
    np.nanmax: _skipping_nan("max", "axis", "out", "keepdims", "initial", "where"),
}
