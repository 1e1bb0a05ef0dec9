"""Norms and covariances."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from arraystore.engine.fold import Each, Lane
from arraystore.engine.scan import once, run
from arraystore.face.expression import Expression, elementwise, settled
from arraystore.face.functions.table import Operand, Table, dense_node, lazy
from arraystore.face.methods import Axes
from arraystore.ops.dtypes import widened
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.job import Job


def _norm(x: Operand, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    own = lazy(x)
    np.linalg.norm(np.ones((1,) * own.ndim), ord, axis)  # NumPy judges them
    axes = tuple(range(own.ndim)) if axis is None else normalize_axis_tuple(axis, own.ndim)
    if len(axes) != 2 or ord in (None, "f", "fro"):
        return _vector_norm(
            x, axis=axes, keepdims=keepdims, ord=ord if len(axes) == 1 and ord is not None else 2
        )
    if ord in (2, -2, "nuc"):
        if own.ndim > 2:
            return NotImplemented
        values = _singular_values(own)
        found = lazy(values.sum() if ord == "nuc" else values.max(initial=0) if ord > 0 else values.min())
        return settled(found[None, None] if keepdims else found, x)
    summed, other = axes if abs(ord) == 1 else axes[::-1]
    sums = abs(_inexact(own)).sum(summed, keepdims=True)
    found = sums.max(other, keepdims=True, initial=0) if ord > 0 else sums.min(other, keepdims=True)
    return settled(found if keepdims else found.squeeze(axes), x)


def _vector_norm(x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Any:
    own = _inexact(lazy(x))
    real, sizes = own.real.dtype, abs(own)
    if ord == np.inf:
        found = sizes.max(axis, keepdims=keepdims, initial=0)
    elif ord == -np.inf:
        found = sizes.min(axis, keepdims=keepdims)
    elif ord in (0, 1):
        found = (sizes if ord else own != 0).sum(axis, keepdims=keepdims)
    else:
        found = elementwise(_power, own, ord).sum(axis, keepdims=keepdims) ** (1 / ord)
    return settled(found.astype(real), x)


def _power(values: np.ndarray, power: float) -> np.ndarray:
    """In double precision, where squares of float32 cannot overflow."""
    if power == 2 and values.dtype.kind != "c":
        return np.square(values, dtype=float)
    return np.abs(values).astype(float, copy=False) ** power


def _inexact(x: Expression) -> Expression:
    return x.astype(float) if x.dtype.kind in "biumM" else x


def _singular_values(x: Expression) -> np.ndarray:
    """From a QR factorization, built up a block of rows at a time. The Gram matrix would lose half the digits."""
    x = _inexact(x.T if x.shape[0] < x.shape[1] else x)
    source, width = Expression(dense_node(x))._source(), x.shape[1]
    wide = np.result_type(widened(x.dtype), float)
    triangle, rows = np.zeros((0, width), wide), source.block_rows(wide.itemsize, width)

    def factor(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.qr(values.astype(wide, copy=False), "r"))

    def join(more: np.ndarray) -> None:
        nonlocal triangle
        triangle = factor(np.concatenate([triangle, more]))

    needs: dict[str, Any] = {
        "rows": rows,
        "scratch": 3 * rows * width * wide.itemsize,
        "shared": 5 * width**2 * wide.itemsize,
    }
    fold = Each("a QR factorization", lambda part: factor(part.values), join, **needs)
    if x.size:
        run(once(Lane(source, fold)), Job.begin())
    return np.linalg.svdvals(triangle).astype(x.real.dtype)


def _cov(
    m: Operand,
    y: Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Any:
    tables = [lazy(each) for each in (m, y) if each is not None]
    if any(each.ndim > 2 for each in tables) or (ddof is not None and ddof != int(ddof)):
        raise InvalidError("cov takes arrays of at most two axes, and a whole number as ddof")
    # NumPy takes a vector as one variable, and so too a second operand of one row.
    tables = [
        each.reshape(-1, 1) if each.ndim < 2 else each.T if rowvar or (place and len(each) == 1) else each
        for place, each in enumerate(tables)
    ]
    x = tables[0] if y is None else lazy(np.concatenate(tables, 1))
    dtype = np.dtype(np.result_type(x.dtype, float) if dtype is None else dtype)
    x, ddof = x.astype(np.result_type(dtype, float)), int(not bias) if ddof is None else ddof
    counts, scales = _weights(fweights, len(x), "fweights"), _weights(aweights, len(x), "aweights")
    if counts is not None and (counts != counts.round()).any():
        raise UnsupportedError("fweights must be integer")
    if counts is None and scales is None:
        centred, freedom = x - x.mean(0), len(x) - ddof
    else:
        weights = math.prod(each for each in (counts, scales) if each is not None)
        total = np.sum(weights)
        freedom = total - ddof * (1 if scales is None else np.sum(weights * scales) / total)
        centred = (x - weights @ x / total) * np.sqrt(weights)[:, None]
    if freedom <= 0:
        warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=1)
    products = centred.T @ (centred.conj() if x.dtype.kind == "c" else centred)
    return (products / max(freedom, 0.0)).astype(dtype).squeeze().compute()


def _weights(given: ArrayLike | None, rows: int, name: str) -> np.ndarray | None:
    if given is None:
        return None
    if (weights := np.asarray(given, float)).shape != (rows,):
        raise RuntimeError(f"{name} of shape {weights.shape} do not fit {rows:,} observations")
    if (weights < 0).any():
        raise InvalidError(f"{name} cannot be negative")
    return weights


def _corrcoef(
    x: Operand, y: Operand | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Any:
    found = np.asarray(_cov(x, y, rowvar, dtype=dtype))
    deviations = np.sqrt(np.atleast_2d(found).diagonal().real)
    with np.errstate(all="ignore"):
        found /= deviations[:, None] if found.ndim else deviations[0]
        found /= deviations if found.ndim else deviations[0]
    for part in (found.real, found.imag) if found.dtype.kind == "c" else (found,):
        np.clip(part, -1, 1, out=part)
    return found[()]


FUNCTIONS: Table = {
    np.corrcoef: _corrcoef,
    np.cov: _cov,
    np.linalg.matrix_norm: lambda x, /, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims),
    np.linalg.norm: _norm,
    np.linalg.vector_norm: _vector_norm,
}
