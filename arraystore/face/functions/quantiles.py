"""Medians and quantiles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from arraystore.face.expression import Arithmetic, Axes
from arraystore.face.functions.table import Operand, Table, in_memory, into
from arraystore.ops.order.quantiles import Quantiles, quantiles
from arraystore.runtime.job import Job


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
    **{each: partial(_median, each) for each in (np.median, np.nanmedian)},
    **{
        each: partial(_quantile, each)
        for each in (np.quantile, np.nanquantile, np.percentile, np.nanpercentile)
    },
}
