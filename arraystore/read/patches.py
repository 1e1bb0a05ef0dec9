"""Patches: the cells and small tiles that newer writes lay over an array's stored rows.

This finds, from the layers, which tile supplies each stretch of rows and which rows are patched. Scans turn that
into parts, and gathers into the tables of `kernels.resident_rows`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.listing import listed
from arraystore.layouts.protocol import Layer
from arraystore.layouts.tiles import POINTER, DenseTiles, SparseTiles, located
from arraystore.model.selection import Region
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF
from arraystore.tiles.tile import Encoded

NO_TILE = -1
NO_ARENA = np.empty(0, np.uint8)
# Mirrors Patch in kernels/read/resident.hpp.
PATCH = np.dtype([("row", "<i8"), ("offset", "<u4"), ("size", "<u4"), ("page", "<u4"), ("start", "<u4")])

_FILTER_BITS = 32  # for each patched row


class Stretches(NamedTuple):
    """Rows `edges[i]` up to `edges[i + 1]` come from `owners[i]`. Neighbours have different owners."""

    edges: np.ndarray
    owners: np.ndarray

    @staticmethod
    def newest(start: int, stop: int, layers: Sequence[np.ndarray]) -> "Stretches":
        """Each layer, oldest first, is a table of a first row, an end and an owner. Rows in none have `NO_TILE`."""
        ends = [table[:, :2].clip(start, stop) for table in layers]
        edges = np.unique(np.concatenate([[start, stop], *(each.ravel() for each in ends)]))
        owners = np.full(len(edges) - 1, NO_TILE)
        for table, own in zip(layers, ends, strict=True):
            runs = edges.searchsorted(own)
            owners[expanded(runs)] = table[:, 2].repeat(runs[:, 1] - runs[:, 0])
        firsts = np.flatnonzero(np.diff(owners, prepend=NO_TILE - 1))
        return Stretches(np.append(edges[firsts], stop), owners[firsts])

    def of(self, owner: int) -> np.ndarray:
        """Its runs of rows, as pairs of a start and a stop."""
        own = np.flatnonzero(self.owners == owner)
        return np.column_stack([self.edges[own], self.edges[own + 1]])


def expanded(runs: np.ndarray) -> np.ndarray:
    """Every number in some pairs of a start and a stop."""
    counts = runs[:, 1] - runs[:, 0]
    return np.asarray(np.arange(counts.sum()) + (runs[:, 1] - counts.cumsum()).repeat(counts))


def spanning(table: np.ndarray, region: Region, major: int) -> np.ndarray:
    """Which tiles have exactly the region's bounds on every axis but the major one."""
    rank = len(region.lo)
    others = [column for column in range(2 * rank) if column % rank != major]
    return np.asarray((table[:, others] == np.array([*region.lo, *region.hi])[others]).all(axis=1))


def touched(layer: Layer, axis: int, sweep: Sweep | None) -> np.ndarray:
    """The indices on one axis at which a layer of scattered cells has a selected one. Some may repeat."""
    if not isinstance(layer, SparseTiles):
        found = [np.unique(cells.coords[axis]) for cells in listed(layer, sweep)]
    else:
        found, packed, item = [], layer.selection.packed, layer.schema.dtype.itemsize

        def add(tiles: tuple, pages: tuple, tasks: np.ndarray) -> None:
            found.append(np.frombuffer(kernels.touched(tiles, pages, tasks, packed, axis, item), np.int64))

        layer.visit(add, sweep)
    return np.concatenate([np.empty(0, np.int64), *found])


