"""`Reduce`: the fold of every reduction, on any source and along any axes."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple, cast

import _arraystore_kernels as kernels
import numpy as np

from arraystore.engine.fold import Fold
from arraystore.engine.sources import stored
from arraystore.engine.sources.feeds import ROWS
from arraystore.engine.sources.row_functions import RowFunction
from arraystore.engine.sources.source import Source
from arraystore.layouts.planes import has_planes
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.reductions.blocks import state_of
from arraystore.ops.reductions.kept_rows import kept_sums
from arraystore.ops.reductions.reducers import Count, Locate, Moments, Reducer, State, Sum
from arraystore.read.parts import DECODED_BYTES, Dense, Indices, Pages, Sparse, StoredRows
from arraystore.runtime.errors import InvalidError
from arraystore.tiles.numbers import as_bytes, value_code
from indexes.keys import lexicographic, sort_order

Where = Source | RowFunction | None
Key = tuple[slice | np.ndarray, ...]
_Reading = Callable[[Pages | StoredRows], np.ndarray]

# These fix the order of additions, so they cannot follow the budget.
PIECE_RESULTS = 1 << 15
PIECE_TERMS = 1 << 17  # so many 32-bit integers add up exactly in a double
_COPIES = 2  # of a state, while it is merged


class _Partial(NamedTuple):
    """What some values add to the result's cells at `key`. If `scattered`, that is the coordinates of each."""

    key: Key
    count: Count  # type: ignore[assignment]
    state: State
    scattered: bool = False


@dataclass(slots=True)
class _Piece:
    region: Region
    taken: np.ndarray | None  # which of its rows count
    partials: list[_Partial] = field(default_factory=list)


class _Total(NamedTuple):
    result: np.ndarray
    state: State
    counts: np.ndarray | None  # None if each partial is complete, and goes straight to the result


