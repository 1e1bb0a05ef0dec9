"""Batches that wait in a temporary file."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from arraystore.formats.spool import Spool
from arraystore.formats.tables.table import POOL

Shelved = Callable[[], pa.RecordBatch]


def shelve(spool: Spool, batch: pa.RecordBatch) -> Shelved:
    """Write it, and return what reads it back."""
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(POOL), batch.schema) as writer:
        writer.write_batch(batch)
    start = spool.end
    spool.append(memoryview(sink.getvalue()))
    size = spool.end - start

    def fetch() -> pa.RecordBatch:
        spool.read_into(start, (data := np.empty(size, np.uint8)).data)
        return pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()

    return fetch
