"""`sort` and `argsort`. Lanes that lie within a block are sorted there, and others into a temporary file."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Literal

import numpy as np

from arraystore.engine.fold import Each, Lane, Steps
from arraystore.engine.graph.indices import Index, length, take
from arraystore.engine.graph.nodes import Node, shared
from arraystore.engine.plan import shape_of
from arraystore.engine.sources.source import Source
from arraystore.ops.expressions import builders, zeros
from arraystore.ops.order import passes
from arraystore.ops.order.keys import NETWORK, key_dtype, keys_of, sorted_keys, values_of
from arraystore.ops.order.spool import Spool, Spooled, Spooling
from arraystore.read.external_sort import Sorter, records_of
from arraystore.read.parts import DECODED_BYTES, Dense
from arraystore.runtime import allowances, budget
from arraystore.runtime.job import Job
from indexes.keys import stable_order

Wanted = Literal["values", "stable values", "places"]
"""A stable sort of values differs in keeping the order of 0.0 and -0.0, and the bits of each NaN."""

_WHAT = "sorting"
_CACHED_CELLS = 1 << 16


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


def _records(axis: int, wanted: Wanted, part: Dense) -> tuple[list[int], np.ndarray]:
    values, corner = part.values.ravel(), [own[0] for own in part.axes]
    if wanted == "values":
        return corner, keys_of(values, signed_zero=True)
    carried = np.arange(corner[axis], corner[axis] + len(values)) if wanted == "places" else values
    return corner, records_of(keys_of(values), carried=carried.view(f"V{carried.itemsize}"))


def _spooled(x: Source, job: Job, axis: int, wanted: Wanted) -> Steps[Spool]:
    dtype, count = _dtype(x.dtype, wanted), x.shape[axis]
    if count <= passes.longest_lane(job):
        box = passes.lane_box(x, [axis], job)
        spool, scratch = Spool(x.shape, dtype, box), dtype.itemsize * math.prod(box) + 32 * count
        fold = Each(_WHAT, partial(_of_box, axis, wanted), lambda found: spool.write(*found), scratch=scratch)
        yield Lane(passes.Boxes(x, box), fold)
        return spool
    spool = Spool(x.shape, dtype, tuple(count if a == axis else 1 for a in range(len(x.shape))))
    # Keys alone are held, joined and turned back into values. Records also need their order and a sorted copy.
    each = 2 * key_dtype(x.dtype).itemsize if wanted == "values" else 56 + 8 * (x.dtype.kind == "c") * 12
    with budget.reserve(min(allowances.SORT(), each * count)) as room:
        sorter = Sorter(max(room.nbytes // each, 1 << 12), job.threads)
        step = min(DECODED_BYTES, job.memory // 8) // each * 2

        def add(found: tuple[list[int], np.ndarray]) -> None:
            corner, records = found
            sorter.add(records)
            done = 0
            for block in sorter.drain() if corner[axis] + len(records) == count else ():
                for start in range(0, len(block), step):
                    some = block[start : start + step]
                    own = values_of(some, dtype) if wanted == "values" else some["carried"].copy().view(dtype)
                    spool.write(corner, own, done + start)
                done += len(block)

        box = tuple(step if a == axis else 1 for a in range(len(x.shape)))
        yield Lane(
            passes.Boxes(x, box, axis), Each(_WHAT, partial(_records, axis, wanted), add, scratch=each * step)
        )
    return spool
