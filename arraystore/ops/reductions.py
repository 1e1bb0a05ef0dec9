"""Sums, means, variances and extremes of a stored array, along any axes."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import _arraystore_kernels as kernels
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from arraystore.layouts.tiles import AnyBatch
from arraystore.model.selection import Region
from arraystore.ops.folds import Extreme, Fold, Moments, State, Sum
from arraystore.ops.partials import PIECE_RESULTS, Merger, Partial
from arraystore.ops.products import matmul, widened
from arraystore.ops.scan import scan
from arraystore.ops.sparse import feeds
from arraystore.ops.sparse.feeds import Feed
from arraystore.read.parts import DECODED_BYTES, EncodedPart, Operand, parts, source_of
from arraystore.read.pieces import Piece, major_axis
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.progress import Progress
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import as_bytes, number_code

KINDS = ("sum", "mean", "var", "std", "min", "max")

# It fixes the order of additions, so it cannot follow the budget.
_PIECE_TERMS = 1 << 17  # so many 32-bit integers add up exactly in a double

_COPIES = 4  # of a state, while it is merged


def reduce(
    x: Operand | Feed,
    kind: str,
    *,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    ddof: float = 0,
    progress: Progress | None = None,
) -> Any:
    """NumPy's function of the name `kind`, except that floats narrower than float32 are summed as float32."""
    options = _options(x.dtype, kind, dtype, ddof)
    function = getattr(np, kind)
    if 0 in x.shape:
        return function(np.empty(x.shape, x.dtype), axis=axis, keepdims=keepdims, **options)
    # NumPy judges the arguments, and names the result's dtype, on a single cell.
    cell = np.zeros((1,) * len(x.shape), x.dtype)
    out = function(cell, axis=axis, **{name: options[name] for name in options.keys() - {"ddof"}}).dtype
    rank = max(len(x.shape), 1)
    axes = tuple(range(rank) if axis is None or not x.shape else sorted(normalize_axis_tuple(axis, rank)))
    fold = _fold(x.dtype, kind, out, ddof)
    if isinstance(x, Snapshot) and x.schema.sparse:
        if isinstance(fold, Sum) and _is_product(x, axes, out):
            return _by_product(x, axes, fold, keepdims, progress)
        x = feeds.stored(x)
    reduction = _OfEntries(x, axes, fold, out) if isinstance(x, Feed) else _OfPieces(x, axes, fold, out)
    if ddof >= reduction.count:
        warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=3)
    with np.errstate(all="ignore"):
        result = reduction.run(f"the {kind}", progress)
    return (result if keepdims and x.shape else result.squeeze(axes))[()]


def _options(stored: np.dtype, kind: str, dtype: Any, ddof: float) -> dict[str, Any]:
    if kind not in KINDS:
        raise InvalidError(f"unknown reduction {kind!r}; choose from {', '.join(KINDS)}")
    spread = kind in ("var", "std")
    if ddof and not spread:
        raise UnsupportedError(f"{kind} takes no ddof; it is for var and std")
    if kind in ("min", "max"):
        if dtype is not None:
            raise UnsupportedError(f"{kind} takes no dtype; cast its result instead")
        return {}
    if dtype is not None:
        asked = np.dtype(dtype)
        loses_part = stored.kind == "c" and asked.kind != "c"
        if asked.kind in "OSUT" or asked.names or (spread and (asked.kind in "biu" or loses_part)):
            raise UnsupportedError(
                f"a {kind} of {stored} values cannot be taken as {asked}; leave out dtype="
            )
    elif stored.kind not in "biumM" and widened(stored) != stored:
        dtype = widened(stored)
    return {"dtype": dtype, "ddof": ddof} if spread else {"dtype": dtype}


def _fold(stored: np.dtype, kind: str, out: np.dtype, ddof: float) -> Fold:
    if kind in ("min", "max"):
        return Extreme(out, greatest=kind == "max")
    if kind in ("var", "std"):
        return Moments(stored, ddof, root=kind == "std")
    return Sum(out, mean=kind == "mean")


def _is_product(x: Snapshot, axes: tuple[int, ...], out: np.dtype) -> bool:
    """Whether a sparse array's sum can be a product with ones, which runs on its encoded pages."""
    floats = x.dtype.kind == "f" and out in (x.dtype, np.float64)
    return floats and len(x.shape) == 2 and bool(axes) and max(x.shape) <= _PIECE_TERMS


def _by_product(
    x: Snapshot, axes: tuple[int, ...], fold: Sum, keepdims: bool, progress: Progress | None
) -> Any:
    axis = axes[-1]
    with np.errstate(all="ignore"):
        sums = matmul(x, np.ones(x.shape[axis]), left=axis == 0, progress=progress)
        sums = np.expand_dims(sums, axis).sum(axes, keepdims=True)
        result = fold.finish(fold.of_sums(sums), math.prod(x.shape[a] for a in axes)).astype(fold.dtype)
    return (result if keepdims else result.squeeze(axes))[()]


def _has_kernel(x: Operand, fold: Fold) -> bool:
    """Kernels compute in doubles, which hold every value but a 64-bit integer's."""
    if x.schema.rank > 2 or not number_code(x.dtype):
        return False
    exact = x.dtype.kind == "f" or x.dtype.itemsize < 8
    if not isinstance(fold, Sum):
        return exact and isinstance(fold, Extreme)
    if fold.dtype.kind in "iu":
        return exact and x.dtype.kind != "f"
    return fold.dtype == np.float64 or (fold.dtype == np.float32 and np.can_cast(x.dtype, fold.dtype))


