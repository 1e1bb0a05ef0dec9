"""Batches that wait in a temporary file."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from arraystore.formats.spool import Spool
from arraystore.formats.tables.table import POOL

Shelved = Callable[[], pa.RecordBatch]


def shelve(spool: Spool, batch: pa.RecordBatch) -> Shelved:
    """Write it, and return what reads it back."""
    start = spool.end
    if any(map(pa.types.is_dictionary, batch.schema.types)):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(POOL), batch.schema) as writer:
            writer.write_batch(batch)
        spool.append(memoryview(sink.getvalue()))
    else:  # the same bytes, at a third of the cost
        spool.append(memoryview(batch.schema.serialize(POOL)))
        spool.append(memoryview(batch.serialize(POOL)))
    size = spool.end - start

    def fetch() -> pa.RecordBatch:
        spool.read_into(start, (data := np.empty(size, np.uint8)).data)
        return pa.ipc.open_stream(pa.BufferReader(data), memory_pool=POOL).read_next_batch()

    return fetch
