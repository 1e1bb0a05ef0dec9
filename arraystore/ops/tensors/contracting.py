"""`ttv` and `ttm`: a stored tensor times a vector or a matrix, along one mode."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.model.values import Cells
from arraystore.ops import operands
from arraystore.ops.products import checked_dtype, product_dtype, widened
from arraystore.ops.results import check_options, deliver
from arraystore.ops.tensors import fibres
from arraystore.ops.tensors.arguments import checked_mode, in_memory, summing_dtype
from arraystore.ops.tensors.dense import DenseContraction
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.results import to_scipy
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Progress
from arraystore.write.sparse.batches import Batches


def ttv(
    t: Any,
    v: Any,
    mode: int,
    *,
    out: Any = None,
    dtype: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> Any:
    """Tensor times vector: the sum of `t`'s slices along `mode`, weighted by `v`. The result lacks that mode.

    Parameters
    ----------
    t
        A stored array. If it is sparse, so is the result.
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
    x = operands.view(t, "ttv")
    mode, vector = checked_mode(x, mode, "ttv"), in_memory(v, "v", 1)
    if len(vector) != x.shape[mode]:
        raise InvalidError(
            f"v has length {len(vector)}, but mode {mode} of shape {x.shape} has length {x.shape[mode]}"
        )
    return _contract(t, x, vector[None], mode, False, out, dtype, progress, options)


def ttm(
    t: Any,
    m: Any,
    mode: int,
    *,
    out: Any = None,
    dtype: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> Any:
    """Tensor times matrix, the n-mode product: each fibre of `t` along `mode` becomes `m @ fibre`.

    `m` is a NumPy matrix with a column for each index of the mode, and in the result that mode has one index for
    each row of `m`. The other arguments are those of `ttv`.
    """
    check_options("ttm", out, options)
    x = operands.view(t, "ttm")
    mode, matrix = checked_mode(x, mode, "ttm"), in_memory(m, "m", 2)
    if matrix.shape[1] != x.shape[mode]:
        raise InvalidError(
            f"m has shape {matrix.shape}, but needs {x.shape[mode]} columns for mode {mode} of shape {x.shape}"
            + ("; pass m.T" if len(matrix) == x.shape[mode] else "")
        )
    return _contract(t, x, matrix, mode, True, out, dtype, progress, options)


def _contract(
    t: Any,
    x: Snapshot,
    matrix: np.ndarray,
    mode: int,
    keep: bool,
    out: Any,
    dtype: Any,
    progress: Progress | None,
    options: dict[str, Any],
) -> Any:
    natural = product_dtype(x.dtype, matrix.dtype)
    dtype = natural if dtype is None else checked_dtype(np.dtype(dtype), natural)
    shape = (*x.shape[:mode], *matrix.shape[:keep], *x.shape[mode + 1 :])
    like = operands.Inputs.of(t, x)
    if not x.schema.sparse:
        dense = DenseContraction(x, matrix, mode, shape, dtype)
        if out is None:
            return dense.whole(progress)[()]
        return deliver(dense.computed(), like, out, options | {"progress": progress})
    sparse = _SparseContraction(x, matrix, mode, keep, shape, dtype, progress)
    if out is None:
        return sparse.whole()
    return sparse.save(like, out, options) if shape else operands.save(like, out, sparse.whole(), options)


@dataclass(frozen=True)
class _SparseContraction:
    x: Snapshot
    matrix: np.ndarray
    mode: int
    keep: bool  # whether the result has the mode
    shape: tuple[int, ...]
    dtype: np.dtype
    progress: Progress | None

    def whole(self) -> Any:
        with self._sums() as sums:
            found = fibres.merged(sums)
        if not self.shape:
            return self.dtype.type(0) if found is None else found.sums.astype(self.dtype)[0, 0]
        none = Cells.none(len(self.shape), self.dtype)
        return to_scipy(none if found is None else Cells.join(list(self._entries(found))), self.shape)

    def save(self, like: Any, out: Any, options: dict[str, Any]) -> Any:
        # After an error, the traceback would keep the generator, and with it its reservations.
        with ExitStack() as started:

            def batches() -> Iterator[Cells]:
                for part in started.enter_context(self._sums()):
                    yield from self._entries(part)

            return operands.save(
                like, out, Batches(self.shape, self.dtype, batches, duplicates="sum"), options
            )

    def _sums(self) -> Any:
        wide, what = summing_dtype(widened(self.dtype)), "ttm" if self.keep else "ttv"
        return closing(fibres.partial_sums(self.x, self.matrix.T, self.mode, wide, what, self.progress))

    def _entries(self, part: fibres.Fibres) -> Iterator[Cells]:
        return fibres.entries_of(part, self.mode if self.keep else None, self.dtype)