class InMemory(NamedTuple):
    """An encoded tile that is in no store, as kernels take held ones."""

    tiles: tuple
    pages: tuple
    tasks: np.ndarray

    @staticmethod
    def of(tile: Encoded, locate: Callable[[tuple], tuple[bytes, bytes]]) -> "InMemory":
        pages = np.zeros(len(tile.bounds) - 1, REF)
        pages["size"] = np.diff(tile.bounds)
        block = b"".join([pages.tobytes(), tile.header.pack(), tile.shared])
        ref = np.zeros(1, REF)
        ref["size"], ref["children"] = len(block), len(pages)
        tiles = (NO_ARENA, block, np.zeros(1, np.int64), ref)
        refs, tasks = located(locate(tiles))
        return InMemory(tiles, (NO_ARENA, tile.data, tile.bounds[tasks[:, 1]], refs), tasks)

    @property
    def nbytes(self) -> int:
        return len(self.tiles[1]) + len(self.pages[1]) + self.pages[3].nbytes + 2 * self.tasks.nbytes


class RowIndex(NamedTuple):
    """Where every row of a dense array lies: the arguments of `kernels.resident_rows`. It holds no values."""

    bands: bytes
    filter: bytes = b""
    patches: bytes = b""
    patch_pages: bytes = b""

    @staticmethod
    def of(layers: Sequence[Layer], domain: Region, most_bytes: int) -> "RowIndex | None":
        """Given the layers of the whole array. None if no tile holds whole rows, or the patches are too many."""
        rank = len(domain.lo)
        dense = [(depth, layer.table) for depth, layer in enumerate(layers) if isinstance(layer, DenseTiles)]
        whole = [spanning(table, domain, 0) for _, table in dense]
        if not any(each.any() for each in whole):
            return None
        tiles, first, owned = np.concatenate([table for _, table in dense]), 0, []
        for (_, table), spans in zip(dense, whole, strict=True):
            numbers = np.where(spans, np.arange(len(table)) + first, NO_TILE)
            owned.append(np.column_stack([table[:, 0], table[:, rank], numbers]))
            first += len(table)
        edges, owners = Stretches.newest(0, domain.hi[0], owned)
        own = tiles[np.append(owners, NO_TILE)] * (np.append(owners, NO_TILE) != NO_TILE)[:, None]
        bands = np.column_stack([edges, own[:, 0], own[:, rank], own[:, POINTER:]]).tobytes()
        if len(dense) == len(layers):
            return RowIndex(bands)

        depths = np.repeat([depth for depth, _ in dense], [len(table) for _, table in dense])[owners]
        patches, pages, room = list[np.ndarray](), list[np.ndarray](), most_bytes
        for depth, layer in enumerate(layers):
            if isinstance(layer, SparseTiles):
                if (found := _listed(layer, pages, room)) is None:
                    return None
                patches.append(found[depths[edges.searchsorted(found["row"], "right") - 1] < depth])
                room -= patches[-1].nbytes
        found = np.concatenate(patches)
        found = found[found["row"].argsort(kind="stable")]
        bits = np.zeros(8 << (min(_FILTER_BITS * len(found), domain.hi[0]) // 8).bit_length(), bool)
        bits[found["row"] & (len(bits) - 1)] = True
        filter = np.packbits(bits, bitorder="little").tobytes()
        return RowIndex(bands, filter, found.tobytes(), b"".join(refs.tobytes() for refs in pages))

    @property
    def nbytes(self) -> int:
        return sum(map(len, self))


def _listed(layer: SparseTiles, pages: list[np.ndarray], room: int) -> np.ndarray | None:
    """A layer's patches, whose pages are added to `pages`. None if they outgrow `room`, or cannot be pointed at."""
    shape, item = np.array(layer.schema.extent, np.int64), layer.schema.dtype.itemsize
    found, first = [np.empty(0, PATCH)], sum(map(len, pages))

    def add(tiles: tuple, held: tuple, tasks: np.ndarray) -> None:
        nonlocal room, first
        if room < 0 or (own := kernels.list_patches(tiles, held, tasks, shape, item)) is None:
            room = -1
            return
        found.append(np.frombuffer(own, PATCH).copy())
        found[-1]["page"] += first
        pages.append(held[3])
        room, first = room - 2 * len(own), first + len(tasks)  # sorting them takes a copy

    layer.visit(add, None)
    return np.concatenate(found) if room >= 0 else None
