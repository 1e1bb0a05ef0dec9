"""Reading a source in tiles of one shape when it is stored in chunks of another.

Asked naively, a column of row chunks decodes every chunk, and so does the next column. `retiled` puts
the cheapest remedy in between: nothing, a band of chunks in memory, or a pass through a temporary file.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from arraystore.model.selection import Region
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances, budget
from arraystore.runtime.workers import ordered_map
from arraystore.storage.disk.local import scratch_folder
from arraystore.storage.disk.scratch import ScratchFile
from arraystore.tiles.numbers import as_bytes

Shape = tuple[int, ...]
Read = Callable[[Region], np.ndarray]

_PAGE_BYTES = 64 << 10
_NEARLY_ONCE = 1.3
_CHEAPER_THAN_A_FILE = 2.5  # decodings of each chunk


@dataclass(frozen=True)
class Chunked:
    """A source for `save` that decodes whole chunks. `read` is called from one thread, with no empty region.

    A 0-d source is asked for the only cell of a vector. Outside `stored`, every cell is `fill_value`.
    """

    shape: Shape
    dtype: np.dtype
    chunks: Shape | None  # None if any region costs only its own cells
    read: Read
    fill_value: np.generic | None = None
    stored: Region | None = None

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        if not self.shape:
            return self.read(Region.whole((1,))).reshape(())
        return self.read(Region.whole(self.shape).part(key))


def cut(region: Region, steps: Sequence[int]) -> Iterator[Region]:
    """The region's part in each box of a grid that starts at zero, in row-major order."""
    if not region.size:
        return
    starts = [range(a - a % n, b, n) for a, b, n in zip(region.lo, region.hi, steps, strict=True)]
    for corner in itertools.product(*starts):
        yield Region(corner, tuple(a + n for a, n in zip(corner, steps, strict=True))).meet(region)


