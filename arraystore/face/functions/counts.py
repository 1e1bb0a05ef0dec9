"""Histograms and distinct values."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from arraystore.face.expression import Arithmetic, Expression, compute, node_of
from arraystore.face.functions.table import Operand, Table, in_memory, lazy
from arraystore.ops.expressions import shapes, zeros
from arraystore.ops.order import counting, searching
from arraystore.ops.order.distinct import Distinct, Found
from arraystore.ops.order.keys import has_nan
from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job

Range = tuple[float, float] | None


def _weights(x: Expression, weights: Operand | None) -> Expression | None:
    own = None if weights is None else lazy(weights)
    if own is not None and own.shape != x.shape:
        raise InvalidError(f"weights of shape {own.shape} do not match values of shape {x.shape}")
    return own


def _tally(
    x: Expression, binning: counting.Binning, bins: int | None, weights: Expression | None
) -> np.ndarray:
    if weights is None:
        return counting.tally(x._source(), binning, bins, None, Job.begin())
    if not x.ndim:
        x, weights = x[None], weights[None]
    dense = Expression(zeros.with_zeros(node_of(x)))
    return counting.tally(dense._source(), binning, bins, weights._source(), Job.begin())


def _ends(x: Expression) -> np.ndarray:
    """The least and the greatest value, if there are any."""
    return np.array(compute(x.min(), x.max()) if x.size else (), x.dtype)


def _bincount(x: Operand, /, weights: Operand | None = None, minlength: int = 0) -> np.ndarray:
    values = lazy(x)
    own = _weights(values, weights)
    cell = np.zeros((1,) * values.ndim, values.dtype)
    np.bincount(cell, None if own is None else np.zeros(1, own.dtype), minlength)
    found = _tally(values, counting.as_bins, None, None if own is None else own.astype(float))
    return np.pad(found, (0, minlength - len(found))) if minlength > len(found) else found


def _histogram_bin_edges(
    a: Operand, bins: Operand | str = 10, range: Range = None, weights: Operand | None = None
) -> Any:
    x, bins = lazy(a), in_memory(bins) if isinstance(bins, Arithmetic) else bins
    if x.dtype.kind == "c" or (isinstance(bins, str) and bins == "stone"):
        return NotImplemented
    _weights(x, weights)
    ends = _ends(x) if range is None and not np.ndim(bins) else np.zeros(0, x.dtype)
    if isinstance(bins, str):
        np.histogram_bin_edges(ends[:0], bins, range, None if weights is None else np.zeros(0))
        first, last = np.histogram_bin_edges(ends, 1, range).tolist()
        x = x.astype(np.uint8) if x.dtype == bool else x
        width = _bin_width(x if range is None else x[(x >= first) & (x <= last)], bins)
        width = max(width, 1) if width and x.dtype.kind in "iu" else width
        first, last = (first, last) if range is not None or ends.dtype.kind != "f" or not width else ends
        bins = math.ceil((last - first) / width) if width else 1
    return np.histogram_bin_edges(ends, bins, range)


def _bin_width(x: Expression, rule: str) -> Any:
    """NumPy's rules, by name."""
    if not (n := x.size):
        return 0
    if rule == "scott":
        return (24 * np.pi**0.5 / n) ** (1 / 3) * x.std().compute()
    low, high = _ends(x)
    spread = int(high) - int(low) if x.dtype.kind in "iu" else high - low
    widths = {
        "sqrt": spread / np.sqrt(n),
        "sturges": spread / (np.log2(n) + 1),
        "rice": spread / (2 * n ** (1 / 3)),
    }
    if rule in widths:
        return widths[rule]
    if rule == "doane":
        if n <= 2 or not spread:
            return 0
        skew = (((x - x.mean()) / x.std()) ** 3).mean().compute()
        usual = np.sqrt(6 * (n - 2) / (n + 1) / (n + 3))
        return spread / (1 + np.log2(n) + np.log2(1 + abs(skew) / usual))
    width = 2 * np.subtract(*np.percentile(x, [75, 25])) * n ** (-1 / 3)
    return width if rule == "fd" else min(max(width, widths["sqrt"] / 2), widths["sturges"])


