"""The values of two versions of an array, wherever the blocks that they share do not prove them equal.

A cell has the value of the newest tile that holds it. So it can differ only if a tile that holds it is in just
one version, or has changed places with another. Those tiles are the **suspects**.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from arraystore.layouts.protocol import Branch, Layer, at_most, gather_cells
from arraystore.model.selection import Points, Region, Selection
from arraystore.model.values import Box, Cells, numbered
from arraystore.read.pending import PendingLayer
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import explaining_damage
from arraystore.runtime import allowances, budget
from arraystore.runtime.job import Job

_BRANCH_BYTES = 1024
_VALUE_BYTES, _AXIS_BYTES = 128, 64  # of scratch for comparing a cell, and for each of its coordinates
_SMALL_REGION = 1 << 14  # cells: cutting it further would save less than it costs
_THIN = 16  # a region whose cells fill less than one in this many is listed rather than painted
_MEANING = "dtype", "order", "layout", "sparse", "bits", "lossy"  # what a block's values depend on


class Pair(NamedTuple):
    """The values in a region, or at (rank, n) coordinates. One value may stand for `repeats` cells of a region."""

    where: Region | np.ndarray
    old: np.ndarray
    new: np.ndarray
    repeats: int = 1


def unshared_values(
    old: Snapshot, new: Snapshot, box: Region, take: Callable[[Pair], None], job: Job
) -> None:
    """Give `take` each cell of `box` that may differ, once."""
    advance = job.counter(box.size)
    with budget.scratch(2 * allowances.BAND(), "comparing versions", tasks=1), explaining_damage(new):
        walk = _Walk(old, new, _suspects(old, new) if box.size else [])
        waiting = [(box, np.arange(len(walk.suspects)))]
        while waiting:
            whole, which = waiting.pop()
            region, which = walk.narrowed(whole, which)
            pairs = walk.read(region, which) if len(which) else []
            if pairs is None:
                waiting += [(half, which) for half in walk.halves(region)[::-1]]
            for pair in pairs or ():
                take(pair)
            advance(whole.size - (region.size if pairs is None else 0))


def _suspects(old: Snapshot, new: Snapshot) -> list[Branch]:
    """Descend both indexes together, past what is in both. Beyond the budget, nodes stand in for their tiles."""
    if (old.schema.fill, old.dtype) != (new.schema.fill, new.dtype):
        return [Branch(old.schema.domain, b"", 0)]
    alike = all(getattr(old.schema, name) == getattr(new.schema, name) for name in _MEANING)
    sides, room = [_top(old), _top(new)], allowances.BAND.count(_BRANCH_BYTES) // 2
    while True:
        shared = sides[0].keys() & sides[1].keys() if alike else set()
        nodes = [
            (side, each) for side in sides for each in side.values() if each.below and each.key not in shared
        ]
        if not nodes or sum(map(len, sides)) > room:
            break
        for side, node in nodes:
            if node.below and sum(map(len, sides)) <= room:
                del side[node.key]
                for child in node.below():
                    side[child.key] = max(child, side.get(child.key, child), key=lambda each: each.layer)
    found = [each for side in sides for each in side.values() if each.key not in shared]
    highest = -1  # in the new version, of the shared branches in earlier layers of the old
    for _, group in groupby(sorted((sides[0][key].layer, key) for key in shared), lambda each: each[0]):
        moved = [sides[1][key] for _, key in group]
        found += [each for each in moved if each.layer < highest]
        highest = max(highest, *(each.layer for each in moved))
    return found


def _top(snapshot: Snapshot) -> dict[bytes, Branch]:
    """The top of the index, and over it the writes that are not in blocks yet."""
    branches = snapshot.layout.branches(snapshot.root) if snapshot.root else []
    for layer, write in enumerate(snapshot.pending, len(branches)):
        if isinstance(write, Box):
            key = str(write.region).encode() + np.asarray(write.values).tobytes()
            branches.append(Branch(write.region, key, layer))
        elif len(write):
            key, listed = write.coords.tobytes() + write.values.tobytes(), partial(PendingLayer, write)
            branches.append(Branch(Region.of_cells(write.coords), key, layer, None, len(write), listed))
    return {each.key: each for each in branches}


class _Walk:
    """Reads a region in the cheapest way that its suspects allow, or says that it must be cut."""

    def __init__(self, old: Snapshot, new: Snapshot, suspects: list[Branch]) -> None:
        self.suspects, self._rank = suspects, new.schema.rank
        self._sides = [(old, old.sweep()), (new, new.sweep())]
        boxes = np.array([each.box for each in suspects], np.int64).reshape(-1, 2, self._rank)
        self._lo, self._hi = boxes[:, 0], boxes[:, 1]
        self._counts = np.array([each.cells for each in suspects], float)
        self._most_painted = allowances.BAND.count(_VALUE_BYTES)
        self._most_listed = allowances.BAND.count(_VALUE_BYTES + _AXIS_BYTES * self._rank)
        self._grid = new.layout.grid if new.layout.grid == old.layout.grid else None

    def narrowed(self, region: Region, which: np.ndarray) -> tuple[Region, np.ndarray]:
        """The suspects that meet a region, and its part around them."""
        lo, hi = np.maximum(self._lo[which], region.lo), np.minimum(self._hi[which], region.hi)
        met = (lo < hi).all(axis=1)
        return Region.around(np.hstack([lo, hi])[met], self._rank) if met.any() else region, which[met]

    def halves(self, region: Region) -> tuple[Region, Region]:
        """In storage order. If the versions have different orders, near-cubes suit both."""
        if self._grid:
            return self._grid.cell_halves(region)
        axis = region.shape.index(max(region.shape))
        cut = (region.lo[axis] + region.hi[axis]) // 2
        return region.along(axis, region.lo[axis], cut), region.along(axis, cut, region.hi[axis])

    def read(self, region: Region, which: np.ndarray) -> list[Pair] | None:
        lo, hi, counts = self._lo[which], self._hi[which], self._counts[which]
        inside = (np.minimum(hi, region.hi) - np.maximum(lo, region.lo)).astype(float)
        selection, few = region.selection(), min(self._most_listed, region.size // _THIN)
        small = region.size <= min(_SMALL_REGION, self._most_painted)
        if counts.all():  # only their own cells can differ
            if (counts * (inside / (hi - lo)).prod(axis=1)).sum() <= few:
                layers = [listed(selection) for i in which.tolist() if (listed := self.suspects[i].listed)]
                if (batches := at_most(self._listed(layers), few)) is not None:
                    return self._at(batches)
        elif not small and 2 * inside[counts == 0].prod(axis=1).sum() < region.size:
            return None
        else:
            layers = [layer for side, _ in self._sides for layer in side.layers(selection)]
            dense = any(layer.dense for layer in layers)
            if not dense and (batches := gather_cells(layers, region, few, self._sides[1][1])) is not None:
                pairs = self._at(batches)
                rest = region.size - sum(len(pair.old) for pair in pairs)
                old, new = (side.schema.filled((1,) * self._rank) for side, _ in self._sides)
                return [*pairs, Pair(region, old, new, rest)]
        if region.size > self._most_painted:
            return None
        return [self._pair(region, selection)]

    def _listed(self, layers: list[Layer]) -> Iterator[Cells]:
        return (batch for layer in layers for batch in layer.cells(self._sides[1][1]))

    def _at(self, batches: list[Cells]) -> list[Pair]:
        if not batches:
            return []
        points = Points(numbered(np.concatenate([batch.coords for batch in batches], axis=1))[0])
        return [self._pair(points.coords, points)]

    def _pair(self, where: Region | np.ndarray, selection: Selection) -> Pair:
        old, new = (side.select(selection, sweep) for side, sweep in self._sides)
        return Pair(where, old, new)
