"""What can be written to a sparse array, all as `Batches`: SciPy arrays, streams, stored arrays and dense values."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.layouts.grid import Grid
from arraystore.model.dtypes import check_dtype
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import BoxValues, Cells
from arraystore.read.indexing.assigned import Broadcast, Cast
from arraystore.read.indexing.selection import Shape, split
from arraystore.read.pieces import regions
from arraystore.read.snapshot import Snapshot, Window
from arraystore.read.sparse.entries import bands
from arraystore.runtime.errors import ConflictError, InvalidError, UnsupportedError
from arraystore.write.assignment import uniform_bits
from arraystore.write.sparse.compressed import Vector, check_compressed, stored_cells
from arraystore.write.sparse.given import as_pair, compressed_cells, coo_cells, streamed_cells
from arraystore.write.sparse.order import batch_cells, in_order, summed

if TYPE_CHECKING:
    from scipy.sparse import sparray

MAX_FILLED = 1 << 32  # cells that one assignment of a value other than zero may fill
_THIN = 8  # a repeated dense value is listed once if under one of its cells in this many is an entry

Finish = Callable[[Cells, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Batches:
    """Entries a batch at a time, with coordinates that count from the source's own corner.

    They may come in any order, unless `order` names the one that they keep: "row", "column" or a grid's.
    `finish` gives the final values of cells once duplicates have been summed. It is also told where the corner lies.
    """

    shape: Shape
    dtype: np.dtype
    batches: Callable[[], Iterator[Cells]]
    duplicates: str = "sum"  # or "none", a promise that no cell comes twice
    order: str | Grid | None = None
    count: int | None = None  # of the entries, about
    finish: Finish | None = None

    def ordered(self, grid: Grid, lo: tuple[int, ...]) -> Generator[Cells, None, None]:
        hi = Region.whole(self.shape).moved(lo).hi
        batches = self._moved(np.array(lo)[:, None])
        kept = self.order is not None and self.order in (grid.plain_order(hi), None if any(lo) else grid)
        found = batches if kept else in_order(batches, grid, hi)
        # After an error, the traceback would keep these generators, and with them their reservations.
        with closing(batches), closing(found):
            for cells in summed(found) if self.duplicates == "sum" else found:
                cells = Cells(cells.coords, self.finish(cells, lo)) if self.finish else cells
                if len(cells := cells.entries()):
                    yield cells

    def _moved(self, offset: np.ndarray) -> Generator[Cells, None, None]:
        for cells in filter(len, self.batches()):
            yield _shifted(cells, offset)

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        """A part as a dense array. Each call goes through all the entries."""
        region = Region.whole(self.shape).part(key)
        part = self.mapped(self.shape, lambda cells: cells.where(region.holds(cells.coords)))
        out = np.zeros(region.shape, self.dtype)
        for cells in part.ordered(Grid.of_cells(len(key)), (0,) * len(key)):
            out[tuple(cells.coords - np.array(region.lo)[:, None])] = cells.values
        return out

    def mapped(self, shape: Shape, move: Callable[[Cells], Cells], *, keeps_order: bool = True) -> "Batches":
        """The entries at other coordinates. Distinct cells must stay distinct."""
        order = self.order if keeps_order and not isinstance(self.order, Grid) else None
        return replace(self, shape=shape, order=order, batches=lambda: map(move, self.batches()))

    def broadcast(self, shape: Shape) -> "Batches":
        """The entries repeated as NumPy repeats a value to fill this shape."""
        own = ((1,) * len(shape) + self.shape)[-len(shape) :]
        once = self.with_shape(own)
        spread = tuple(n if n > 1 and m == 1 else 1 for n, m in zip(shape, own, strict=True))
        copies, step = math.prod(spread), batch_cells(len(shape))
        if copies == 1:
            return once

        def batches() -> Iterator[Cells]:
            total = 0
            for cells in filter(len, map(Cells.entries, once.batches())):
                total += len(cells)
                check_filled(max(total, self.count or 0) * copies)
                for part in split(spread, max(step // len(cells), 1)):
                    offsets = np.mgrid[part].reshape(len(shape), -1, 1)
                    coords = (offsets + cells.coords[:, None]).reshape(len(shape), -1)
                    yield Cells(coords, np.tile(cells.values, offsets.shape[1]))

        return replace(
            once, shape=shape, batches=batches, order=None, count=self.count and self.count * copies
        )

    def with_shape(self, shape: Shape) -> "Batches":
        """The same entries in a shape that has other axes of length 1."""
        if shape == self.shape:
            return self
        old, new = ([axis for axis, length in enumerate(each) if length != 1] for each in (self.shape, shape))

        def move(cells: Cells) -> Cells:
            coords = np.zeros((len(shape), len(cells)), np.int64)
            coords[new] = cells.coords[old]
            return Cells(coords, cells.values)

        return self.mapped(shape, move)

    def then(self, finish: Finish) -> "Batches":
        """The same entries, with one more step at the end."""
        if (first := self.finish) is None:
            return replace(self, finish=finish)
        return replace(self, finish=lambda cells, lo: finish(Cells(cells.coords, first(cells, lo)), lo))

    def cast(self, dtype: np.dtype, cast: Cast) -> "Batches":
        if dtype == self.dtype:
            return self
        return replace(self, dtype=dtype).then(lambda cells, _: cast(cells.values, dtype))

    def watched(self, tell: Callable[[int], None]) -> "Batches":
        """`tell` hears how many more entries have been taken."""

        def batches() -> Iterator[Cells]:
            for cells in self.batches():
                tell(len(cells))
                yield cells

        return replace(self, batches=batches)


def as_batches(data: object, *, any_stored: bool = False) -> Batches | None:
    """The entries of sparse data, or None if it is dense. `any_stored` takes dense stored arrays with fill 0 too."""
    if isinstance(data, Batches):
        return data
    if isinstance(data, Snapshot):
        usable = data.schema.sparse or (any_stored and data.shape and not any(data.schema.fill))
        return from_stored(data, data.schema.domain) if usable else None
    if hasattr(data, "tocoo"):
        return from_scipy(data)
    return _from_backed(data) if hasattr(data, "to_memory") and hasattr(data, "group") else None


def entries_of(values: BoxValues, schema: Schema) -> Batches:
    """Whatever a box holds, as its entries."""
    if isinstance(values, Batches):
        return values
    if isinstance(values, Window) and values.snapshot.schema.sparse:
        return from_stored(values.snapshot, values.region)
    shape, bits = tuple(values.shape), uniform_bits(values)
    if bits == bytes(schema.dtype.itemsize):
        return Batches(shape, schema.dtype, lambda: iter(()), "none", "row")
    repeats = isinstance(values, Broadcast) and math.prod(values.own) < math.prod(shape)
    if isinstance(values, Broadcast):
        own = as_batches(values.value, any_stored=True) or (_from_thin(values.value) if repeats else None)
        if own is not None:
            return own.cast(schema.dtype, values.cast).broadcast(shape)
    if bits is not None or repeats:
        check_filled(math.prod(shape))
    return _from_dense(values, schema.dtype)


def _from_thin(value: object) -> Batches | None:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        count = int(np.count_nonzero(value))
        if _THIN * count < value.size and value.ndim and value.itemsize <= 16:
            return replace(_from_dense(value, value.dtype), count=count)
    return None


def _from_dense(values: BoxValues, dtype: np.dtype) -> Batches:
    shape = tuple(values.shape)

    def batches() -> Iterator[Cells]:
        for part in split(shape, batch_cells(len(shape))):
            yield Cells.of_entries(tuple(s.start for s in part), np.asarray(values[part]))

    return Batches(shape, dtype, batches, "none", "row")


def check_filled(cells: int) -> None:
    if cells > MAX_FILLED:
        raise InvalidError(
            f"this would fill {cells:,} cells of a sparse array; the limit for one assignment is 2**32"
        )


def from_stored(snapshot: Snapshot, region: Region) -> Batches:
    corner, grid = np.array(region.lo)[:, None], snapshot.layout.grid

    def listed() -> Iterator[Cells]:
        found = bands(snapshot, region, None, snapshot.sweep(), 2 * batch_cells(len(corner)))
        return (_shifted(cells, -corner) for _, cells in found)

    def scanned() -> Iterator[Cells]:
        sweep, limit = snapshot.sweep(), batch_cells(len(corner))
        for part, cells in regions(snapshot, thin=True, fits=lambda part: part.size <= limit):
            yield (
                Cells.of_entries(part.lo, snapshot.select(part.selection(), sweep))
                if cells is None
                else cells
            )

    if not snapshot.schema.sparse:
        return Batches(region.shape, snapshot.dtype, scanned, "none")
    order = grid.plain_order(region.hi) or (None if corner.any() else grid)
    return Batches(region.shape, snapshot.dtype, listed, "none", order)


def from_scipy(matrix: "sparray") -> Batches:
    """Takes any of SciPy's formats. The matrix is not changed."""
    shape, dtype = tuple(map(int, matrix.shape)), check_dtype(matrix.dtype)
    if matrix.format not in ("csr", "csc") or len(shape) != 2:
        listed = matrix.tocoo()
        return Batches(shape, dtype, partial(coo_cells, listed, dtype), count=listed.nnz)
    order = "row" if matrix.format == "csr" else "column"
    duplicates = "none" if matrix.has_canonical_format else "sum"
    return Batches(
        shape, dtype, partial(compressed_cells, matrix, dtype, order), duplicates, order, matrix.nnz
    )


