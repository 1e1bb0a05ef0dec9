"""`ttv` and `ttm`: a stored tensor times a vector or a matrix, along one mode."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.engine.sources.source import Source
from arraystore.model.values import Cells
from arraystore.ops import operands
from arraystore.ops.dtypes import checked_dtype, product_dtype, summing_dtype, widened
from arraystore.ops.operands import Operand
from arraystore.ops.results import check_options, deliver_lazy
from arraystore.ops.tensors import fibres
from arraystore.ops.tensors.arguments import checked_mode, in_memory
from arraystore.ops.tensors.dense import DenseContraction
from arraystore.read.sparse.results import to_scipy
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.storage.disk.local import Location
from arraystore.write.save_options import SaveOptions
from arraystore.write.sparse.batches import Batches


def ttv(
    t: Operand,
    v: ArrayLike,
    mode: int,
    *,
    out: Location | None = None,
    dtype: DTypeLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[SaveOptions],
) -> Any:
    """Tensor times vector: the sum of `t`'s slices along `mode`, weighted by `v`. The result lacks that mode.

    Parameters
    ----------
    t
        A stored array or an expression. If it is sparse, so is the result.
    v
        A NumPy vector as long as the mode.
    out
        The path of a store for the result. Without it, the result comes back in memory.
    dtype
        The result's dtype. By default float16 widens to float32, and small integers to 64 bits.
    progress
        Called with the work done and its total.
    **options
        Options of `save` for the stored result, such as `name`, `overwrite` and `encoding`.
    """
    check_options("ttv", out, options)
    x = operands.source(t, "ttv")
    mode, vector = checked_mode(x, mode, "ttv"), in_memory(v, "v", 1)
    if len(vector) != x.shape[mode]:
        raise InvalidError(
            f"v has length {len(vector)}, but mode {mode} of shape {x.shape} has length {x.shape[mode]}"
        )
    return _contract(t, x, vector[None], mode, False, out, dtype, progress, options)


def ttm(
    t: Operand,
    m: ArrayLike,
    mode: int,
    *,
    out: Location | None = None,
    dtype: DTypeLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[SaveOptions],
) -> Any:
    """Tensor times matrix, the n-mode product: each fibre of `t` along `mode` becomes `m @ fibre`.

    `m` is a NumPy matrix with a column for each index of the mode, and in the result that mode has one index for
    each row of `m`. The other arguments are those of `ttv`.
    """
    check_options("ttm", out, options)
    x = operands.source(t, "ttm")
    mode, matrix = checked_mode(x, mode, "ttm"), in_memory(m, "m", 2)
    if matrix.shape[1] != x.shape[mode]:
        raise InvalidError(
            f"m has shape {matrix.shape}, but needs {x.shape[mode]} columns for mode {mode} of shape {x.shape}"
            + ("; pass m.T" if len(matrix) == x.shape[mode] else "")
        )
    return _contract(t, x, matrix, mode, True, out, dtype, progress, options)


def _contract(
    t: Operand,
    x: Source,
    matrix: np.ndarray,
    mode: int,
    keep: bool,
    out: Location | None,
    dtype: DTypeLike | None,
    progress: Progress | None,
    options: Mapping[str, object],
) -> Any:
    own, job = checked_dtype(dtype, product_dtype(x.dtype, matrix.dtype)), Job.begin(progress)
    shape = (*x.shape[:mode], *matrix.shape[:keep], *x.shape[mode + 1 :])
    like = operands.Inputs.of(t, x)
    if x.cluster and out is not None and not x.sparse:
        terms = np.tensordot(t.lazy(), matrix.astype(summing_dtype(widened(own))), (mode, 1)).astype(own)
        return deliver_lazy(np.moveaxis(terms, -1, mode) if keep else terms[..., 0], out, progress, options)
    if not x.sparse:
        dense = DenseContraction(x, matrix, mode, shape, own, job if out is None else job.quiet())
        if out is None:
            return dense.whole()[()]
        return like.save(out, dense.computed(), {**options, "progress": progress})
    wide, axis = summing_dtype(widened(own)), mode if keep else None
    sums = partial(fibres.partial_sums, x, matrix.T, mode, wide, "ttm" if keep else "ttv", job)

    def batches() -> Iterator[Cells]:
        with closing(sums()) as parts:
            for part in parts:
                yield from fibres.entries_of(part, axis, own)

    if out is not None and shape:
        return like.save(out, Batches(shape, own, batches, duplicates="sum"), options)
    with closing(sums()) as parts:
        found = fibres.merged(parts)
    if shape:
        cells = [Cells.none(len(shape), own)] if found is None else list(fibres.entries_of(found, axis, own))
        return to_scipy(Cells.join(cells), shape)
    number = own.type(0) if found is None else found.sums.astype(own)[0, 0]
    return number if out is None else like.save(out, number, options)