class _OfEntries(Merger):
    def __init__(self, x: Feed, axes: tuple[int, ...], fold: Fold, dtype: np.dtype) -> None:
        super().__init__(x.shape, np.zeros(1, x.dtype), axes, fold, dtype)
        self.x = x
        feeds.check_dense(self.shape, dtype, "the reduction", "reduce more axes, or select a part first")

    def _scan(
        self,
        wanted: Region,
        take: Callable[[Partial], None],
        what: str,
        shared: int,
        progress: Progress | None,
    ) -> None:
        feeds.fold(self.x, self._of_cells, take, what=what, region=wanted, shared=shared, progress=progress)


class _OfPieces(Merger):
    """Unwritten cells of thin pieces are never visited."""

    def __init__(self, x: Operand, axes: tuple[int, ...], fold: Fold, dtype: np.dtype) -> None:
        super().__init__(x.schema.extent, np.frombuffer(x.schema.fill, x.dtype), axes, fold, dtype)
        self.x, self.major = x, major_axis(source_of(x))
        self.native = bool(axes) and _has_kernel(x, fold)
        weighted = self.native and isinstance(fold, Sum)
        self.ones = np.ones(min(max(x.schema.extent), _PIECE_TERMS) if weighted else 0)

    def _fits(self, region: Region) -> bool:
        shape = region.shape
        return math.prod(self._kept(shape)) <= PIECE_RESULTS and (
            not len(self.ones) or max(shape) <= _PIECE_TERMS
        )

    def _pieces_finish_alone(self) -> bool:
        """Whether no piece is cut along a reduced axis. Within a tile, it is the longest side that is halved."""
        schema = self.x.schema
        if any(schema.extent[axis] > schema.tile[axis] for axis in self.axes):
            return False
        longest = max((schema.extent[axis] for axis in self.axes), default=1)
        return longest ** max(schema.rank - len(self.axes), 1) <= PIECE_RESULTS

    def _scan(
        self,
        wanted: Region,
        take: Callable[[Partial], None],
        what: str,
        shared: int,
        progress: Progress | None,
    ) -> None:
        def work(piece: Piece, sweep: Sweep | None) -> Partial | None:
            with np.errstate(all="ignore"):
                if not piece.region.meet(wanted).size:
                    return None
                if piece.cells is None:
                    return self._of_region(piece.region, sweep)
                return self._of_cells(piece.cells) if len(piece.cells) else None

        def combine(_: Piece, partial: Partial | None) -> None:
            if partial is not None:
                take(partial)

        states = min(math.prod(self.shape), PIECE_RESULTS) * self.cell_bytes
        scan(
            self.x,
            work,
            combine,
            what=what,
            sparse=True,
            scratch=_COPIES * states // 2 + min(DECODED_BYTES, 16 * self.x.schema.domain.size),
            fits=self._fits,
            key=("reduction", self.axes, len(self.ones)),
            shared=shared + self.ones.nbytes + _COPIES * states // 2,
            progress=progress,
        )

    def _of_region(self, region: Region, sweep: Sweep | None) -> Partial:
        fold, shape = self.fold, self._kept(region.shape)
        size = math.prod(shape)
        item = fold.dtypes[0].itemsize
        found = parts(self.x, region, sweep, encoded=self.native, item=item, planes=isinstance(fold, Sum))
        encoded = []
        while isinstance(part := next(found, None), EncodedPart):
            encoded.append(part)
        state = self._of_encoded(encoded, region, sweep) if encoded else fold.empty(shape)
        seen = sum(part.selection.size for part in encoded) // size
        while part is not None:
            assert not isinstance(part, EncodedPart)
            new, count = fold.of_values(part.values, self.axes), part.values.size // size
            if self.major in self.axes:
                state, seen = fold.merge(state, seen, new, count), seen + count
            else:
                for array, values in zip(state, new, strict=True):
                    array[self._key(part.key(region.lo))] = values
            part = next(found, None)
        return Partial(self._key(region.slices([0] * len(shape))), region.size // size, state)

    def _key(self, per_axis: Any) -> tuple:
        return tuple(slice(0, 1) if axis in self.axes else item for axis, item in enumerate(per_axis))

    def _of_encoded(self, encoded: list[EncodedPart], region: Region, sweep: Sweep | None) -> State:
        """Kernels reduce one axis. Where the rows are kept, those of other parts are left for them to overwrite."""
        fold, number = self.fold, number_code(self.x.dtype)
        rows = region.shape[self.major]
        # A grand total goes by rows, which leaves the longer additions to NumPy's pairwise sum.
        down = self.axes == (self.major,) or (self.major in self.axes and isinstance(fold, Extreme))
        columns = region.size // rows
        out = np.zeros(columns if down else rows)
        if isinstance(fold, Extreme):
            out[:] = -np.inf if fold.greatest else np.inf

        def work(batch: AnyBatch) -> None:
            if isinstance(fold, Extreme):
                kernels.extremes(*batch, number, down, fold.greatest, out)
            else:
                batch.multiply(number, down, as_bytes(self.ones[: rows if down else columns]), 8, 1, out)

        for part in encoded:
            part.visit(work, sweep)

        shape = self._kept(region.shape)
        rest = (0,) if len(self.axes) == 2 else ()
        if isinstance(fold, Sum):
            sums = out.astype(np.int64) if fold.exact else out
            return fold.of_sums(sums.sum(rest, keepdims=True).astype(fold.wide, copy=False).reshape(shape))
        return (fold.of_values(out, rest)[0].astype(self.dtype).reshape(shape),)