class Reduce(Fold[_Piece, _Total, np.ndarray]):
    """The reduced axes stay, with length one. With `where`, only the rows for which it is true count.

    States take more room than the result. So a fold may complete just the `window` of it that their room allows.
    """

    def __init__(self, x: Source, reducer: Reducer, axes: tuple[int, ...], where: Where = None) -> None:
        self.reducer, self.axes, self.where, self.what = reducer, axes, where, f"the {reducer.name}"
        self.domain, self.fill, self.major, self.sparse = x.domain, x.fill, x.major, x.sparse
        self.shape, self.window = self._kept(self.domain.hi), Region.whole(self._kept(self.domain.hi))
        self.lengths = [self.domain.hi[axis] for axis in axes]
        # Behind a filter, the number of values is known only once they have been seen.
        self.count = None if where or x.together else math.prod(self.lengths)
        self.cell_bytes = 8 + sum(dtype.itemsize for dtype in reducer.dtypes)

        self.kernel = reducer.kernel(x.dtype) if axes and x.encoded else None
        # Bit planes and filtered rows are summed by kernels that take only matrices.
        in_planes = any(has_planes(each.schema) for each in x.snapshots)
        self.boxes = bool(self.kernel) and not (where or in_planes)
        is_product = isinstance(reducer, Sum) and len(x.shape) <= 2
        self.planes = self.weighted = bool(self.kernel) and not self.boxes and is_product
        self._masks = not (in_planes or x.major)  # whether a kernel takes the mask itself
        self.encoded, self.quick = self.boxes or self.weighted, not reducer.name.endswith(("var", "std"))
        # Integers must add up exactly in a double.
        is_exact = self.encoded and isinstance(reducer, Sum) and reducer.exact
        self._most_terms = 1 << 53 - 8 * x.dtype.itemsize if is_exact else math.inf
        self.number, self.item = value_code(x.dtype), reducer.dtypes[0].itemsize
        is_in_order = len(axes) == 1 or x.holds_rows  # whether each result meets its cells in row-major order
        self.thin = x.written < 1 and not where and (is_in_order or not reducer.positional)
        self.rows = 1 << 62 if x.sparse and reducer.positional else 0
        self.beside = [where] if isinstance(where, Source) and where.snapshots else []
        # A complete fold finishes the fill value up front, for which a search among NaN would raise.
        may_complete = (
            isinstance(x, stored.Stored)
            and x.runs is None
            and not (where or (self.thin and reducer.positional))
        )
        self.complete = may_complete and self._pieces_are_complete(x)
        self.divisible = not (self.complete and x.major in axes)
        form = self.encoded, self.weighted, self.quick, self._most_terms
        self.key = "reduce", axes, form, self.thin, self.divisible, self.item
        if not (x.together or x.sparse):  # the cursors of blocks and of entries count these themselves
            states = _COPIES * min(math.prod(self.shape), PIECE_RESULTS) * self.cell_bytes
            self.scratch, self.shared = states + min(DECODED_BYTES, 8 * self.domain.size), states
        if self.weighted:
            decoded = where.columns if isinstance(where, RowFunction) and not len(where.comparisons) else []
            vectors = len(decoded) + bool(where)
            self.scratch += 8 * min(self.domain.hi[0], PIECE_TERMS) * vectors
        if not self.complete:
            self.shared += self.window.size * self.cell_bytes

    def _pieces_are_complete(self, x: Source) -> bool:
        """Whether no piece need be cut along a reduced axis."""
        if any(self.domain.hi[axis] > x.tile[axis] for axis in self.axes):
            return False
        if x.major in self.axes and stored.is_worth_dividing(x) and self.window.size <= PIECE_RESULTS:
            return False
        return self.fits(Region.whole([n if a in self.axes else 1 for a, n in enumerate(self.domain.hi)]))

    def in_windows(self, room: int) -> "list[Reduce]":
        """Folds for parts of the result, each with states of at most `room` bytes."""
        size = self.window.size * self.cell_bytes
        if self.complete or size <= room:
            return [self]
        along = self.shape.index(length := max(self.shape))
        step, folds = max(room * length // size, 1), []
        for start in range(0, length, step):
            window = self.window.along(along, start, min(start + step, length))
            region = self.domain if along in self.axes else self.domain.along(along, start, window.hi[along])
            shared = self.shared - size + window.size * self.cell_bytes
            folds.append(self.using(window=window, region=region, shared=shared))
        return folds

    def fits(self, region: Region) -> bool:
        results = math.prod(self._kept(region.shape))
        if results > PIECE_RESULTS or region.size // results > self._most_terms:
            return False
        return not (self.weighted and max(region.shape) > PIECE_TERMS)

    def axis_to_halve(self, shape: tuple[int, ...]) -> int:
        """The outermost that is kept, if there are too many results, so that the halves share few pages."""
        if self.weighted and keeps_rows_whole(shape):
            return 0
        if math.prod(kept := self._kept(shape)) <= PIECE_RESULTS:
            return max(self.axes, key=shape.__getitem__)
        return [axis for axis, length in enumerate(kept) if length > 1][-1 if self.major else 0]

    def begin(self) -> _Total:
        shape = self.window.shape
        result = np.empty(shape, self.reducer.dtype)
        if not self.complete:
            return _Total(result, self.reducer.empty(shape), np.zeros(shape, np.int64))
        if self.thin:
            result[...] = self._finished(self.reducer.empty((1,)), np.zeros(1, np.int64))
        return _Total(result, (), None)

    def start(self, region: Region, total: _Total | None) -> _Piece:
        rows = range(region.lo[0], region.hi[0])
        return _Piece(region, self.where.read([rows]) if isinstance(self.where, Source) else None)

    def add(self, state: _Piece, part: Dense) -> None:
        values = part.values
        if state.taken is not None:
            values = values.compress(state.taken[part.key(state.region.lo)[0]], 0)
        elif isinstance(self.where, RowFunction):
            values = values.compress(self.where.function(*values.T[self.where.columns]), 0)
        if values.size:
            locate = _locator([part.axes[axis] for axis in self.axes], self.lengths)
            count = math.prod(values.shape[axis] for axis in self.axes)
            self._note(state, part.axes, count, state_of(self.reducer, values, self.axes, locate))

    def add_pages(self, state: _Piece, part: Pages) -> bool:
        box = part.rows.selection
        if self.where and self._masks:
            return self._add_kept(state, part)
        found, lengths = self._reading(box.shape, state.taken)(part), list(box.shape)
        if state.taken is not None:
            if not np.isfinite(found).all():  # perhaps from a row left out: 0 * inf is NaN
                return False
            lengths[0] = int(np.count_nonzero(state.taken))
        if count := math.prod([lengths[axis] for axis in self.axes]):
            self._note(state, cast("Sequence[range]", box.axes), count, self.reducer.of_kernel(found))
        return True

    def _add_kept(self, state: _Piece, part: Pages) -> bool:
        box = part.rows.selection
        mask = self.where if isinstance(self.where, RowFunction) else cast(np.ndarray, state.taken)
        if (summed := kept_sums(part, self.fill.dtype, mask)) is None:
            return False
        sums, rows = summed
        if rows:
            count = rows * math.prod(box.shape[axis] for axis in self.axes[1:])
            found = _as_found(sums, self._kept(box.shape))
            self._note(state, cast("Sequence[range]", box.axes), count, self.reducer.of_kernel(found))
        return True

    def _reading(self, shape: tuple[int, ...], taken: np.ndarray | None) -> _Reading:
        """What runs the kernel on pages that lie in a box of this shape."""
        kept, number = self._kept(shape), self.number
        if self.weighted:
            axis = self.axes[0] if taken is None else 0
            weights = as_bytes(_ones()[: shape[axis]] if taken is None else taken.astype(np.float64))
            return partial(_weighted_sums, (number, axis == self.major, weights, 8, 1), shape, axis, kept)
        assert self.kernel
        code, start, width = self.kernel
        strides = [0 if a in self.axes else math.prod(kept[a + 1 :]) for a in range(len(kept))]
        arguments = number, code, np.array(strides[::-1] if self.major else strides)
        found_shape = (*kept, width) if width > 1 else kept

        def read(pages: Pages | StoredRows) -> np.ndarray:
            found = np.full(found_shape, start) if start else np.zeros(found_shape)
            pages.visit(lambda batch: kernels.reduce(*batch[:5], *arguments, found))
            return found

        return read

    def prepared(self, rows: StoredRows, shape: tuple[int, ...]) -> Callable[[], np.ndarray]:
        """The whole reduction of an array that is just these rows, in the given shape."""
        reducer, read, count = self.reducer, self._reading(self.domain.hi, None), math.prod(self.lengths)
        if reducer.name in ("min", "max"):  # nothing is left to do
            return lambda: read(rows).reshape(shape)
        if reducer.name == "sum" and reducer.dtype.kind == "f":
            return lambda: np.add.reduce(read(rows), -1).reshape(shape)
        whole = np.errstate(all="ignore")(lambda found: finished(reducer, reducer.of_kernel(found), count))
        return lambda: whole(read(rows)).reshape(shape)

    def add_cells(self, state: _Piece, part: Sparse) -> None:
        state.partials += map(self._of_cells, part.batches() if self.sparse else [ROWS.sort(part.cells())])

    def _note(self, state: _Piece, axes: Sequence[Indices], count: Count, new: State) -> None:
        own = [
            slice(0, 1)
            if a in self.axes
            else slice(axis.start, axis.stop)
            if isinstance(axis, range)
            else axis
            for a, axis in enumerate(axes)
        ]
        if state.partials and self.major in self.axes and state.partials[-1].key == tuple(own):
            _, seen, old, _ = state.partials.pop()
            count, new = seen + count, self.reducer.merge(old, seen, new, count)
        state.partials.append(_Partial(tuple(own), count, new))

    def _of_cells(self, cells: Cells) -> _Partial:
        places = np.zeros(len(cells), np.int64)
        for coords, length in zip(cells.coords, self.shape, strict=True):
            if length > 1:
                places *= length
                places += coords
        order = sort_order(lexicographic(places[None])) if (places[1:] < places[:-1]).any() else None
        values = cells.values
        if order is not None:
            places, values = places[order], values[order]
        starts = np.flatnonzero(np.diff(places, prepend=-1))
        lengths = np.diff(starts, append=len(places))

        def locate(at: np.ndarray) -> np.ndarray:
            coords = cells.coords[:, at if order is None else order[at]]
            return np.asarray(np.ravel_multi_index(tuple(coords[list(self.axes)]), self.lengths))

        state = self.reducer.of_runs(values, starts, lengths, locate)
        return _Partial(np.unravel_index(places[starts], self.shape), lengths, state, True)

    def end(self, state: _Piece) -> _Piece:
        state.taken = None
        return state

    def merge(self, total: _Total, state: _Piece) -> None:
        for each in state.partials:
            key, count, new, _ = each if self.region is None else _within(each, self.window)
            if total.counts is None:
                total.result[key] = self._finished(new, count)
                continue
            merged, seen = new, total.counts[key]
            if seen.any():
                merged = self.reducer.merge(tuple(array[key] for array in total.state), seen, new, count)
            for array, values in zip(total.state, merged, strict=True):
                array[key] = values
            total.counts[key] += count

    def finish(self, total: _Total) -> np.ndarray:
        if total.counts is not None:
            result, counts, *state = (
                array.reshape(-1) for array in (total.result, total.counts, *total.state)
            )
            fills = self.fill[max(self.window.lo) :][: len(result)]  # if a matrix has one for each result
            for start in range(0, len(result), PIECE_RESULTS):
                run = slice(start, start + PIECE_RESULTS)
                own = self.using(fill=fills[run]) if len(self.fill) > 1 else self
                result[run] = own._finished(tuple(array[run] for array in state), counts[run])
        return total.result

    def _finished(self, state: State, counts: Count) -> np.ndarray:
        """The result's values, from states that have seen `counts` cells each."""
        reducer, count = self.reducer, int(np.max(counts)) if self.count is None else self.count
        if (self.thin or self.sparse) and (unwritten := np.asarray(counts < count)).any():
            fill = reducer.of_fill(self.fill, count, counts, state)
            merged = reducer.merge(state, counts, fill, float(count) - np.asarray(counts))
            state = tuple(np.where(unwritten, new, old) for new, old in zip(merged, state, strict=True))
        return finished(reducer, state, count)

    def _kept(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple([1 if axis in self.axes else length for axis, length in enumerate(shape)])


def keeps_rows_whole(shape: Sequence[int]) -> bool:
    """Whether a filtered sum cuts a table only between its rows, as it must for a `RowFunction`."""
    return math.prod(shape[1:]) <= PIECE_RESULTS


def finished(reducer: Reducer, state: State, count: int) -> np.ndarray:
    if not (count or reducer.has_identity):
        name = {"min": "minimum", "max": "maximum"}.get(reducer.name, reducer.name)
        raise InvalidError(f"zero-size array to reduction operation {name} which has no identity")
    if isinstance(reducer, Moments) and reducer.ddof >= count:
        warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=1)
    elif reducer.name == "mean" and not count:
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=1)
    return reducer.finish(state, count)