def _histogram(
    a: Operand,
    bins: Operand | str = 10,
    range: Range = None,
    density: bool | None = None,
    weights: Operand | None = None,
) -> Any:
    x = lazy(a)
    own = _weights(x, weights)
    if (edges := _histogram_bin_edges(x, bins, range, own)) is NotImplemented:
        return edges
    counts = np.zeros(0, np.intp)
    if len(edges):
        counts = _tally(x, counting.between(edges, x.dtype), len(edges) + 1, own)[1:-1]
    counts = counts if own is None else counts.astype(own.dtype)
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


def _unique(
    ar: Arithmetic,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The values are always sorted, which `sorted=False` allows too."""
    x, job, wanted = ar.lazy(), Job.begin(), (True, return_index, return_inverse, return_counts)
    axis = None if axis is None else normalize_axis_index(axis, x.ndim)
    if not x.size:
        return np.unique(np.empty(x.shape, x.dtype), *wanted[1:], axis)  # type: ignore[call-overload]
    if (rows := axis is not None and x.ndim > 1) or x.dtype.kind == "c":
        table = Expression(shapes.moveaxis(node_of(x), [axis], 0)) if axis else x
        table = Expression(zeros.with_zeros(node_of(table))) if return_index or return_inverse else table
        distinct = Distinct(table._source(), return_counts, True, rows, rows or not equal_nan)
        values, counts, firsts = found = distinct.find(job)
        values = np.moveaxis(values, 0, axis or 0)
        inverse = distinct.inverse(found, job).reshape(-1 if rows else x.shape) if return_inverse else None
    else:
        apart = not equal_nan and has_nan(x.dtype)
        found = Distinct(x._source(), return_counts, return_index).find(job)
        if x.sparse and return_index and not found.values.all():
            found.firsts[found.values == 0] = np.argmin(x != 0)
        inverse = _inverse(x, found.values, apart) if return_inverse else None
        if apart and np.isnan(found.values[-1]):
            found = _each_nan(x, found, inverse)
        values, counts, firsts = found
    results = tuple(
        own for own, asked in zip((values, firsts, inverse, counts), wanted, strict=True) if asked
    )
    return results if len(results) > 1 else values


def _inverse(x: Expression, values: np.ndarray, apart: bool) -> Any:
    """An expression if it would exceed the budget, and can be one."""
    found = Expression(searching.Lookup(values, x.dtype, "place").of(zeros.with_zeros(node_of(x))))
    is_lazy = found.nbytes > allowances.INDIVISIBLE() and not (apart and np.isnan(values[-1]))
    return found if is_lazy else np.asarray(found.compute())


def _each_nan(x: Expression, found: Found, inverse: np.ndarray | None) -> Found:
    """With the last value, NaN, repeated for each cell that has it. `inverse` is changed to suit."""
    places = np.flatnonzero(np.isnan(x))
    if inverse is not None:
        inverse.flat[places] += np.arange(len(places))
    ends = found.values[-1:].repeat(len(places)), np.ones_like(places), places
    return Found(*(np.append(own[:-1], end) for own, end in zip(found, ends, strict=True)))


def _standard(function: Callable[..., Any], x: Arithmetic, /) -> Any:
    """One of the array API's forms, whose result names what it wants."""
    kind = type(function(np.zeros(0)))
    if kind is np.ndarray:
        return _unique(x, equal_nan=False)
    wanted = (name in kind._fields for name in ("indices", "inverse_indices", "counts"))
    return kind(*_unique(x, *wanted, equal_nan=False))


FUNCTIONS: Table = {
    np.bincount: _bincount,
    np.histogram: _histogram,
    np.histogram_bin_edges: _histogram_bin_edges,
    np.unique: _unique,
    **{
        each: partial(_standard, each)
        for each in (np.unique_all, np.unique_counts, np.unique_inverse, np.unique_values)
    },
}
