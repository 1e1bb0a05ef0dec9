"""Sorting, searching, medians and quantiles."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from arraystore.face.expression import Arithmetic, Axes, Expression, node_of
from arraystore.face.functions.table import Operand, Table, in_memory, into, lazy
from arraystore.ops.expressions import shapes
from arraystore.ops.order import searching
from arraystore.ops.order.distinct import Distinct
from arraystore.ops.order.quantiles import Quantiles, quantiles
from arraystore.ops.order.sorting import Wanted, sorted_along
from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job


def _sort(
    wanted: Wanted,
    a: Arithmetic,
    axis: int | None = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: bool | None = None,
) -> Expression:
    node = node_of(a)
    np.sort(np.zeros(1, node.dtype), kind=kind, order=order, stable=stable)
    if wanted == "values" and (stable or (kind or "quick")[0].lower() in "sm"):
        wanted = "stable values"
    if axis is None or (wanted == "places" and not node.ndim):
        node = shapes.ravel(node)
    return Expression(sorted_along(node, normalize_axis_index(axis or 0, node.ndim), wanted))


def _operand(value: Operand) -> Any:
    return value.lazy() if isinstance(value, Arithmetic) else in_memory(value)


def _is_small(vector: Expression | np.ndarray) -> bool:
    return isinstance(vector, np.ndarray) or 8 * vector.size <= allowances.BLOCK()


def _asked(vector: Any, values: Any, dtype: np.dtype, question: searching.Question) -> Any:
    """An expression for stored values, and an array for those in memory."""
    if isinstance(values, np.ndarray):
        return searching.searched(vector._source(), values, dtype, question)[()]
    if _is_small(vector) or not values.size:
        own = in_memory(vector if values.size else vector[:0])
        return Expression(searching.Lookup(own, dtype, question).of(node_of(values)))
    node = node_of(values if values.ndim else values[None])
    found = Expression(searching.searched_lazily(node_of(vector), node, dtype, question))
    return found if values.ndim else found[0]


def _searchsorted(
    a: Operand, v: Operand, side: Literal["left", "right"] = "left", sorter: Operand | None = None
) -> Any:
    vector, values = _operand(a), _operand(v)
    np.searchsorted(np.zeros((0,) * vector.ndim, vector.dtype), np.zeros(0, values.dtype), side)
    if (dtype := np.result_type(vector.dtype, values.dtype)).kind in "OSUT":
        return NotImplemented
    if sorter is not None:
        if (order := _operand(sorter)).shape != vector.shape:
            raise InvalidError(
                f"a sorter of shape {order.shape} does not match a vector of shape {vector.shape}"
            )
        vector = np.take(lazy(vector), order)
    return _asked(vector, values, dtype, side)


def _digitize(x: Operand, bins: Operand, right: bool = False) -> Any:
    values, edges = _operand(x), in_memory(bins)
    np.digitize(np.zeros(0, values.dtype), edges)
    if isinstance(values, np.ndarray):
        return np.digitize(values, edges, right)
    side: Literal["left", "right"] = "left" if right else "right"
    if len(edges) and edges[0] > edges[-1]:
        return len(edges) - _searchsorted(edges[::-1], values, side)
    return _searchsorted(edges, values, side)


def _isin(
    element: Operand,
    test_elements: Operand,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Any:
    """`assume_unique` and `kind` only choose among NumPy's methods."""
    values, members = _operand(element), _operand(test_elements)
    np.isin(np.zeros(1, values.dtype), np.zeros(1, members.dtype), kind=kind)
    kinds = {values.dtype.kind, members.dtype.kind}
    if not members.size:
        members = np.zeros(0, values.dtype)
    elif kinds & set("OSUT") or (len(kinds) > 1 and "M" in kinds):
        return NotImplemented
    dtype = np.result_type(values.dtype, members.dtype)
    if kinds == {"i", "u"} and dtype.kind == "f":  # which would round them
        dtype, limits = values.dtype, np.iinfo(values.dtype)
        members = members[(members >= limits.min) & (members <= limits.max)].astype(dtype)
    if isinstance(values, np.ndarray):
        found = searching.occurring(values, lazy(members)._source(), dtype, Job.begin())
    elif isinstance(members, np.ndarray):
        found = _asked(np.unique(members), values, dtype, "isin")
    elif _is_small(members) or members.sparse:
        found = _asked(Distinct(members._source()).find(Job.begin()).values, values, dtype, "isin")
    else:
        found = _asked(_sort("values", members, None), values, dtype, "isin")
    return ~found if invert else found


def _flatnonzero(a: Arithmetic) -> np.ndarray:
    return searching.flat_nonzero(a._source(), Job.begin())


def _nonzero(a: Arithmetic) -> tuple[np.ndarray, ...]:
    np.nonzero(np.zeros((0,) * a.lazy().ndim))
    return tuple(searching.nonzero(a._source(), Job.begin()))


def _argwhere(a: Arithmetic) -> np.ndarray:
    return searching.nonzero(a._source(), Job.begin()).T[:, : a.lazy().ndim]


def _median(
    function: Callable[..., Any],
    a: Operand,
    axis: Axes = None,
    out: np.ndarray | None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Any:
    return _found(function, a, np.array(0.5), "median", False, axis, out, keepdims)


def _quantile(
    function: Callable[..., Any],
    a: Operand,
    q: Operand,
    axis: Axes = None,
    out: np.ndarray | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Operand | None = None,
) -> Any:
    if weights is not None:
        return NotImplemented
    q = in_memory(q) if isinstance(q, Arithmetic) else q
    shares = np.asarray(np.true_divide(q, 100) if "percentile" in function.__name__ else q)
    own = method
    if shares.dtype.kind in "biu":  # 0 and 1, which NumPy's default does not interpolate
        shares, own = shares.astype(float), "lower" if method == "linear" else method
    bound = partial(function, q=q, method=method)
    return _found(bound, a, shares, own, type(q) in (int, float), axis, out, keepdims)


def _found(
    function: Callable[..., Any],
    a: Operand,
    q: np.ndarray,
    method: str,
    weak: bool,
    axis: Axes,
    out: np.ndarray | None,
    keepdims: bool,
) -> Any:
    """`function` is NumPy's, which judges the arguments. A stored array is never overwritten."""
    if not isinstance(a, Arithmetic):
        return function(a, axis=axis, out=out, keepdims=keepdims)
    x = a.lazy()
    if not x.size:
        return function(np.empty(x.shape, x.dtype), axis=axis, out=out, keepdims=keepdims)
    axes = sorted(range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim))
    skipna = getattr(function, "func", function).__name__.startswith("nan")
    rule = Quantiles(q.ravel(), method, skipna, weak, function(np.zeros(1, x.dtype)).dtype)
    shape = [1 if own in axes else n for own, n in enumerate(x.shape) if keepdims or own not in axes]
    found = quantiles(x._source(), axes, rule, Job.begin()).reshape((*q.shape, *shape))
    return into(out, found[()])


FUNCTIONS: Table = {
    np.sort: partial(_sort, "values"),
    np.argsort: partial(_sort, "places"),
    np.searchsorted: _searchsorted,
    np.digitize: _digitize,
    np.isin: _isin,
    np.nonzero: _nonzero,
    np.flatnonzero: _flatnonzero,
    np.argwhere: _argwhere,
    **{each: partial(_median, each) for each in (np.median, np.nanmedian)},
    **{
        each: partial(_quantile, each)
        for each in (np.quantile, np.nanquantile, np.percentile, np.nanpercentile)
    },
}