def grown(chunks: Sequence[int], extent: Sequence[int], item: int, nbytes: int | None = None) -> Shape:
    """Whole chunks that make up about `nbytes`, or else the `BLOCK` allowance, taken along the last axes first."""
    block, nbytes = [max(int(side), 1) for side in chunks], allowances.BLOCK() if nbytes is None else nbytes
    for axis in reversed(range(len(block))):
        room = nbytes // (max(math.prod(map(min, block, extent)), 1) * item)
        block[axis] *= max(min(room, -(-extent[axis] // block[axis])), 1)
    return tuple(block)


def decodings(region: Region, chunks: Sequence[int], tile: Sequence[int]) -> float:
    """How many tiles meet a chunk, on average."""

    def boxes(lo: int, hi: int, step: int) -> int:
        return (hi - 1) // step - lo // step + 1

    return math.prod(
        (boxes(a, b, c) + boxes(a, b, t) - boxes(a, b, math.lcm(c, t))) / boxes(a, b, c)
        for a, b, c, t in zip(region.lo, region.hi, chunks, tile, strict=True)
    )


def retiled(read: Read, region: Region, dtype: np.dtype, chunks: Shape, tile: Shape, folder: str) -> Read:
    """Like `read`, for one thread that takes the region tile by tile. Temporary files go in `folder`."""
    times = decodings(region, chunks, tile)
    if times <= _NEARLY_ONCE:
        return read
    band_bytes = min(chunks[0], region.shape[0]) * math.prod(region.shape[1:]) * dtype.itemsize
    whole_rows = all(
        a // n == (b - 1) // n for a, b, n in list(zip(region.lo, region.hi, tile, strict=True))[1:]
    )
    if whole_rows and band_bytes <= allowances.UNSPLIT():
        return _Bands(read, region, dtype, chunks, band_bytes)
    return read if times <= _CHEAPER_THAN_A_FILE else Staged(read, region, dtype, chunks, tile, folder)


def staged(
    read: Read, region: Region, dtype: np.dtype, pages: Shape, stored: int, tile: Shape, folder: str
) -> Read:
    """Like `retiled`, for a `read` that is safe across threads and takes pages of `stored` bytes from the pool."""
    times = decodings(region, pages, tile)
    # The file holds raw cells, so a source that is mostly empty is cheaper to read again.
    thin = times * stored < region.size * dtype.itemsize // 4
    if times <= _CHEAPER_THAN_A_FILE or stored <= allowances.UNSPLIT() or thin:
        return read
    return Staged(read, region, dtype, pages, tile, folder)


def page_shape(snapshot: Snapshot) -> Shape:
    """About the box that one page covers."""
    schema = snapshot.schema
    page = list(map(min, schema.tile, schema.extent))
    if schema.order in ("row", "column"):
        major = 0 if schema.order == "row" else -1
        row_bytes = math.prod(page) // page[major] * schema.dtype.itemsize
        page[major] = min(page[major], 1 << max((_PAGE_BYTES // row_bytes).bit_length() - 1, 0))
    return tuple(page)


class _Bands:
    """Keeps the last band of chunks, which serves the tiles of whole rows that follow."""

    def __init__(self, read: Read, region: Region, dtype: np.dtype, chunks: Shape, nbytes: int) -> None:
        self._read, self._region, self._dtype, self._rows = read, region, dtype, chunks[0]
        self._block = grown(chunks, region.hi, dtype.itemsize)
        self._reservation = budget.reserve(nbytes, nbytes, "a band of chunks")
        self._band: Region | None = None
        self._values = np.empty((min(chunks[0], region.shape[0]), *region.shape[1:]), dtype)

    def __call__(self, wanted: Region) -> np.ndarray:
        out = np.empty(wanted.shape, self._dtype)
        for start in range(wanted.lo[0] - wanted.lo[0] % self._rows, wanted.hi[0], self._rows):
            band = self._region.along(0, start, start + self._rows).meet(self._region)
            if band != self._band:
                self._band = None
                for block in cut(band, self._block):
                    self._values[block.slices(band.lo)] = self._read(block)
                self._band = band
            part = band.meet(wanted)
            out[part.slices(wanted.lo)] = self._values[part.slices(band.lo)]
        return out


class Staged:
    """Reads every chunk once into a nameless file, in which each tile's cells lie together."""

    def __init__(
        self, read: Read, region: Region, dtype: np.dtype, chunks: Shape, tile: Shape, folder: str
    ) -> None:
        self._region, self._dtype = region, dtype
        # Tiny tiles are grouped, or the file would be written a few bytes at a time.
        small = math.prod(map(min, tile, region.shape)) * dtype.itemsize < allowances.BLOCK() // 8
        self._tile = grown(tile, region.hi, dtype.itemsize * 8) if small else tile
        self._block = grown(chunks, region.hi, dtype.itemsize)
        nbytes = math.prod(map(min, self._block, region.shape)) * dtype.itemsize
        with budget.scratch(2 * nbytes, f"reading chunks of shape {chunks}", tasks=2) as parallel:
            self._file = ScratchFile(scratch_folder(folder))

            def write(found: tuple[Region, np.ndarray]) -> None:
                block, values = found
                for offset, _, there, _ in self._pieces(block):
                    self._file.write(as_bytes(np.ascontiguousarray(values[there])).data, offset)

            # This thread decodes the next block while others write the last.
            for _ in ordered_map(
                write, ((block, read(block)) for block in cut(region, self._block)), parallel
            ):
                pass

    def __call__(self, wanted: Region) -> np.ndarray:
        """Safe across threads."""
        out = np.empty(wanted.shape, self._dtype)
        for offset, shape, there, within in self._pieces(wanted):
            data = self._file.read(math.prod(shape) * out.itemsize, offset)
            out[there] = np.ndarray(shape, self._dtype, data)[within]
        return out

    def _pieces(self, wanted: Region) -> Iterator[tuple[int, Shape, tuple[slice, ...], tuple[slice, ...]]]:
        """A piece is the cells that share both a tile and a block. For each that meets `wanted`: where it begins in
        the file, its shape, and where the two meet, in `wanted` and in the piece.
        """
        outer, region = self._region.shape, self._region
        axes = zip(wanted.lo, wanted.hi, region.lo, region.hi, self._tile, self._block, strict=True)
        for runs in itertools.product(*itertools.starmap(_runs, axes)):
            tile_at, tile, piece_at, piece, there, within = zip(*runs, strict=True)
            cells = _cells_before(tile_at, tile, outer) + _cells_before(piece_at, piece, tile)
            yield cells * self._dtype.itemsize, piece, there, within


def _runs(
    start: int, stop: int, lo: int, hi: int, tile: int, block: int
) -> Iterator[tuple[int, int, int, int, slice, slice]]:
    """`Staged._pieces` along one axis: each tile's place and length, the piece's within it, and the two slices."""
    at = start
    while at < stop:
        first, last = max(at - at % tile, lo), min(at - at % tile + tile, hi)
        a, b = max(at - at % block, first), min(at - at % block + block, last)
        end = min(b, stop)
        yield (
            first - lo,
            last - first,
            a - first,
            b - a,
            slice(at - start, end - start),
            slice(at - a, end - a),
        )
        at = end


def _cells_before(corner: Shape, inner: Shape, outer: Shape) -> int:
    """The cells of the parts that `cut` yields before the one of shape `inner` at `corner`."""
    cells, across = 0, 1
    for at, side, whole in zip(corner, inner, outer, strict=True):
        cells, across = cells * whole + at * across, across * side
    return cells