def _from_backed(matrix: Any) -> Batches:
    """A sparse matrix that AnnData has left in its HDF5 file or Zarr store."""
    indptr, indices, data = (matrix.group[name] for name in ("indptr", "indices", "data"))
    order, label = "row" if matrix.format == "csr" else "column", f"the backed matrix {matrix.group.name!r}"
    return from_vectors(indptr, indices, data, tuple(matrix.shape), check_dtype(data.dtype), order, label)


def from_vectors(
    indptr: Vector,
    indices: Vector,
    data: Vector,
    shape: Shape,
    dtype: np.dtype,
    order: str,
    label: str,
) -> Batches:
    """A CSR ("row") or CSC ("column") matrix whose three vectors lie in a file."""
    if len(shape) not in (1, 2) or len(data.shape) != 1:
        raise InvalidError(f"{label} is damaged: its shape is {shape}, and that of its values {data.shape}")
    matrix = (1, *shape)[-2:]
    check_compressed(indptr, indices, matrix[order == "column"], data.shape[0], label)
    batches = partial(stored_cells, indptr, indices, data, matrix, dtype, order, label)
    return Batches(matrix, dtype, batches, "none", order, data.shape[0]).with_shape(shape)


def from_stream(stream: object, shape: Shape, dtype: DTypeLike | None) -> Batches:
    """(coordinates, values) pairs. Without a dtype, the first batch's is taken."""
    if hasattr(stream, "shape") or not isinstance(stream, Iterable):
        raise UnsupportedError(
            f"shape= is for an iterable of (coordinates, values) batches, not for {type(stream).__name__}"
        )
    pairs: Iterator[tuple[ArrayLike, ArrayLike]] = map(as_pair, stream)
    if dtype is None:
        first = next(pairs, None)
        dtype = np.float64 if first is None else np.asarray(first[1]).dtype
        pairs = chain([first] if first else [], pairs)
    dtype, unread = check_dtype(dtype), [pairs]

    def batches() -> Iterator[Cells]:
        if not unread:
            raise ConflictError(
                "another writer got in first, and a stream cannot be read twice; save it again"
            )
        yield from streamed_cells(unread.pop(), shape, dtype)

    return Batches(shape, dtype, batches)


def _shifted(cells: Cells, offset: np.ndarray) -> Cells:
    return Cells(cells.coords + offset, cells.values) if offset.any() else cells
