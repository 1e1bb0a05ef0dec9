"""Looking values up in a sorted vector, and finding the cells that are not zero."""

import math
from functools import partial
from typing import Literal

import numpy as np

from arraystore.engine.fold import Each, Lane, Steps
from arraystore.engine.graph.nodes import Node, digest, shared
from arraystore.engine.sources.feeds import ROWS
from arraystore.engine.sources.source import Source
from arraystore.engine.spool import Spool
from arraystore.model.values import Cells
from arraystore.ops.expressions import builders
from arraystore.ops.order import passes
from arraystore.ops.order.counting import as_bins, tally
from arraystore.ops.order.keys import keys_of, ranks_among, successors
from arraystore.ops.order.spool import Spooled, Spooling
from arraystore.read.parts import Dense, Sparse
from arraystore.read.retiler import grown
from arraystore.runtime.job import Job
from indexes.keys import stable_order

Question = Literal["left", "right", "isin", "place"]
"""A side of `searchsorted`; whether a value is there, which NaN never is; or where one lies that is there."""

# A search of a stored vector reads so many cells without halving them.
_CELLS_FOR_A_QUERY, _MOST_CELLS = 1 << 12, 1 << 16


class Lookup:
    """An element-wise function that asks about values in a sorted vector. Both are compared as `dtype`."""

    def __init__(self, vector: np.ndarray, dtype: np.dtype, question: Question) -> None:
        self._dtype, self._question, self._length = dtype, question, len(vector)
        own = np.array(vector[vector == vector] if question == "isin" else vector, dtype)
        keys = keys_of(own)[question == "place" :]
        if dtype.kind != "c" and question == "left":
            keys = successors(keys)
        elif (
            dtype.kind != "c" and question == "isin"
        ):  # a member then has an odd number of edges up to its own
            keys = np.unique(keys)
            keys = np.sort(np.append(keys, successors(keys)))
        self._edges = keys

    def __call__(self, values: np.ndarray) -> np.ndarray:
        edges, question, own = self._edges, self._question, np.ravel(values).astype(self._dtype, copy=False)
        if self._dtype.kind != "c":
            found = ranks_among(edges, own)
            found = (found.astype(np.uint8) & 1).view(bool) if question == "isin" else found
        else:
            found = edges.searchsorted(keys := keys_of(own), "left" if question == "left" else "right")
            found = found > edges.searchsorted(keys) if question == "isin" else found
        return found.reshape(np.shape(values))

    def __len__(self) -> int:
        return self._length

    def of(self, node: Node) -> Node:
        return builders.apply(looked_up, [node], lookup=self)

    def __repr__(self) -> str:
        """It goes into an expression's fingerprint."""
        return f"{self._question} {self._dtype} {digest(self._edges)}"


def looked_up(values: np.ndarray, lookup: Lookup) -> np.ndarray:
    return lookup(values)


def searched(vector: Source, values: np.ndarray, dtype: np.dtype, question: Question) -> np.ndarray:
    """A `Lookup` in a vector of any length. It reads only near the values, and each cell at most once."""
    flat = values.ravel().astype(dtype, copy=False)
    order = stable_order(keys_of(flat))
    flat, found = flat[order], np.zeros(len(order), bool if question == "isin" else np.intp)
    keys, waiting = keys_of(flat), [(0, vector.shape[0], 0, len(order))]
    while waiting:
        lo, hi, first, end = waiting.pop()
        if first == end or lo == hi:
            continue
        if hi - lo <= min(_CELLS_FOR_A_QUERY * (end - first), _MOST_CELLS):
            own = Lookup(vector.read([range(lo, hi)]), dtype, question)(flat[first:end])
            found[order[first:end]] = own if question == "isin" else own + lo
            continue
        half = (lo + hi) // 2
        pivot = keys_of(vector.read([range(half, half + 1)]).astype(dtype))
        cut = first + int(keys[first:end].searchsorted(pivot, "right" if question == "left" else "left")[0])
        waiting += [(half, hi, cut, end), (lo, half, first, cut)]
    vector.check()
    return found.reshape(values.shape)


