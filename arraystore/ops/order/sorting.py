"""`sort` and `argsort`. Lanes that lie within a block are sorted there, and others into a temporary file."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Literal

import numpy as np

from arraystore.engine.fold import Each, Lane, Steps
from arraystore.engine.graph.indices import Index, as_array, length, replaced, take
from arraystore.engine.graph.nodes import Node, shared
from arraystore.engine.plan import shape_of
from arraystore.engine.sources.source import Source
from arraystore.engine.spool import Spool
from arraystore.ops.expressions import builders, zeros
from arraystore.ops.order import passes
from arraystore.ops.order.keys import NETWORK, key_dtype, keys_of, sorted_keys, values_of
from arraystore.ops.order.spool import Spooled, Spooling
from arraystore.read.external_sort import Sorter, records_of, sort_in_place
from arraystore.read.parts import DECODED_BYTES, Dense, Indices
from arraystore.read.retiler import grown
from arraystore.runtime import allowances, budget
from arraystore.runtime.job import Job
from arraystore.runtime.workers import run_all
from indexes.keys import stable_order

Wanted = Literal["values", "stable values", "places"]
"""A stable sort of values differs in keeping the order of 0.0 and -0.0, and the bits of each NaN."""

_WHAT = "sorting"
_CACHED_CELLS, _TURNED_CELLS = 1 << 16, 1 << 12


def sorted_along(node: Node, axis: int, wanted: Wanted) -> Node:
    if wanted != "places" and node.dtype.kind in "biumMc":  # these have one way only
        wanted = "stable values" if node.dtype.kind == "c" else "values"

    def make() -> Node:
        dtype = _dtype(node.dtype, wanted)
        dense = zeros.with_zeros(node)
        if not (dense.wide or dense.lead in (axis, None)):
            return Sorted(dense, axis, wanted)
        if 0 in (shape := shape_of(node)):
            return builders.constant(np.empty(shape, dtype))
        return Spooled(Spooling("sort", [builders.numbered(node)], _spooled, (axis, wanted)), dtype)

    return shared((Sorted, node, axis, wanted), make)


def _dtype(values: np.dtype, wanted: Wanted) -> np.dtype:
    return np.dtype(np.intp) if wanted == "places" else values


class Sorted(Node):
    def __init__(self, child: Node, axis: int, wanted: Wanted) -> None:
        self.children, self.shape, self.dtype = (child,), child.shape, _dtype(child.dtype, wanted)
        self._axis, self._wanted = axis, wanted
        self._follow(child.lead, child.tile)

    def signature(self) -> Hashable:
        return self._axis, self._wanted

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        axis = self._axis
        return [(self.children[0], (*index[:axis], range(length(self.shape[axis])), *index[axis + 1 :]))]

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        (values,), is_native = blocks, self.dtype.kind in "iuf" and self.dtype.itemsize >= 4
        if self._wanted == "values" and is_native and values.shape[self._axis] > NETWORK:
            found = np.sort(values, self._axis)  # no budget changes this way, so it needs no keys
        else:
            found = _of_block(values, self._axis, self._wanted)
        return take(found, (*map(range, found.shape[: self._axis]), index[self._axis]))


def _of_block(values: np.ndarray, axis: int, wanted: Wanted) -> np.ndarray:
    if not values.size:
        return np.empty(values.shape, _dtype(values.dtype, wanted))
    lanes = passes.as_lanes(values, [axis])
    out = np.empty_like(lanes, _dtype(values.dtype, wanted))
    for some in passes.lane_groups(lanes, _CACHED_CELLS):
        if wanted == "values":
            out[some] = values_of(sorted_keys(lanes[some], signed_zero=True), values.dtype)
        else:
            order = stable_order(keys_of(lanes[some]))
            out[some] = order if wanted == "places" else np.take_along_axis(lanes[some], order, 1)
    return np.moveaxis(out.reshape(np.moveaxis(values, axis, -1).shape), -1, axis)


def _of_box(axis: int, wanted: Wanted, part: Dense) -> tuple[list[int], np.ndarray]:
    return [own[0] for own in part.axes], np.ascontiguousarray(_of_block(part.values, axis, wanted))


def _by_lane(axis: int, part: Dense) -> tuple[Sequence[Indices], np.ndarray]:
    lanes = passes.as_lanes(part.values, [axis])
    out = np.empty(lanes.shape, lanes.dtype)
    for some in passes.lane_groups(lanes.T, _TURNED_CELLS):
        out[:, some] = lanes[:, some]
    return part.axes, out


def _spooled(x: Source, job: Job, axis: int, wanted: Wanted) -> Steps[Spool]:
    dtype, count = _dtype(x.dtype, wanted), x.shape[axis]
    if count <= passes.longest_lane(job):
        box = passes.lane_box(x, [axis], job)
        spool, scratch = Spool(x.shape, dtype, box), dtype.itemsize * math.prod(box) + 32 * count
        fold = Each(_WHAT, partial(_of_box, axis, wanted), lambda found: spool.write(*found), scratch=scratch)
        yield Lane(passes.Boxes(x, box), fold)
        return spool
    lane = replaced([1] * len(x.shape), axis, axis + 1, [count])
    unsorted = Spool(x.shape, x.dtype, lane)
    spool = unsorted if dtype == x.dtype else Spool(x.shape, dtype, lane)

    def write(found: tuple[Sequence[Indices], np.ndarray]) -> None:
        axes, lanes = found
        for corner, values in zip(product(*replaced(axes, axis, axis + 1, [[0]])), lanes, strict=True):
            unsorted.write(corner, values, axes[axis][0])

    nbytes = allowances.BATCH() // 2
    page = x.page if 8 * math.prod(map(min, x.page, x.shape)) <= nbytes else [1] * len(lane)
    box = tuple(map(min, grown(page, x.shape, 8, nbytes), x.shape))
    yield Lane(passes.Boxes(x, box), Each(_WHAT, partial(_by_lane, axis), write, scratch=16 * math.prod(box)))
    _sort_lanes(unsorted, spool, axis, wanted, job)
    return spool


def _sort_lanes(unsorted: Spool, spool: Spool, axis: int, wanted: Wanted, job: Job) -> None:
    """The two may be one spool. Each thread takes a lane if there is room for that, or else all share one."""
    dtype, count = spool.dtype, spool.shape[axis]
    others, keys = replaced(spool.shape, axis, axis + 1, [1]), key_dtype(dtype)
    # Keys alone are sorted in place. Records also need their order and a sorted copy.
    each = keys.itemsize if wanted == "values" else 56 + 96 * (unsorted.dtype.kind == "c")
    step = max(min(DECODED_BYTES, job.memory // (16 * job.threads)) // each, 1 << 10)

    def records(corner: tuple[int, ...], start: int) -> np.ndarray:
        rows = range(start, min(start + step, count))
        values = unsorted.read(replaced([range(i, i + 1) for i in corner], axis, axis + 1, [rows])).ravel()
        if wanted == "values":
            return keys_of(values, signed_zero=True)
        carried = as_array(rows) if wanted == "places" else values
        return records_of(keys_of(values), carried=carried.view(f"V{carried.itemsize}"))

    def in_order(corner: tuple[int, ...], limit: int, threads: int) -> Iterable[np.ndarray]:
        if wanted == "values" and count <= limit:
            lane = np.empty(count, keys)
            for start in range(0, count, step):
                lane[start : start + step] = records(corner, start)
            return [sort_in_place(lane, threads)]
        sorter = Sorter(limit if count <= limit else limit // 2, threads)
        for start in range(0, count, step):
            sorter.add(records(corner, start))
        return sorter.drain()

    def sort(limit: int, threads: int, corner: tuple[int, ...]) -> None:
        done = 0
        for block in in_order(corner, limit, threads):
            for start in range(0, len(block), step):
                some = block[start : start + step]
                own = values_of(some, dtype) if wanted == "values" else some["carried"].copy().view(dtype)
                spool.write(corner, own, done + start)
            done += len(block)

    most = min(job.threads, math.prod(others))
    with budget.reserve(min(allowances.SORT() * 3 // 2, most * each * count)) as room:
        parallel = max(room.nbytes // (each * count), 1)
        work = partial(sort, max(room.nbytes // (parallel * each), 1 << 13), job.threads // parallel)
        run_all(work, list(np.ndindex(others)), parallel)