def of_block(reducer: Reducer, values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The reduction of values in memory."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(values.shape))
    state = state_of(reducer, values, axes, np.asarray) if values.size else reducer.empty(shape)
    count = math.prod(values.shape[axis] for axis in axes)
    return np.asarray(finished(reducer, state, count)).astype(reducer.dtype, copy=False)


def _weighted_sums(
    arguments: tuple[object, ...],
    shape: tuple[int, ...],
    axis: int,
    kept: tuple[int, ...],
    pages: Pages | StoredRows,
) -> np.ndarray:
    sums = np.zeros(math.prod(shape) // shape[axis])
    pages.visit(lambda batch: batch.multiply(*arguments, sums))
    return _as_found(sums, kept)


def _as_found(sums: np.ndarray, kept: tuple[int, ...]) -> np.ndarray:
    found = np.zeros((*kept, 2))
    found[..., 0] = sums.reshape(kept) if len(sums) == math.prod(kept) else sums.sum()
    return found


@cache
def _ones() -> np.ndarray:
    return np.ones(PIECE_TERMS)


def _locator(indices: Sequence[Indices], lengths: Sequence[int]) -> Locate:
    def locate(at: np.ndarray) -> np.ndarray:
        own = zip(indices, np.unravel_index(at, [len(axis) for axis in indices]), strict=True)
        coords = [axis.start + i if isinstance(axis, range) else axis[i] for axis, i in own]
        return np.asarray(np.ravel_multi_index(coords, lengths))

    return locate if indices else np.asarray


def _within(whole: _Partial, window: Region) -> _Partial:
    """The share of a partial result that lies in a window, from whose corner its key then counts."""
    key, count, state, scattered = whole
    if scattered:
        coords = np.array(key)
        inside = window.selection().holds(coords)
        moved = tuple(coords[:, inside] - np.array(window.lo)[:, None])
        return _Partial(moved, np.asarray(count)[inside], tuple(array[inside] for array in state))
    places, own = list[slice | np.ndarray](), list[slice | np.ndarray]()
    for axis, lo, hi in zip(key, *window, strict=True):
        if isinstance(axis, slice):
            first = max(axis.start, lo)
            end = max(min(axis.stop, hi), first)
            places.append(slice(first - lo, end - lo))
            own.append(slice(first - axis.start, end - axis.start))
        else:
            own.append(slice(*axis.searchsorted([lo, hi])))
            places.append(axis[own[-1]] - lo)
    return _Partial(tuple(places), count, tuple(array[tuple(own)] for array in state))