def searched_lazily(vector: Node, node: Node, dtype: np.dtype, question: Question) -> Node:
    """The same for values that are stored too. As many as fit the budget are searched at a time."""
    children = [builders.numbered(node), builders.numbered(vector)]
    own = np.dtype(bool if question == "isin" else np.intp)
    return shared(
        (searched, *children, dtype, question),
        lambda: Spooled(Spooling("search", children, _spooled, (dtype, question, own)), own),
    )


def _spooled(
    x: Source, vector: Source, job: Job, dtype: np.dtype, question: Question, own: np.dtype
) -> Steps[Spool]:
    each = 32 + 3 * dtype.itemsize
    box = tuple(map(min, grown([1] * len(x.shape), x.shape, each, job.memory // 4), x.shape))
    spool, work = Spool(x.shape, own, box), partial(_of_box, vector, dtype, question)
    fold = Each("a search", work, lambda found: spool.write(*found), scratch=each * math.prod(box))
    yield Lane(passes.Boxes(x, box), fold)
    return spool


def _of_box(vector: Source, dtype: np.dtype, question: Question, part: Dense) -> tuple[list[int], np.ndarray]:
    return [own[0] for own in part.axes], searched(vector, part.values, dtype, question)


def occurring(values: np.ndarray, x: Source, dtype: np.dtype, job: Job) -> np.ndarray:
    """Which of the values are among those of `x`, in one pass over it."""
    distinct = np.unique(values)
    isin, place = Lookup(distinct, dtype, "isin"), Lookup(distinct, dtype, "place")
    counts = tally(x, partial(_place_or_last, isin, place), len(distinct) + 1, None, job)
    return counts[place(values)] > 0


def _place_or_last(isin: Lookup, place: Lookup, values: np.ndarray, counts: bool) -> np.ndarray:
    return as_bins(np.where(isin(values), place(values), len(isin)), counts)


def _flat_nonzero(shape: tuple[int, ...], part: Dense | Sparse) -> np.ndarray:
    if isinstance(part, Sparse):
        return np.ravel_multi_index(tuple(_nonzero_cells(part).coords), shape)
    values = part.values
    is_set = values != 0 if values.dtype.kind in "iufc" else values.astype(bool, copy=False)
    return passes.flat_places(part.axes, shape, np.flatnonzero(is_set))


def _nonzero_cells(part: Sparse) -> Cells:
    cells = part.cells()
    return cells.where(cells.values.astype(bool))


def flat_nonzero(x: Source, job: Job) -> np.ndarray:
    found = bytearray()  # it grows in place, so the result is never held twice
    thin = x.written < 1 and not x.fill.astype(bool).any()
    work, needs = partial(_flat_nonzero, x.domain.shape), passes.small_pieces(x, 16, job.memory // 8)
    passes.each_part(x, job, "finding cells", work, lambda own: found.extend(own.data), thin=thin, **needs)
    places = np.frombuffer(found, np.intp)
    if (places[1:] < places[:-1]).any():
        places.sort()
    return places


def nonzero(x: Source, job: Job) -> np.ndarray:
    """The coordinates, with a row for each axis, in row-major order."""
    shape = x.domain.shape
    if x.sparse:  # its shape may have too many cells to number
        parts = [Cells.none(len(shape), x.dtype)]
        passes.each_part(x, job, "finding cells", _nonzero_cells, parts.append)
        return ROWS.sort(Cells.join(parts)).coords
    places = flat_nonzero(x, job)
    if len(shape) == 1:
        return places[None]
    coords = np.empty((len(shape), len(places)), np.intp)
    for start in range(0, len(places), _MOST_CELLS):
        rest, own = places[start : start + _MOST_CELLS], coords[:, start : start + _MOST_CELLS]
        for axis in range(len(shape) - 1, 0, -1):  # several times faster than np.unravel_index
            above = rest // shape[axis]
            own[axis], rest = rest - above * shape[axis], above
        own[0] = rest
    return coords
