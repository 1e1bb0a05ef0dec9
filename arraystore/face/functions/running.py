"""Running and windowed work."""

from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from arraystore.engine.graph.nodes import shared
from arraystore.engine.graph.overlaps import Windows
from arraystore.face.expression import Axes, Expression, elementwise
from arraystore.face.functions.table import Operand, Table, dense_node, in_memory, into, lazy
from arraystore.ops.expressions.running import Running
from arraystore.ops.reductions.skipping import nan_as
from arraystore.runtime.errors import InvalidError


def accumulate(
    ufunc: np.ufunc, a: Operand, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None
) -> Any:
    x = lazy(a)
    x = x.ravel() if axis is None or not x.ndim else x
    axis, node = normalize_axis_index(axis or 0, x.ndim), dense_node(x)
    own = ufunc.accumulate(np.zeros(1, x.dtype), dtype=dtype).dtype
    return into(
        out, Expression(shared((Running, node, ufunc, axis, own), lambda: Running(node, ufunc, axis, own)))
    )


def _skipping(ufunc: np.ufunc, a: Operand, *arguments: Any, **options: Any) -> Any:
    return accumulate(ufunc, elementwise(nan_as, lazy(a), ufunc.identity), *arguments, **options)


def _cumulative(
    ufunc: np.ufunc,
    x: Operand,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    include_initial: bool = False,
) -> Any:
    if axis is None and lazy(x).ndim > 1:
        raise InvalidError("an array of more than one axis needs axis=")
    found = accumulate(ufunc, x, axis, dtype)
    return into(
        out, _beside(found, axis or 0, found.dtype.type(ufunc.identity), None) if include_initial else found
    )


def _beside(x: Expression, axis: int, before: Any, after: Any) -> Expression:
    edge = [1 if a == axis % x.ndim else n for a, n in enumerate(x.shape)]
    parts: list[Any] = [
        np.broadcast_to(each, edge) if not np.ndim(each) else each
        for each in (before, x, after)
        if each is not None
    ]
    return lazy(np.concatenate(parts, axis)) if len(parts) > 1 else x


def _diff(
    a: Operand, n: int = 1, axis: int = -1, prepend: Operand | None = None, append: Operand | None = None
) -> Expression:
    x = lazy(a)
    np.diff(np.zeros((1,) * x.ndim, x.dtype), n, axis)  # NumPy judges them
    if not n:
        return x
    x, others = _beside(x, axis, prepend, append), [slice(None)] * (axis % x.ndim)
    # Every term is a slice of `x` itself. Slices of differences would read a sparse array 2**n times.
    n = min(n, max(x.shape[axis], 1))
    terms = [x[(*others, slice(start, start - n or None))] for start in range(n + 1)]
    while len(terms) > 1:
        terms = [b != a if a.dtype == bool else b - a for a, b in pairwise(terms)]
    return terms[0]


def _gradient(f: Operand, *spacings: Any, axis: Axes = None, edge_order: Literal[1, 2] = 1) -> Any:
    x, given = lazy(f), [each if np.isscalar(each) else in_memory(each) for each in spacings]
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if x.dtype.kind not in "iufc" or not axes:
        return NotImplemented
    stand_ins: list[Any] = [np.arange(3) if np.ndim(each) == 1 else each for each in given]
    np.gradient(np.zeros((3,) * x.ndim), *stand_ins, axis=axis, edge_order=edge_order)  # NumPy judges them
    x = x.astype(float) if x.dtype.kind in "iu" else x
    steps = given if len(given) == len(axes) else (given or [1.0]) * len(axes)
    found = tuple(_slopes(x, own, step, edge_order) for own, step in zip(axes, steps, strict=True))
    return found[0] if len(found) == 1 else found


def _slopes(x: Expression, axis: int, step: Any, order: int) -> Expression:
    """`step` is a distance, or else the coordinates along the axis."""
    n, others = x.shape[axis], [slice(None)] * axis
    if n <= order or np.shape(step) not in ((), (n,)):
        raise InvalidError(
            f"a gradient takes at least {order + 1} values along axis {axis}, and a coordinate for each"
        )
    if np.ndim(step):
        step = step.astype(float) if step.dtype.kind in "iu" else step
        gaps = np.diff(step)
        step = gaps[0] if (gaps == gaps[0]).all() else step
    low, middle, high = (x[(*others, slice(start, n - 2 + start))] for start in range(3))
    if np.ndim(step):
        a, b = (own.reshape(-1, *[1] * (x.ndim - axis - 1)) for own in (gaps[:-1], gaps[1:]))
        inner = -b / (a * (a + b)) * low + (b - a) / (a * b) * middle + a / (b * (a + b)) * high
    else:
        inner = (high - low) / (2.0 * step)

    def end(first: int, which: int) -> Expression:
        rows = (x[(*others, slice(i, i + 1))] for i in range(first, first + order + 1))
        spacing = (
            tuple(step[first : first + order + 1].tolist()) if np.ndim(step) else np.asarray(step).item()
        )
        return elementwise(_at_end, *rows, spacing=spacing, which=which)

    parts: list[Any] = [end(0, 0), inner.astype(x.dtype), end(n - order - 1, -1)]
    return lazy(np.concatenate(parts, axis))


def _at_end(*rows: np.ndarray, spacing: float | tuple[float, ...], which: int) -> np.ndarray:
    return np.asarray(np.gradient(np.stack(rows), spacing, axis=0, edge_order=2 if rows[2:] else 1)[which])


def _windows(
    x: Operand, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    if writeable:
        raise InvalidError("the windows of a stored array or an expression cannot be writeable")
    own = lazy(x)
    np.lib.stride_tricks.sliding_window_view(np.broadcast_to(False, own.shape), window_shape, axis)
    axes = range(own.ndim) if axis is None else normalize_axis_tuple(axis, own.ndim, allow_duplicate=True)
    node = dense_node(own)
    for along, width in zip(axes, np.atleast_1d(window_shape).tolist(), strict=True):
        node = shared((Windows, node, along, width), partial(Windows, node, along, width))
    return Expression(node)


FUNCTIONS: Table = {
    np.cumprod: partial(accumulate, np.multiply),
    np.cumsum: partial(accumulate, np.add),
    np.cumulative_prod: partial(_cumulative, np.multiply),
    np.cumulative_sum: partial(_cumulative, np.add),
    np.diff: _diff,
    np.gradient: _gradient,
    np.lib.stride_tricks.sliding_window_view: _windows,
    np.nancumprod: partial(_skipping, np.multiply),
    np.nancumsum: partial(_skipping, np.add),
}
