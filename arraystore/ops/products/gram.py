"""The Gram matrix `X.T @ X`, in one pass."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import _arraystore_kernels as kernels
import numpy as np
from numpy.typing import DTypeLike

from arraystore.engine.fold import Each, Fold, Lane, Steps
from arraystore.engine.scan import run, staged
from arraystore.engine.sources.filled import Filled
from arraystore.engine.sources.source import Source
from arraystore.model.selection import Region
from arraystore.ops import operands
from arraystore.ops.csr_blocks import BLOCK_NUMBERS, Block, each_block
from arraystore.ops.dtypes import matmul_dtype, product_dtype, summing_dtype, widened
from arraystore.ops.operands import Operand
from arraystore.ops.products import entries
from arraystore.ops.summation import Total, add_compensated, short_runs
from arraystore.read.parts import DECODED_BYTES, Dense, Pages, StoredRows
from arraystore.read.sparse.results import check_dense
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.runtime.workers import run_all
from arraystore.tiles.numbers import value_code

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PANEL = 256  # columns; up to this width, every thread can have a result of its own
_PIECE_ROWS = 1 << 18  # so many products of 16-bit integers add up exactly in a double
_LEAST_ROWS = 64  # fewer would leave BLAS waiting for the result's memory
_ENOUGH_ROWS = 1024  # of a wide block, for adding up its products to cost little
_TEMPORARIES = 5  # of a compensated addition
_BANDS = 16  # of a wide matrix on a cluster: each sends back a whole result
_WHAT = "the Gram matrix"


def gram(
    x: Operand | Source,
    *,
    dtype: DTypeLike | None = None,
    client: object = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """`x.T @ x`, in one pass. The result is exactly symmetric.

    Parameters
    ----------
    x
        A stored matrix or an expression, dense or sparse. The result is dense. Complex values are not conjugated.
    dtype
        Of the result. By default narrow floats widen to float32, and integers to 64 bits. Booleans count.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called with the raw bytes done and their total.
    """
    source, job = operands.matrix(x, "gram", client), Job.begin(progress)
    own = source.dtype
    return run(
        squared(source, product_dtype(own, own) if dtype is None else matmul_dtype(own, own, dtype), job), job
    )


def squared(x: Source, dtype: np.dtype, job: Job) -> Steps[np.ndarray]:
    width, working = x.shape[1], widened(dtype)
    if 0 in x.shape:
        return np.zeros((width, width), dtype)
    if x.shortcuts:
        result = x.shortcuts.gram(working, job)
    elif x.sparse:
        result = yield from _of_entries(x, summing_dtype(working), job)
    elif (
        isinstance(x, Filled)
        and (found := (yield from _over_fill(x, summing_dtype(working), job))) is not None
    ):
        result = found
    elif width <= _PANEL or x.cluster or job.cluster:
        result = yield Lane(x, x.prepared(("gram", working), lambda: _Gram(x, working)))
    else:
        result = yield from _wide(x, working, job)
    _mirror(result)
    return result.astype(dtype, copy=False)


def has_kernel(x: Source, dtype: np.dtype) -> bool:
    exact = x.dtype.itemsize <= 2 if dtype.kind in "iu" else dtype.kind == "f" and np.can_cast(x.dtype, dtype)
    return exact and x.encoded and x.holds_rows and x.shape[1] <= _PANEL


class _Piece(NamedTuple):
    region: Region
    sums: np.ndarray


class _Gram(Fold[_Piece, Total, np.ndarray]):
    """Each piece has a Gram matrix of its own, and they are added in order."""

    what = _WHAT

    def __init__(self, x: Source, dtype: np.dtype) -> None:
        self._dtype, self._wide, self._width = dtype, summing_dtype(dtype), x.shape[1]
        self._number, self.item = value_code(x.dtype), self._wide.itemsize
        self.encoded = has_kernel(x, dtype)
        self.key, nbytes = ("gram", dtype), self._width**2 * self.item
        if self._width > _PANEL:  # only on a cluster, to which each piece sends back a whole result
            self.rows = x.block_rows(self.item, _LEAST_ROWS)
            self.span = self.rows * -(-x.shape[0] // (self.rows * _BANDS))
            self.scratch, self.shared = 2 * nbytes, nbytes
        else:
            self.rows = x.block_rows(self.item, nbytes=DECODED_BYTES if x.holds_rows else 0)
            self.scratch = 3 * nbytes + 8 * min(x.shape[0], _PIECE_ROWS) * self.encoded
            self.shared = (2 + _TEMPORARIES) * nbytes
        self.scratch += self.rows * self._width * self.item

    def fits(self, region: Region) -> bool:
        return region.shape[0] <= _PIECE_ROWS

    def begin(self) -> Total:
        return Total(np.zeros((self._width,) * 2, self._wide), compensated=self._width <= _PANEL)

    def start(self, region: Region, total: Total | None) -> _Piece:
        return _Piece(region, np.zeros((self._width,) * 2, self._wide))

    def add(self, state: _Piece, part: Dense) -> None:
        values, sums = _for_blas(part.values, self._dtype), state.sums
        for rows in short_runs(len(values), self._dtype):
            block = values[rows]
            sums += _as(block.T @ block, self._wide)  # NumPy sees that both are one array, and calls syrk

    def add_pages(self, state: _Piece, part: Pages) -> bool:
        """The kernel takes the rows for which it beats BLAS."""
        (region, sums), out = state, np.zeros(state.sums.shape)

        def declined(pages: Pages) -> np.ndarray:
            found: list[bytes] = []
            pages.visit(lambda batch: found.append(kernels.gram(*batch[:5], self._number, len(out), out)))
            return np.frombuffer(b"".join(found), np.int64).reshape(-1, 2)

        # One row speaks for the part, so that pages the kernel would turn down are not read twice.
        if part.rows.is_declined and not part.mapped:
            return False
        first = int(part.rows.indices[0])
        row = StoredRows(
            part.rows.tiles, region.along(0, first, first + 1).selection(), range(first, first + 1)
        )
        if len(declined(part._replace(rows=row))):
            part.rows.is_declined |= not part.mapped
            return False
        out[...] = 0
        runs = [np.arange(lo, hi) for lo, hi in sorted((declined(part) + region.lo[0]).tolist())]
        sums += out.astype(self._wide, copy=False)
        if runs:
            for rest in part.decode(np.concatenate(runs)):
                self.add(state, rest)
        return True

    def merge(self, total: Total, state: _Piece) -> None:
        total.add(state.sums)

    def finish(self, total: Total) -> np.ndarray:
        return total.result()


def _for_blas(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """BLAS has no integers, so they become doubles where every sum of products is then exact."""
    if (
        dtype.kind in "iu"
        and values.size
        and max(-int(values.min()), int(values.max())) ** 2 * len(values) < 1 << 53
    ):
        return values.astype(np.float64)
    return values.astype(dtype, copy=False)


def _as_singles(values: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
    """Small whole numbers, such as pixels and counts, in runs of rows whose products float32 adds up exactly.

    That is twice as fast. There are no runs for other values.
    """
    if (
        dtype.itemsize < 8
        or values.dtype.kind not in "iufb"
        or (values[:1].astype(np.int16) != values[:1]).any()
    ):
        return []
    whole = values.astype(np.int16)
    rows = (1 << 24) // max(-int(whole.min()), int(whole.max()), 1) ** 2
    if rows < _PANEL or (whole != values).any():
        return []
    return np.array_split(whole.astype(np.float32), -(-len(values) // rows))


def _as(products: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return products.astype(dtype, copy=False) if dtype.kind in "iu" else products


def _wide(x: Source, dtype: np.dtype, job: Job) -> Steps[np.ndarray]:
    """There is one result, whose blocks the threads share out for each block of rows.

    Only the upper triangle is summed, so the lower one has room for what single precision loses.
    """
    width = x.shape[1]
    side = -(-width // -(-width // _PANEL))
    panels = [slice(start, min(start + side, width)) for start in range(0, width, side)]
    pairs = [(a, b) for index, a in enumerate(panels) for b in panels[index:]]
    height = min(2 * x.block_rows(dtype.itemsize, _LEAST_ROWS // 2), _ENOUGH_ROWS, x.shape[0])
    compensated = dtype in (np.float32, np.complex64)
    block_bytes = height * width * max(dtype.itemsize, x.dtype.itemsize)

    def errors(a: slice, b: slice) -> np.ndarray:
        shape = a.stop - a.start, b.stop - b.start
        if a == b:
            return diagonal[a, : shape[1]]
        # Any cell of the mirrored block will do, so the slow transposed view is only for oblong ones.
        return result[b, a] if shape[0] == shape[1] else result[b, a].T

    @np.errstate(all="ignore")
    def add(runs: list[np.ndarray], pair: tuple[slice, slice]) -> None:
        products = (runs[0][:, pair[0]].T @ runs[0][:, pair[1]]).astype(dtype, copy=False)
        for values in runs[1:]:
            products += _as(values[:, pair[0]].T @ values[:, pair[1]], dtype)
        if compensated:
            add_compensated(result[pair], errors(*pair), products)
        else:
            result[pair] += products

    each = _TEMPORARIES * _PANEL * _PANEL * dtype.itemsize
    parallel = min(max(job.memory // 4 // each, 1), job.threads, len(pairs))
    result = np.zeros((width, width), dtype)
    diagonal = np.zeros((width * compensated, _PANEL), dtype)
    fold = Each(
        _WHAT,
        lambda part: _as_singles(part.values, dtype) or [_for_blas(part.values, dtype)],
        lambda runs: run_all(partial(add, runs), pairs, parallel),
        rows=height,
        span=height,
        scratch=block_bytes,
        shared=diagonal.nbytes + block_bytes + parallel * each,
    )
    yield Lane(x, fold)
    for pair in pairs if compensated else ():
        result[pair] += errors(*pair)
    return result


def _of_entries(x: Source, dtype: np.dtype, job: Job) -> Steps[np.ndarray]:
    """Threads share out the rows of the result, so that none needs one of its own."""
    width = x.shape[1]
    check_dense((width, width), dtype, _WHAT, "x.T @ x gives a sparse one")
    result, panel = np.zeros((width, width), dtype), max(min(BLOCK_NUMBERS // width, -(-width // 4)), 1)
    each, is_remote = min(48 * panel * width, job.memory // 4), bool(x.cluster or job.cluster)
    parallel = max(min(job.threads, job.memory // 4 // each), 1)

    def work(block: Block) -> "tuple[np.ndarray, csr_array, csr_array | None]":
        columns, turned = np.arange(width)[block.columns], block.matrix.T.tocsr()
        return (columns, turned @ block.matrix, None) if is_remote else (columns, turned, block.matrix)

    @np.errstate(all="ignore")
    def add_panel(columns: np.ndarray, left: "csr_array", right: "csr_array | None", start: int) -> None:
        rows = left[start : start + panel]
        product = (rows if right is None else rows @ right).tocoo()
        result[columns[start + product.row], columns[product.col]] += product.data

    def add(found: "tuple[np.ndarray, csr_array, csr_array | None]") -> None:
        run_all(partial(add_panel, *found), range(0, len(found[0]), panel), parallel)

    yield each_block(x, work, add, what=_WHAT, dtype=dtype, shared=parallel * each)
    return result


def _over_fill(x: Filled, dtype: np.dtype, job: Job) -> Steps[np.ndarray | None]:
    """None if there is an infinity, whose products with the gaps and the fill would cancel to NaN."""
    gaps, left, right = x.split(dtype)
    result = yield from staged(_of_entries(gaps, dtype, job), 0, 2)
    if np.isinf(result.diagonal()).any():
        return None
    cross = yield from staged(entries.contracted(gaps, left, 0, dtype), 1, 2)
    with one_blas_thread():
        first, second = np.vstack([cross, right]).T, np.vstack([right, cross + (left.T @ left) @ right])
        for start in range(0, len(result), _LEAST_ROWS):
            result[start : start + _LEAST_ROWS] += first[start : start + _LEAST_ROWS] @ second
    return result


def _mirror(result: np.ndarray) -> None:
    """Copy the upper triangle over the lower."""
    for start in range(0, len(result), _PANEL):
        panel = slice(start, start + _PANEL)
        block = result[panel, panel]
        np.copyto(block, block.T.copy(), where=np.tri(len(block), k=-1, dtype=bool))
        for other in range(0, start, _PANEL):
            result[panel, other : other + _PANEL] = result[other : other + _PANEL, panel].T
