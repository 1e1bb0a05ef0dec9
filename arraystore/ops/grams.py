"""The Gram matrix `X.T @ X`, in one pass."""

from dataclasses import replace
from functools import partial
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.selection import Region
from arraystore.ops import rows
from arraystore.ops.products import matmul_dtype, product_dtype, widened
from arraystore.ops.scan import scan
from arraystore.ops.sparse import feeds
from arraystore.ops.sparse.blocks import add_gram
from arraystore.ops.summation import Total, add_compensated
from arraystore.read.parts import DensePart, EncodedPart, Operand, decoded, parts, source_of
from arraystore.read.pieces import Piece
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.progress import Progress
from arraystore.runtime.workers import run_all
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import number_code

_PANEL = 256  # columns; up to this width, every thread can have a result of its own
_PIECE_ROWS = 1 << 18  # so many products of 16-bit integers add up exactly in a double
_LEAST_ROWS = 64  # fewer would leave BLAS waiting for the result's memory
_TEMPORARIES = 5  # of a compensated addition
_BANDS = 16  # of a wide matrix on a cluster: each sends back a whole result
_WHAT = "the Gram matrix"


def gram(x: Any, *, dtype: Any = None, client: Any = None, progress: Progress | None = None) -> np.ndarray:
    """`x.T @ x` for a stored matrix, in one pass. The result is exactly symmetric.

    Parameters
    ----------
    x
        A stored matrix, dense or sparse. The result is dense. Complex values are not conjugated.
    dtype
        Of the result. By default narrow floats widen to float32, and integers to 64 bits. Booleans count.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called with the raw bytes done and their total.
    """
    operand = rows.matrix(x, "gram", client)
    own = operand.dtype
    dtype = product_dtype(own, own) if dtype is None else matmul_dtype(own, own, dtype)
    width = operand.shape[1]
    if 0 in operand.shape:
        return np.zeros((width, width), dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        if isinstance(operand, Snapshot) and operand.schema.sparse:
            result = _of_entries(operand, widened(dtype), progress)
        else:
            method = _narrow if width <= _PANEL else _in_bands if source_of(operand).cluster else _wide
            result = method(operand, widened(dtype), progress)
        _mirror(result)
        return result.astype(dtype, copy=False)


def _of_entries(x: Snapshot, dtype: np.dtype, progress: Progress | None) -> np.ndarray:
    shape, wide = (x.shape[1],) * 2, np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
    feeds.check_dense(shape, wide, _WHAT, "x.T @ x gives a sparse one")
    result = np.zeros(shape, wide)
    add_gram(feeds.stored(x), result, progress)
    return result


def _narrow(x: Operand, dtype: np.dtype, progress: Progress | None) -> np.ndarray:
    """Each piece has a Gram matrix of its own, and they are added in order."""
    width = x.shape[1]
    wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
    in_tiles, height = rows.tiles_hold_rows(x), rows.block_height(x, wide.itemsize)
    exact = x.dtype.itemsize <= 2 if dtype.kind in "iu" else dtype.kind == "f" and np.can_cast(x.dtype, dtype)
    native = exact and bool(number_code(x.dtype))

    def work(piece: Piece, sweep: Sweep | None) -> np.ndarray:
        region, share = piece.region, np.zeros((width, width), wide)
        with np.errstate(invalid="ignore", over="ignore"):
            if not in_tiles:
                _add_dense(rows.read_block(x, region, sweep), dtype, share)
                return share
            for part in parts(x, region, sweep, encoded=native, item=wide.itemsize):
                if isinstance(part, DensePart):
                    _add_dense(part.values, dtype, share)
                    continue
                for rest in decoded(x, region, _add_encoded(x, part, region, sweep, share), sweep, 8):
                    _add_dense(rest.values, dtype, share)
        return share

    total, nbytes = Total((width, width), wide), width * width * wide.itemsize
    scan(
        x,
        work,
        lambda _, share: total.add(share),
        what=_WHAT,
        sparse=False,
        scratch=3 * nbytes
        + (8 * min(x.shape[0], _PIECE_ROWS) if in_tiles else height * width * wide.itemsize),
        fits=lambda region: region.shape[0] <= _PIECE_ROWS,
        key="gram",
        shared=(2 + _TEMPORARIES) * nbytes,
        pieces=None if in_tiles else rows.row_blocks(x, height),
        progress=progress,
    )
    return total.result()


def _add_encoded(
    x: Operand, part: EncodedPart, region: Region, sweep: Sweep | None, share: np.ndarray
) -> range | np.ndarray:
    """Add the rows for which the kernel beats BLAS, and return the indices of the others."""
    number, start = number_code(x.dtype), region.lo[0]

    def declined(part: EncodedPart, out: np.ndarray) -> np.ndarray:
        found: list[bytes] = []
        part.visit(lambda batch: found.append(kernels.gram(*batch, number, len(out), out)), sweep)
        return np.frombuffer(b"".join(found), np.int64).reshape(-1, 2)

    # One row speaks for the part, so that pages the kernel would turn down are not read twice.
    out, first = np.zeros(share.shape), max(int(part.tiles.table[0, 0]), start)
    if len(declined(replace(part, selection=region.along(0, first, first + 1).selection()), out)):
        axis = part.selection.axes[0]
        return axis if isinstance(axis, range) else axis.indices
    out[...] = 0
    others = declined(part, out)
    share += out.astype(share.dtype, copy=False)
    runs = [np.arange(lo, hi) for lo, hi in sorted((others + start).tolist())]
    return np.concatenate(runs) if runs else range(0)


def _add_dense(values: np.ndarray, dtype: np.dtype, share: np.ndarray) -> None:
    values = _for_blas(values, dtype)
    for run in rows.short_runs(len(values), dtype):
        block = values[run]
        share += _as(block.T @ block, share.dtype)  # NumPy sees that both are one array, and calls syrk


def _for_blas(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """BLAS has no integers, so they become doubles where every sum of products is then exact."""
    if dtype.kind in "iu" and max(-int(values.min()), int(values.max())) ** 2 * len(values) < 1 << 53:
        return values.astype(np.float64)
    return values.astype(dtype, copy=False)


def _as(products: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return products.astype(dtype, copy=False) if dtype.kind in "iu" else products


def _wide(x: Operand, dtype: np.dtype, progress: Progress | None) -> np.ndarray:
    """There is one result, whose blocks the threads share out for each block of rows.

    Only the upper triangle is summed, so the lower one has room for what rounding loses.
    """
    width = x.shape[1]
    panels = [slice(start, min(start + _PANEL, width)) for start in range(0, width, _PANEL)]
    pairs = [(a, b) for index, a in enumerate(panels) for b in panels[index:]]
    height, compensated = rows.block_height(x, dtype.itemsize, _LEAST_ROWS), dtype.kind in "fc"
    block_bytes = height * width * max(dtype.itemsize, x.dtype.itemsize)

    def errors(a: slice, b: slice) -> np.ndarray:
        shape = a.stop - a.start, b.stop - b.start
        if a == b:
            return diagonal[a, : shape[1]]
        # Any cell of the mirrored block will do, so the slow transposed view is only for oblong ones.
        return result[b, a] if shape[0] == shape[1] else result[b, a].T

    def add(values: np.ndarray, pair: tuple[slice, slice]) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            products = _as(values[:, pair[0]].T @ values[:, pair[1]], dtype)
            if compensated:
                add_compensated(result[pair], errors(*pair), products)
            else:
                result[pair] += products

    def work(piece: Piece, sweep: Sweep | None) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            return _for_blas(rows.read_block(x, piece.region, sweep), dtype)

    each = _TEMPORARIES * _PANEL * _PANEL * dtype.itemsize
    parallel = min(max(budget.memory_limit() // 4 // each, 1), budget.thread_limit(), len(pairs))
    result = np.zeros((width, width), dtype)
    diagonal = np.zeros((width * compensated, _PANEL), dtype)
    scan(
        x,
        work,
        lambda _, values: run_all(partial(add, values), pairs, parallel),
        what=_WHAT,
        sparse=False,
        scratch=block_bytes,
        fits=lambda _: True,
        shared=diagonal.nbytes + block_bytes + parallel * each,
        pieces=rows.row_blocks(x, height),
        progress=progress,
    )
    for pair in pairs if compensated else ():
        result[pair] += errors(*pair)
    return result


def _in_bands(x: Operand, dtype: np.dtype, progress: Progress | None) -> np.ndarray:
    """For a cluster, where threads cannot share one result: a few tall bands each have their own."""
    width = x.shape[1]
    wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
    height, nbytes = rows.block_height(x, wide.itemsize, _LEAST_ROWS), width * width * wide.itemsize

    def work(piece: Piece, sweep: Sweep | None) -> np.ndarray:
        region, share = piece.region, np.zeros((width, width), wide)
        with np.errstate(invalid="ignore", over="ignore"):
            for top in range(region.lo[0], region.hi[0], height):
                block = region.along(0, top, min(top + height, region.hi[0]))
                _add_dense(rows.read_block(x, block, sweep), dtype, share)
        return share

    def combine(_: Piece, share: np.ndarray) -> None:
        np.add(result, share, out=result)

    result = np.zeros((width, width), wide)
    scan(
        x,
        work,
        combine,
        what=_WHAT,
        sparse=False,
        scratch=2 * nbytes + height * width * wide.itemsize,
        fits=lambda _: True,
        shared=nbytes,
        pieces=rows.row_blocks(x, height * -(-x.shape[0] // (height * _BANDS))),
        progress=progress,
    )
    return result


def _mirror(result: np.ndarray) -> None:
    """Copy the upper triangle over the lower."""
    for start in range(0, len(result), _PANEL):
        panel = slice(start, start + _PANEL)
        block = result[panel, panel]
        np.copyto(block, block.T.copy(), where=np.tri(len(block), k=-1, dtype=bool))
        for other in range(0, start, _PANEL):
            result[panel, other : other + _PANEL] = result[other : other + _PANEL, panel].T
