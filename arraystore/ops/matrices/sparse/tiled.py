"""The product of two sparse panels, as tasks that each finish some rows of it.

| Tile of a | Tile of b | Kernel | Adds to |
|---|---|---|---|
| dense | dense | BLAS | a dense result tile |
| sparse | dense | `add_sparse_dense` | a dense result tile |
| dense | sparse | `add_dense_sparse`, if the tiles that it feeds are estimated to be dense | those tiles |
| any other | sparse | `multiply_rows` | a row's accumulator, which also turns the dense tiles into entries |

Invariants:
1. Every pair of entries is multiplied once: `rest` and `tiles` share no entry of b, and `multiply_rows` skips
   the tiles of a that `add_dense_sparse` took.
2. The sums and marks of a workspace in `_spare` are zero. One that an error interrupts is not put back.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.ops.matrices.sparse import density
from arraystore.ops.matrices.sparse.panels import Csr, Panel
from arraystore.runtime.workers import run_all

_PADDING = 8  # cells after each row of a dense tile, so that its columns do not share sets of the cache
_LEAST_COST, _MOST_COST = 5e5, 2e7  # of a task: worth waking a thread for, and soon over after Ctrl-C
_LEAST_BLAS_ROWS = 128
_TASKS_EACH = 4
_FEW_ENTRIES = 1 << 15
_NONE = np.zeros(0, np.int64)


class Task(NamedTuple):
    top: int
    bottom: int
    cost: float


class Rows(NamedTuple):
    """Finished rows, numbered as the panels' rows and columns are."""

    top: int
    lengths: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class _Workspace(NamedTuple):
    sums: np.ndarray
    marks: np.ndarray
    columns: np.ndarray  # the free end of a block of finished rows
    values: np.ndarray


class _Band(NamedTuple):
    """The dense work of one row of result tiles."""

    stripes: np.ndarray  # its dense tiles
    places: np.ndarray  # the column of the buffer at which each of its tiles starts, or -1
    pitch: int
    # Each step is a tile of a, the dense tiles that it meets, and whether it takes the rest.
    steps: list[tuple[int, list[int], bool]]
    skipped: np.ndarray


def row_bytes(width: int, item: int) -> int:
    """What a task needs, beyond its room, for one row of the result however full."""
    return width * (3 * item + 5)


