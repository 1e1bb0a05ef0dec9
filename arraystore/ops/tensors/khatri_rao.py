"""`mttkrp`: a tensor, unfolded along one mode, times the Khatri-Rao product of the other modes' factors."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from arraystore.engine.sources.source import Source
from arraystore.ops import operands
from arraystore.ops.dtypes import product_dtype, summing_dtype
from arraystore.ops.operands import Operand
from arraystore.ops.summation import aligned
from arraystore.ops.tensors import accumulators, dense
from arraystore.ops.tensors.arguments import checked_mode, in_memory
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress


def mttkrp(
    t: Operand | Source,
    factors: Sequence[ArrayLike | None] | np.ndarray,
    mode: int,
    *,
    client: object = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """The matricized tensor times Khatri-Rao product: a NumPy matrix with a row for each index of `mode`.

    Each cell adds to its row its value times the element-wise product of its rows in the other modes' factors.

    Parameters
    ----------
    t
        A stored array or an expression, of two or more modes, sparse or dense.
    factors
        A NumPy matrix for each mode, with a row for each index, all with the same number of columns. That of `mode`
        is not used, and may be None. C-contiguous matrices, all float64 or all float32, are not copied.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called with the work done and its total.
    """
    x = operands.source(t, "mttkrp", client)
    if len(x.shape) < 2:
        raise InvalidError(f"mttkrp takes a tensor of at least 2 modes, not shape {x.shape}")
    mode = checked_mode(x, mode, "mttkrp")
    return unfolded_product(x, _checked_factors(x, factors, mode), mode, Job.begin(progress))


def unfolded_product(x: Source, factors: Sequence[np.ndarray | None], mode: int, job: Job) -> np.ndarray:
    matrices = [None if axis == mode else factor for axis, factor in enumerate(factors)]
    used = [matrix for matrix in matrices if matrix is not None]
    dtype = reduce(product_dtype, [matrix.dtype for matrix in used], x.dtype)
    result = aligned(np.zeros, x.shape[mode], used[0].shape[1], summing_dtype(dtype))
    with np.errstate(invalid="ignore", over="ignore"):
        if result.size:
            (accumulators if x.sparse else dense).add_mttkrp(x, matrices, mode, result, job)
        return result.astype(dtype, copy=False)


def _checked_factors(x: Source, factors: object, mode: int) -> list[np.ndarray | None]:
    if not isinstance(factors, list | tuple) and not (isinstance(factors, np.ndarray) and factors.ndim == 3):
        raise UnsupportedError(f"factors must be a list of matrices, not {type(factors).__name__}")
    if len(factors) != len(x.shape):
        raise InvalidError(
            f"a tensor of shape {x.shape} needs {len(x.shape)} factors, not {len(factors)}; "
            f"factors[{mode}] may be None"
        )
    matrices = {a: in_memory(factor, f"factors[{a}]", 2) for a, factor in enumerate(factors) if a != mode}
    columns = matrices[min(matrices)].shape[1]
    for axis, matrix in matrices.items():
        if len(matrix) != x.shape[axis]:
            raise InvalidError(
                f"factors[{axis}] has shape {matrix.shape}, but needs {x.shape[axis]} rows "
                f"for mode {axis} of shape {x.shape}"
            )
        if matrix.shape[1] != columns:
            raise InvalidError(
                f"factors[{axis}] has {matrix.shape[1]} columns, but factors[{min(matrices)}] has {columns}"
            )
    return [matrices.get(axis) for axis in range(len(x.shape))]
