"""An external merge sort of cells, for more of them than memory holds.

Runs lie back to back in a temporary file, which has no name and so vanishes even after a kill.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import IO

import numpy as np

from arraystore.errors import StorageError
from arraystore.values import Cells
from indexes.keys import sort_order

_FAN_IN = 16

Key = Callable[[np.ndarray], np.ndarray]
"""From (rank, n) coordinates to keys: unsigned integers, or byte strings of one length."""


def sort_cells(batches: Iterable[Cells], key: Key, dtype: np.dtype, limit: int) -> Iterator[Cells]:
    """The cells in order of key, holding about `limit` of them at a time."""
    with ExitStack() as files:
        held: list[np.ndarray] = []
        count, runs = 0, None
        for cells in batches:
            if held and count + len(cells) > limit:
                runs = runs or _Runs(files, held[0].dtype)
                runs.add([_sorted(held)])
                count = 0
            held.append(_records(cells, key))
            count += len(cells)
        if runs is None:
            blocks: Iterable[np.ndarray] = [_sorted(held)] if held else []
        else:
            runs.add([_sorted(held)])
            while len(runs.spans) > _FAN_IN:
                shorter, runs = runs, _Runs(files, runs.record)
                for first in range(0, len(shorter.spans), _FAN_IN):
                    runs.add(shorter.merged(slice(first, first + _FAN_IN), limit))
                shorter.file.close()
            blocks = runs.merged(slice(None), limit)
        for block in blocks:
            yield Cells(block["coords"].T, block["value"].copy().view(dtype))


def _records(cells: Cells, key: Key) -> np.ndarray:
    keys, value = key(cells.coords), np.dtype(f"V{cells.values.itemsize}")
    record = [("key", keys.dtype), ("coords", np.int64, (len(cells.coords),)), ("value", value)]
    records = np.empty(len(cells), record)
    records["key"], records["coords"] = keys, cells.coords.T
    records["value"] = np.ascontiguousarray(cells.values).view(value)
    return records


def _sorted(parts: list[np.ndarray]) -> np.ndarray:
    """Empties `parts`, so that their memory is free for the sort."""
    record = parts[0].dtype
    whole = f"V{record.itemsize}"  # NumPy copies plain bytes far faster than fields
    records = np.concatenate([part.view(whole) for part in parts])
    parts.clear()
    keys = records.view(record)["key"]
    order = (
        keys.argsort(kind="stable")
        if keys.dtype.kind == "S"
        else sort_order([(keys, int(keys.max()).bit_length())])
    )
    return (records if order is None else records.take(order)).view(record)


class _Runs:
    def __init__(self, files: ExitStack, record: np.dtype) -> None:
        self.record = record
        self.file: IO[bytes] = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.spans: list[range] = []  # counted in records

    def add(self, blocks: Iterable[np.ndarray]) -> None:
        start = stop = self.spans[-1].stop if self.spans else 0
        for block in blocks:
            try:
                self.file.write(block.view(np.uint8).data)
                self.file.flush()
            except OSError as error:
                raise StorageError(
                    f"cannot sort cells in {tempfile.gettempdir()}: {error}; point TMPDIR at a disk with room"
                ) from error
            stop += len(block)
        self.spans.append(range(start, stop))

    def merged(self, which: slice, limit: int) -> Iterator[np.ndarray]:
        unread = self.spans[which]
        step = max(limit // (2 * len(unread)), 1)
        heads = [np.empty(0, self.record)] * len(unread)
        while True:
            for i, span in enumerate(unread):
                if span and 2 * len(heads[i]) < step:  # topped up early, so that rounds stay large
                    span = range(span.start - len(heads[i]), span.stop)
                    heads[i], unread[i] = self._read(span[:step]), span[step:]
            if not any(map(len, heads)):
                return
            # Nothing that is still unread can come before the least of the last keys.
            bound = min(head["key"][-1] for head in heads if len(head))
            counts = [int(head["key"].searchsorted(bound, "right")) for head in heads]
            yield _sorted([head[:count] for head, count in zip(heads, counts, strict=True)])
            heads = [head[count:] for head, count in zip(heads, counts, strict=True)]

    def _read(self, span: range) -> np.ndarray:
        self.file.seek(span.start * self.record.itemsize)
        return np.frombuffer(self.file.read(len(span) * self.record.itemsize), self.record, len(span))