class TiledProduct:
    """The dense tiles of `b` take at most `room` bytes, and each task `task_room` and `row_bytes`."""

    def __init__(self, a: Panel, b: Panel, room: int, task_room: int, parallel: int) -> None:
        self.a, self.width, self.depth = a.csr, len(b.columns), len(b.rows)
        self.dtype, self.task_room = a.csr.values.dtype, task_room
        self.choice = choice = density.choose(a, b, room)
        self.rest, self.tiles = b.csr, dict[tuple[int, int], np.ndarray]()
        self._spare: list[_Workspace] = []
        if choice.b_dense.any():
            self._split(b.csr, parallel)
        feeds = (choice.b_counts > 0) & ~choice.b_dense
        busy = choice.a_dense.any(axis=1) | (choice.a_counts @ choice.b_dense.any(axis=1) > 0)
        self.bands = {i: band for i in np.flatnonzero(busy).tolist() if (band := self._band(i, feeds))}
        self.tasks = sorted(self._tasks(len(a.rows), parallel), key=lambda task: -task.cost)

    def rows(self, task: Task) -> Iterator[Rows]:
        """A task's rows, in parts that fit its room."""
        top, shift = task.top, self.choice.shift
        band = self.bands.get(top >> shift)
        dense = np.zeros((task.bottom - top, band.pitch if band else 0), self.dtype)
        if band:
            self._add_dense_pairs(band, top, dense)
        skipped, stripes = (band.skipped, band.stripes) if band else (_NONE, _NONE)
        while top < task.bottom:
            space = self._workspace()
            lengths = np.empty(task.bottom - top, np.int64)
            given = self.a.code, *self.a, *self.rest, top, shift, skipped, stripes, dense[top - task.top :]
            done, count = kernels.spgemm.multiply_rows(
                *given, dense.shape[1], space.sums, space.marks, lengths, space.columns, space.values
            )
            self._spare.append(space._replace(columns=space.columns[count:], values=space.values[count:]))
            yield Rows(top, lengths[:done], space.columns[:count], space.values[:count])
            top += done

    def _workspace(self) -> _Workspace:
        """One with room for any row."""
        try:
            space = self._spare.pop()
        except IndexError:
            marks = np.zeros(-(-self.width // 512) * 9, np.uint64)
            space = _Workspace(np.zeros(self.width, self.dtype), marks, _NONE, _NONE)
        if len(space.values) > self.width:
            return space
        # One large block, which the tasks fill in turn, takes far fewer page faults than one for each.
        item = self.dtype.itemsize
        count = self.task_room // 2 // (item + 4) + self.width + 1
        if not len(space.values) and self.choice.entries.sum() < _FEW_ENTRIES:
            count = min(count, _FEW_ENTRIES + self.width + 1)
        block = np.empty(count * (item + 4), np.uint8)
        return space._replace(
            values=block[: count * item].view(self.dtype), columns=block[count * item :].view(np.int32)
        )

    def _span(self, tile: int, length: int) -> tuple[int, int]:
        return tile << self.choice.shift, min((tile + 1) << self.choice.shift, length)

    def _split(self, b: Csr, parallel: int) -> None:
        dense, shift = self.choice.b_dense, self.choice.shift
        count = int(self.choice.b_counts[~dense].sum())
        self.rest = Csr(np.zeros_like(b.starts), np.empty(count, np.int32), np.empty(count, self.dtype))
        if count:
            kernels.spgemm.drop_tiles(*b, self.dtype.itemsize, shift, dense.shape[1], dense, *self.rest)

        def expand(place: list[int]) -> None:
            k, j = place
            left, right = self._span(j, self.width)
            self.tiles[k, j] = b.expanded(
                *self._span(k, self.depth), left, right, _PADDING + (left - right) % 8
            )

        places = np.argwhere(dense).tolist()
        run_all(expand, places, parallel if len(places) << 2 * shift > 1 << 19 else 1)

    def _band(self, i: int, feeds: np.ndarray) -> _Band | None:
        choice = self.choice
        taken = choice.a_dense[i] & feeds.any(axis=1)
        for k in np.flatnonzero(taken).tolist():
            taken[k] = choice.estimate[i, feeds[k]].mean() >= density.WRITE_DENSITY
        pairs = choice.b_dense & (choice.a_counts[i] > 0)[:, None]
        dense = pairs.any(axis=0) | feeds[taken].any(axis=0)
        stripes = np.flatnonzero(dense)
        if not stripes.size:
            return None
        places = np.where(dense, (dense.cumsum() - 1) << choice.shift, -1)
        left, right = self._span(int(stripes[-1]), self.width)
        steps = [
            (k, np.flatnonzero(pairs[k]).tolist(), bool(taken[k]))
            for k in np.flatnonzero(pairs.any(axis=1) | taken).tolist()
        ]
        return _Band(stripes, places, int(places.max()) + right - left, steps, taken | ~feeds.any(axis=1))

    def _tasks(self, height: int, parallel: int) -> Iterator[Task]:
        """Heavy rows of tiles are cut, and light ones with no dense work are joined."""
        choice = self.choice
        target = min(max(choice.costs.sum() / (_TASKS_EACH * parallel), _LEAST_COST), _MOST_COST)
        light: Task | None = None
        for i, (cost, entries) in enumerate(zip(choice.costs.tolist(), choice.entries.tolist(), strict=True)):
            (top, bottom), band = self._span(i, height), self.bands.get(i)
            if light is not None and (band or light.cost + cost > target):
                yield light
                light = None
            if band is None and cost <= target:
                if light is not None:
                    light = Task(light.top, bottom, light.cost + cost)
                elif entries:
                    light = Task(top, bottom, cost)
                continue
            step = math.ceil((bottom - top) / max(round(cost / target), 1))
            if band:
                step = max(step, _LEAST_BLAS_ROWS) if choice.a_dense[i].any() else step
                cells = band.pitch + (2 << choice.shift)  # and a tile of a, and BLAS's result
                step = max(min(step, self.task_room // 2 // (cells * self.dtype.itemsize)), 1)
            for start in range(top, bottom, step):
                share = min(step, bottom - start) / (bottom - top)
                yield Task(start, min(start + step, bottom), cost * share)
        if light is not None:
            yield light

    def _add_dense_pairs(self, band: _Band, top: int, c: np.ndarray) -> None:
        a, shift, bottom, flat = self.a, self.choice.shift, top + len(c), c.reshape(-1)
        for k, stripes, takes_rest in band.steps:
            inner = self._span(k, self.depth)
            blas = self.choice.a_dense[top >> shift, k] and self.dtype.kind in "fc"
            tile = a.expanded(top, bottom, *inner) if takes_rest or blas else c[:0]
            if takes_rest:
                kernels.spgemm.add_dense_sparse(
                    a.code, tile, tile.shape[1], len(c), *self.rest, *inner, shift, band.places, c, band.pitch
                )
            for j in stripes:
                b, at = self.tiles[k, j], int(band.places[j])
                width = min(1 << shift, self.width - (j << shift))
                if blas:
                    with np.errstate(invalid="ignore", over="ignore"):
                        c[:, at : at + width] += tile @ b[:, :width]
                else:
                    kernels.spgemm.add_sparse_dense(
                        a.code, *a, top, bottom, *inner, b, b.shape[1], flat[at:], band.pitch, width
                    )
