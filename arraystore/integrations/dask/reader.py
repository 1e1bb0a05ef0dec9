"""A stored array as a Dask array."""

import math

import dask.array as da
import numpy as np
from dask.base import tokenize

from arraystore.integrations.dask.worker import as_worker, process
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.shares import count_entries
from arraystore.runtime.errors import InvalidError, UnsupportedError

_MOST_CHUNKS = 1_000_000
_CHUNK_ENTRIES = 1 << 20


class _Reader:
    """Pins the version in the process that made it. Elsewhere, and so on the scheduler, it is only an address."""

    def __init__(self, x: Snapshot) -> None:
        self.shape, self.dtype, self.ndim = x.shape, x.dtype, len(x.shape)
        self._snapshot: Snapshot | None = x
        self._reopen, self._caller = x.__reduce__(), process()

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_snapshot": None}

    def __getitem__(self, key: tuple[slice, ...]) -> object:
        with as_worker(self._caller):
            return (self._snapshot or self._reopen[0](*self._reopen[1]))[key]


def _read(reader: _Reader, key: tuple[slice, ...], *_: object, **__: object) -> object:
    return reader[key] if reader.ndim else np.asarray(reader[()])


def to_dask(x: Snapshot, name: str, chunks: object) -> da.Array:
    meta = np.empty((0,) * len(x.shape), x.dtype)
    if x.schema.sparse:
        if len(x.shape) != 2:
            raise UnsupportedError(
                f"Dask takes SciPy chunks only for matrices, not for shape {x.shape}; use x.on(client) or x.cells()"
            )
        from scipy.sparse import csr_array

        meta = csr_array(meta)
    steps = _default(x) if chunks is None else _aligned(x, chunks)
    count = math.prod(-(-length // step) for length, step in zip(x.shape, steps, strict=True))
    if count > _MOST_CHUNKS:
        raise InvalidError(
            f"chunks of shape {steps} would number {count:,}; the limit is {_MOST_CHUNKS:,}, so give larger chunks="
        )
    token = tokenize(x.pin.version.id, name, x.precision, steps)
    return da.from_array(
        _Reader(x), steps, name=f"arraystore-{token}", asarray=False, fancy=False, getitem=_read, meta=meta
    )


def _default(x: Snapshot) -> tuple[int, ...]:
    if not x.schema.sparse:
        return x.schema.tile[: len(x.shape)]
    # A sparse array's tiles are runs of entries, so its chunks are bands that hold several.
    steps, major = [max(length, 1) for length in x.shape], int(x.schema.order == "column")
    steps[major] = -(-steps[major] // max(count_entries(x) // _CHUNK_ENTRIES, 1))
    return tuple(steps)


def _aligned(x: Snapshot, chunks: object) -> tuple[int, ...]:
    rank = len(x.shape)
    if not (
        isinstance(chunks, tuple | list)
        and len(chunks) == rank
        and all(isinstance(step, int | np.integer) and (step > 0 or step == -1) for step in chunks)
    ):
        raise InvalidError(
            f"chunks must give a length, or -1 for all, for each of {rank} axes, not {chunks!r}"
        )
    tile = (1,) * rank if x.schema.sparse else x.schema.tile
    return tuple(
        -(-(max(length, 1) if step == -1 else int(step)) // side) * side
        for step, length, side in zip(chunks, x.shape, tile, strict=False)
    )
