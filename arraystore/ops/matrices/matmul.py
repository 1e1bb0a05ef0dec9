"""`matmul`: the product of two matrices, of which both, and the result, may be larger than memory."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from arraystore.engine.sources.feeds import Feed
from arraystore.layouts.batches import BATCH_BYTES
from arraystore.model.selection import Region
from arraystore.ops.dtypes import matmul_dtype, widened
from arraystore.ops.matrices.blocking import Blocking, Storage, choose
from arraystore.ops.matrices.factors import Factor, Task
from arraystore.ops.matrices.kept_panels import KeptPanels, may_be_kept
from arraystore.ops.matrices.result import DenseResult, Fill, Pair
from arraystore.ops.matrices.sparse.factors import SparseFactor, is_scipy
from arraystore.ops.matrices.sparse.mixed import MixedProduct
from arraystore.ops.matrices.sparse.product import SparseProduct
from arraystore.ops.operands import Inputs, is_operand
from arraystore.ops.results import check_options, deliver, deliver_lazy
from arraystore.read.retiler import cut
from arraystore.runtime import budget
from arraystore.runtime.blas import add_product, can_add_product, one_blas_thread
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.runtime.workers import run_all
from arraystore.storage.disk.local import Location
from arraystore.write.copies import Computed
from arraystore.write.save_options import SaveOptions

_TASK_BYTES = 2 << 20  # of the result in one call of BLAS, so that it is added while still in the cache
_TASK_TERMS = 1 << 28  # multiplications in one call: some milliseconds, after which Ctrl-C is seen
_PIECE_DEPTH = 256  # rows of a kept piece, as deep as BLAS goes at once
_SMALL_RESULT = 1 << 17  # cells. Long sums have small results, and these are kept in double precision


def matmul(
    a: object,
    b: object,
    *,
    out: Location | None = None,
    dtype: DTypeLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[SaveOptions],
) -> Any:
    """The matrix product `a @ b`, within the memory budget.

    Parameters
    ----------
    a, b
        Matrices or vectors: stored arrays, their transposes `x.T`, expressions, or, for one of them, a NumPy or
        SciPy array. The result is sparse if both are.
    out
        The path of a store for the result. Without it, the result comes back in memory.
    dtype
        The result's dtype. By default float16 widens to float32, and small integers to 64 bits.
        Booleans give a boolean, and count if this is a number's dtype.
    progress
        Called with the multiplications done and their total, which for sparse operands is an upper bound.
    **options
        Options of `save` for the stored result, such as `name`, `overwrite` and `codec`.
    """
    check_options("matmul", out, options)
    left, right = _factor(a, left=True), _factor(b, left=False)
    job, handle = Job.begin(progress), right.handle if left.handle is None else left.handle
    if handle is None:
        raise UnsupportedError(
            "matmul needs at least one stored array or expression; for arrays in memory, write a @ b"
        )
    if left.shape[1] != right.shape[0]:
        shapes = [x.source.shape if x.is_vector else x.shape for x in (left, right)]
        raise InvalidError(f"shapes {shapes[0]} and {shapes[1]} do not line up for matmul")
    dtype = matmul_dtype(left.source.dtype, right.source.dtype, dtype)
    if any(x.handle is not None and x.source.cluster for x in (left, right)):
        if isinstance(left, SparseFactor) and isinstance(right, SparseFactor):
            raise UnsupportedError(
                "a product of two sparse matrices cannot run on a Dask client; leave out on()"
            )
        first, second = (each.lazy() if is_operand(each) else each for each in (a, b))
        lazy = handle.lazy().__array_ufunc__(np.matmul, "__call__", first, second, dtype=dtype)
        return deliver_lazy(lazy, out, progress, options)
    like = Inputs.of(handle, left.source, right.source)
    if isinstance(left, SparseFactor) and isinstance(right, SparseFactor):
        return SparseProduct(left, right, dtype, job).deliver(like, out, options)
    if isinstance(left, Factor) and isinstance(right, Factor):
        product: DenseResult = Product(left, right, dtype, job)
    else:
        product = MixedProduct(left, right, dtype, job)
    result = deliver(
        Computed(product.shape, product.dtype, product.whole, product.writes), like, out, options
    )
    return result[()] if out is None and not product.shape else result


def _factor(value: object, *, left: bool) -> Factor | SparseFactor:
    if is_scipy(value):
        return SparseFactor.of_scipy(value, left=left)
    factor = Factor.of(value, left=left)
    if isinstance(factor.source, Feed):
        return SparseFactor(factor.source, factor.flipped, factor.handle, factor.source.weight)
    return factor


class Product(DenseResult):
    """Of two dense operands."""

    def __init__(self, a: Factor, b: Factor, dtype: np.dtype, job: Job) -> None:
        super().__init__(a, b, dtype, job)
        self.a, self.b, (m, k), n = a, b, a.shape, b.shape[1]
        dtypes = a.source.dtype, b.source.dtype
        self.summed = self.multiplied = widened(self.dtype)
        if self.summed.kind in "iu" and sum(x.itemsize for x in dtypes) * 8 + k.bit_length() <= 53:
            self.multiplied = np.dtype(np.float64)  # exact, and BLAS has no integers
        elif self.summed.kind in "fc" and m * n <= min(_SMALL_RESULT, self.job.memory // 128):
            self.summed = np.result_type(self.summed, np.float64)
        self.advance = job.counter(m * n * k)
        self.task_cells = min(min(_TASK_BYTES, self.job.memory // 32) // self.multiplied.itemsize, m * n)

    def blocking(self, tile: Pair | None, writer_bytes: int = 0) -> Blocking:
        limit, each = self.job.memory, self._task_bytes()
        tasks = max(min(self.job.threads, limit // 4 // each), 1)
        room = max(limit * 3 // 4 - tasks * each, limit // 8)
        return choose(
            self._storage(self.a),
            self._storage(self.b),
            self._unit(tile, room * 7 // 8) if tile else None,
            item=self.multiplied.itemsize,
            block_item=self.summed.itemsize if tile else 0,
            room=room,
            block_room=min(limit // 2, limit * 3 // 4 - writer_bytes),
        )

    def _storage(self, factor: Factor) -> Storage:
        item, result_bytes = self.multiplied.itemsize, self.domain.size * self.dtype.itemsize
        keepable = self.folder is not None and may_be_kept(factor, item, self.folder, result_bytes)
        return replace(factor.storage(), may_be_kept=keepable)

    def _task_bytes(self) -> int:
        """A task either multiplies, or decodes a piece from a batch of pages."""
        piece = max(self.a.piece_bytes(), self.b.piece_bytes())
        copies = 3 if self.multiplied.kind != self.summed.kind else 2
        return max(piece + min(piece, BATCH_BYTES), copies * self.task_cells * self.multiplied.itemsize)

    def _plan(self, tile: Pair | None, writer_bytes: int) -> tuple[Pair, Fill]:
        plan = self.blocking(tile, writer_bytes)
        width = max(min(self.task_cells // _PIECE_DEPTH, plan.block[1] // (2 * self.job.threads)), 1)
        steps = _PIECE_DEPTH, max(width, _PIECE_DEPTH // 2)
        kept = KeptPanels(self.folder, self.multiplied, steps) if plan.keeps and self.folder else None
        return plan.block[::-1] if plan.swapped else plan.block, partial(self._fill, plan, kept)

    def _fill(self, plan: Blocking, kept: KeptPanels | None, region: Region, block: np.ndarray) -> None:
        a, b = self.a, self.b
        if plan.swapped:
            a, b, region, block = b.T, a.T, Region(region.lo[::-1], region.hi[::-1]), block.T
        (top, left), (bottom, right), k = region.lo, region.hi, a.shape[1]
        shared = plan.panel_cells * self.multiplied.itemsize
        with budget.scratch(self._task_bytes(), "the product", shared=shared) as parallel, one_blas_thread():
            held_buffer = np.empty(plan.block[0] * plan.depth, self.multiplied)
            buffers = np.empty((plan.buffers, math.prod(plan.streamed)), self.multiplied)
            a_sweep, b_sweep = a.sweep(), b.sweep()
            products: list[Task] = []
            turn = terms = 0

            def run(tasks: list[Task]) -> None:
                run_all(lambda task: task(), tasks, parallel)

            for start in range(0, k, plan.depth):
                stretch = Region((start, left), (min(start + plan.depth, k), right))
                held, filling = a.panel(Region((top, start), (bottom, stretch.hi[0])), held_buffer, a_sweep)
                depth = max(8 * _TASK_TERMS * _PIECE_DEPTH // (len(held) * self.task_cells), 1)
                if kept and (rounds := kept.rounds(stretch, depth)):
                    run(filling)
                    for stripes in rounds:
                        run_all(partial(self._add_stripe, kept, stretch, held, block), stripes, parallel)
                        self.advance(len(held) * sum(piece.size for stripe in stripes for piece in stripe))
                    continue
                for part in cut(Region.whole(stretch.shape), plan.streamed):
                    rows, columns = part.slices((0, 0))
                    place = part.moved(stretch.lo)
                    panel, reads = b.panel(place, buffers[turn], b_sweep)
                    keeping = kept.keep(stretch, place, panel) if kept else []
                    if plan.buffers > 1:  # the last panel is multiplied while this one is read
                        products, reads = reads + products, []
                    run(products)
                    self.advance(terms)
                    run(filling + reads)
                    products = keeping + self._products(
                        held[:, rows], panel, block[:, columns], not place.lo[0], parallel
                    )
                    filling, turn, terms = [], (turn + 1) % plan.buffers, len(held) * part.size
            run(products)
            self.advance(terms)

    def _add_stripe(
        self, kept: KeptPanels, stretch: Region, held: np.ndarray, block: np.ndarray, pieces: list[Region]
    ) -> None:
        for piece in pieces:
            rows, columns = piece.slices(stretch.lo)
            for task in self._products(
                held[:, rows], kept.read(piece), block[:, columns], not piece.lo[0], 1
            ):
                task()

    def _products(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, first: bool, parallel: int
    ) -> list[Task]:
        """Tasks that add `a @ b` to disjoint parts of `c`, or set them if this is the `first` term."""
        if c.strides[0] < c.strides[1]:
            a, b, c = b.T, a.T, c.T
        most = c.size if can_add_product(a, b, c) else self.task_cells  # that takes no temporary
        cells = min(most, _TASK_TERMS // len(b), max(c.size // parallel, 1 << 12))
        height = min(len(c), max(cells // min(c.shape[1], math.isqrt(cells // 2) or 1), 1))
        steps = _even(len(c), height), _even(c.shape[1], max(cells // height, 1))
        keys = (part.slices((0, 0)) for part in cut(Region.whole(c.shape), steps))
        return [partial(_multiply, a[rows], b[:, columns], c[rows, columns], first) for rows, columns in keys]


def _even(length: int, most: int) -> int:
    """The step that cuts `length` into as few equal parts as `most` does."""
    return -(-length // -(-length // most))


def _multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray, first: bool) -> None:
    with np.errstate(invalid="ignore", over="ignore"):
        if first:
            np.matmul(a, b, out=c, casting="unsafe")
        elif can_add_product(a, b, c):
            add_product(a, b, c)
        else:
            # NumPy would copy the short rows of c to a buffer and back. This lasts until errstate ends.
            np.setbufsize(16)
            c += (a @ b).astype(c.dtype, copy=False) if c.dtype.kind in "iu" else a @ b
