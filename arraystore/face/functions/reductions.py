"""Reductions."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from arraystore.engine.graph.nodes import streamed
from arraystore.engine.graph.overlaps import Windows
from arraystore.face.expression import Arithmetic, Expression, elementwise, node_of, settled
from arraystore.face.functions.table import Operand, Table, into, lazy
from arraystore.face.methods import Axes
from arraystore.ops.expressions import zeros
from arraystore.ops.reductions.calls import checked_axes
from arraystore.ops.reductions.named import reducer_of
from arraystore.ops.reductions.positions import Position
from arraystore.ops.reductions.skipping import nan_as
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.progress import Progress

_IDENTITIES = {"sum": 0, "prod": 1, "any": 0, "all": 1}
_JOINS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "nanmin": np.fmin,
    "nanmax": np.fmax,
}


def reduction(
    name: str,
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
    progress: Progress | None = None,
    ddof: float = 0,
    where: Any = True,
    initial: Any = None,
    mean: Any = None,
) -> Any:
    """Any of them, with all of NumPy's keywords. Those that skip NaN are computed at once even for an expression."""
    if where is not True and (where := lazy(where)).dtype != bool:
        raise UnsupportedError(f"where= takes booleans, not {where.dtype}")
    x = lazy(a)
    if where is not True and np.broadcast_shapes(where.shape, x.shape) != x.shape:
        raise InvalidError(f"where= of shape {where.shape} does not fit an array of shape {x.shape}")
    if name.removeprefix("nan") in ("mean", "var", "std") and (where is not True or mean is not None):
        found = _moments(name, x, axis, dtype, keepdims, ddof, where, mean)
    else:
        found = _joined(name, x, axis, dtype, keepdims, ddof, where, initial)
    waits = not name.startswith("nan") or _takes_windows(x)
    return into(out, settled(found, a, waits=waits, progress=progress))


def _takes_windows(x: Expression) -> bool:
    """A reduction of windows is about as large as their array, so it always waits."""
    return any(isinstance(node, Windows) for node in streamed([node_of(x)]))


def _joined(
    name: str,
    x: Expression,
    axis: Axes,
    dtype: DTypeLike | None,
    keepdims: bool,
    ddof: float,
    where: Any,
    initial: Any,
) -> Expression:
    """What `where` leaves out becomes a value that changes nothing, and `initial` joins at the end."""
    if name == "nanprod":
        name, x = "prod", elementwise(nan_as, x, 1)
    make, base = partial(reducer_of, name, asked=dtype, ddof=ddof), name.removeprefix("nan")
    if initial is not None:
        initial = np.array(initial, make(x.dtype).dtype)[()]
    neutral = _IDENTITIES.get(base, initial)
    if where is not True:
        if neutral is None:
            raise InvalidError(
                f"reduction operation {name!r} does not have an identity, so where= needs initial="
            )
        x = _with_zeros(x) if neutral else x
        x = elementwise(np.where, where, x, np.array(neutral).astype(x.dtype))
    if initial is not None and not _length(x, axis):
        return lazy(np.full(np.empty(x.shape, bool).any(axis, keepdims=keepdims).shape, initial))
    found = x._reduced(make, axis, keepdims)
    return found if initial is None else elementwise(_JOINS.get(name) or _JOINS[base], found, initial)


def _moments(
    name: str,
    x: Expression,
    axis: Axes,
    dtype: DTypeLike | None,
    keepdims: bool,
    ddof: float,
    where: Any,
    mean: Any,
) -> Expression:
    """Means and spreads of some of the cells, or about a given mean, as sums in double precision."""
    result = reducer_of(name, x.dtype, dtype, ddof).dtype
    wide = None if x.dtype.kind == "m" else np.dtype(complex if x.dtype.kind == "c" else float)
    if name.startswith("nan"):
        where = elementwise(_is_known, _with_zeros(x), where)
    count = _length(x, axis) if where is True else np.broadcast_to(where, x.shape).sum(axis, keepdims=True)
    if mean is None:
        mean = elementwise(np.where, where, x, np.zeros((), x.dtype)).sum(axis, wide, keepdims=True) / count
    if not name.endswith("mean"):
        squares = elementwise(_squared_distance, _with_zeros(x), mean, where).sum(axis, keepdims=True)
        mean = elementwise(_spread, squares, count - ddof, name=name)
    return (mean if keepdims else np.squeeze(mean, checked_axes(axis, x.ndim))).astype(result)


