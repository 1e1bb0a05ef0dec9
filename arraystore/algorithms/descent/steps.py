"""Taking a model through one window of rows, on their pages where that is possible."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.algorithms.descent.columns import Columns
from arraystore.algorithms.descent.order import Window, step_dtype
from arraystore.engine.sources.source import Source
from arraystore.layouts.planes import has_planes
from arraystore.layouts.tiles import Batch, DenseTiles, refs_of
from arraystore.model.selection import Outer, Picks
from arraystore.read.parts import DECODED_BYTES, StoredRows, resolve
from arraystore.runtime.errors import CorruptionError, InvalidError
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF
from arraystore.tiles.numbers import as_bytes, number_code

_LANES = 4


class Pace(NamedTuple):
    """Mirrors Pace in kernels/algorithms/sgd.cpp. Step t of an epoch has size `first - t * slope`."""

    loss: int
    outputs: int  # one, or for softmax one for each class
    intercept: float  # the size of its steps over the weights'; 0 if there is none
    penalty: float
    first: float
    slope: float

    def decay(self, steps: int) -> float:
        """What the penalty leaves of a weight after so many steps."""
        return float(np.exp(-self.penalty * steps * (self.first - self.slope * (steps - 1) / 2)))


@dataclass(frozen=True)
class Model:
    """Within an epoch the weights lack the penalty's decay, which follows from `clock`, the steps so far."""

    values: np.ndarray  # a row for each output: the weights, zeros up to whole lanes, and the intercept
    clock: np.ndarray
    columns: Columns

    @staticmethod
    def zeros(outputs: int, count: int, columns: Columns) -> "Model":
        # Cache lines of its own: aligned vectors are faster, and replicas do not disturb one another.
        length = outputs * (padded(count) + 1)
        room = np.zeros(length + 32)
        start = -room.ctypes.data % 64 // 8
        return Model(room[start : start + length].reshape(outputs, -1), room[-9:-8].view(np.int64), columns)

    def settle(self, pace: Pace) -> None:
        """End an epoch."""
        self.values[:, :-1] *= pace.decay(int(self.clock[0]))
        self.clock[0] = 0


def padded(count: int) -> int:
    return -(-count // _LANES) * _LANES


def descend(x: Source, y: Source, window: Window, model: Model, pace: Pace, sweep: Sweep | None) -> float:
    """One step for each row. Returns the sum of their losses, each taken before its step."""
    rows = window.rows()
    labels = np.ascontiguousarray(y.dense_rows(rows), np.float64)
    state = model.columns[:], np.array(pace, np.float64), model.values, model.clock, window.order(), labels
    try:
        if x.sparse:
            starts, columns, values = _csr(x, rows)
            loss, bad = kernels.descend_sparse(starts, columns, values, *state)
        else:
            with ExitStack() as held:
                pages, decoded, number = _dense(x, rows, held, sweep)
                loss, bad = kernels.descend_dense(pages, decoded, number, x.shape[1], *state)
    except CorruptionError:
        for snapshot in x.snapshots:
            snapshot.pin.check()  # blocks are missing for a better reason if the store was replaced
        raise
    if bad >= 0:
        raise _not_finite(x, int(rows[bad]))
    return float(loss)


def _csr(x: Source, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    matrix = x.rows(rows)
    return (
        np.ascontiguousarray(matrix.indptr, np.int64),
        np.ascontiguousarray(matrix.indices, np.int64),
        np.ascontiguousarray(matrix.data, np.float64),
    )


def _dense(
    x: Source, rows: np.ndarray, held: ExitStack, sweep: Sweep | None
) -> tuple[list[Batch], np.ndarray, int]:
    """Held pages for the rows that one tile supplies whole, and a buffer with the others decoded in their places."""
    dtype, columns = step_dtype(x.dtype), range(x.shape[1])
    same = number_code(x.dtype) == number_code(dtype)
    clean, dirty = list[StoredRows](), np.arange(len(rows))
    if same and x.stored and x.stored.schema.order == "row" and not has_planes(x.stored.schema):
        clean, dirty = resolve(x.stored, x.domain, rows, sweep)
    if same and not clean:
        return [], as_bytes(x.select(Outer([Picks(rows), columns]), sweep)), number_code(dtype)
    decoded = np.empty((len(rows), len(columns)), dtype)  # what is never written takes no memory
    step = max(DECODED_BYTES // (len(columns) * x.dtype.itemsize), 1)
    for start in range(0, len(dirty), step):
        places = dirty[start : start + step]
        decoded[places] = x.select(Outer([Picks(rows[places]), columns]), sweep)
    return (
        [part.cut(_hold(part.tiles, part.selection, held, sweep)) for part in clean],
        as_bytes(decoded),
        number_code(dtype),
    )


def _hold(layer: DenseTiles, selection: Outer, held: ExitStack, sweep: Sweep | None) -> Batch:
    """All the pages at once, unlike a scan's batches, because the steps go back and forth between them."""
    boxes = np.ascontiguousarray(layer.table[:, :4])
    tiles = held.enter_context(layer.blocks.hold(refs_of(layer.table), sweep))
    found, tasks = kernels.locate(tiles.native, boxes, selection.packed)
    needed = np.frombuffer(found, REF)
    layer.blocks.read_ahead(needed)  # they are scattered, so the disk should have every request at once
    pages = held.enter_context(layer.blocks.hold(needed, sweep))
    return Batch(tiles.native, boxes, pages.native, np.frombuffer(tasks, np.int64), selection.packed)


def _not_finite(x: Source, row: int) -> InvalidError:
    if x.sparse:
        _, columns, values = _csr(x, np.array([row]))
    else:
        columns, values = np.arange(x.shape[1]), x.dense_rows(slice(row, row + 1))[0].astype(np.float64)
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        return InvalidError(
            f"sgd needs finite values, but x has {values[bad[0]]} in row {row}, column {columns[bad[0]]}"
        )
    return InvalidError(f"the squares of row {row} of x overflow; scale its columns down")