def _with_zeros(x: Expression) -> Expression:
    return Expression(zeros.with_zeros(node_of(x)))


def _is_known(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    return np.asarray((values == values) & where)


def _squared_distance(values: np.ndarray, mean: np.ndarray, where: np.ndarray) -> np.ndarray:
    gaps = np.subtract(values, mean, dtype=np.result_type(values, mean, float))
    return np.where(where, (gaps * gaps.conj()).real, 0)


def _spread(squares: np.ndarray, freedom: np.ndarray, name: str) -> np.ndarray:
    variance = np.where((freedom <= 0) & name.startswith("nan"), np.nan, squares / np.maximum(freedom, 0))
    return np.sqrt(variance) if name.endswith("std") else variance


def _length(x: Expression, axis: Axes) -> int:
    return math.prod(x.shape[a] for a in checked_axes(axis, x.ndim))


def _entry(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    def entry(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        given = {name: value for name, value in given.items() if value is not np._NoValue}
        if "correction" in given:
            if given.get("ddof"):
                raise InvalidError("ddof and correction can't be provided simultaneously")
            given["ddof"] = given.pop("correction")
        a, name = given.pop("a"), {"amin": "min", "amax": "max"}.get(function.__name__, function.__name__)
        is_method = isinstance(a, Arithmetic) and not name.startswith("nan")
        return getattr(a, name)(**given) if is_method else reduction(name, a, **given)

    return entry


def _position(
    name: str, a: Operand, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Any:
    """Computed at once, even for an expression, since a position is mostly wanted as an index."""
    if isinstance(axis, tuple):
        raise UnsupportedError(f"{name} takes one axis or None, not {axis}")
    found = (a if isinstance(a, Arithmetic) else lazy(a))._reduced(partial(Position, name), axis, keepdims)
    return into(out, found.compute() if isinstance(found, Expression) else found)


def _ptp(a: Arithmetic, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
    x = lazy(a)
    return into(out, settled(x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims), a, waits=True))


def _count_nonzero(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return settled(lazy(a).astype(bool).sum(axis, np.intp, keepdims=keepdims), a)


def _average(
    a: Operand,
    axis: Axes = None,
    weights: Operand | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    x = lazy(a)
    if weights is None:
        mean = x.mean(axis, keepdims=keepdims)
        total = mean.dtype.type(_length(x, axis))
    else:
        w, axes = lazy(weights), range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
        if w.shape != x.shape:
            if axis is None or w.shape != tuple(x.shape[a] for a in axes):
                error = UnsupportedError if axis is None else InvalidError
                raise error(
                    f"weights of shape {w.shape} do not fit axis={axis} of an array of shape {x.shape}"
                )
            w = w.transpose(np.argsort(axes).tolist())[
                tuple(slice(None) if a in axes else None for a in range(x.ndim))
            ]
        dtype = np.result_type(x.dtype, w.dtype, *[float] * (x.dtype.kind in "biu"))
        total = w.sum(axis, dtype, keepdims=keepdims).compute()
        if np.any(total == 0):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        mean = np.multiply(x, w, dtype=dtype).sum(axis, dtype, keepdims=keepdims) / total
    found = settled(mean, a)
    return (found, np.broadcast_to(total, found.shape).copy()[()]) if returned else found


def _trace(
    a: Operand,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Any:
    return into(out, settled(np.diagonal(lazy(a), offset, axis1, axis2).sum(-1, dtype), a))


_NAMES = "sum", "prod", "mean", "var", "std", "min", "max"

FUNCTIONS: Table = {
    **{f: _entry(f) for name in _NAMES for f in (getattr(np, name), getattr(np, f"nan{name}"))},
    **{function: _entry(function) for function in (np.amin, np.amax, np.any, np.all)},
    **{f: partial(_position, f.__name__) for f in (np.argmax, np.argmin, np.nanargmax, np.nanargmin)},
    np.average: _average,
    np.count_nonzero: _count_nonzero,
    np.linalg.trace: lambda x, /, *, offset=0, dtype=None: _trace(x, offset, -2, -1, dtype),
    np.ptp: _ptp,
    np.trace: _trace,
}
