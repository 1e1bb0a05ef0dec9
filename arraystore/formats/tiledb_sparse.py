"""The cells of sparse TileDB arrays, a batch at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from arraystore.engine.sparse.sources import Batches
from arraystore.formats.incoming import reading
from arraystore.formats.outgoing import Outgoing
from arraystore.storage import budget
from arraystore.values import Cells

_FRAGMENT_BYTES = 64 << 20


def read_entries(
    array: Any,
    attr: str,
    dtype: np.dtype,
    origin: Sequence[int],
    shape: Sequence[int],
    count: int,
    label: str,
) -> Batches:
    """Where the array allows duplicates, they are summed."""
    dims = [dim.name for dim in array.schema.domain]

    def batches() -> Iterator[Cells]:
        with budget.reserve(read_bytes()), reading(label):
            for found in (
                array.query(attrs=[attr], order="U", return_incomplete=True).multi_index[:] if count else ()
            ):
                # Unsigned, so that a distance is right even where a coordinate is past 2**63.
                coords = np.array([found.pop(dim).astype(np.uint64) for dim in dims])
                coords -= np.array([start % 2**64 for start in origin], np.uint64)[:, None]
                (values,) = found.values()
                yield Cells(coords.view(np.int64), np.array(values, dtype))

    return Batches(
        tuple(shape), dtype, batches, "sum" if array.schema.allows_duplicates else "none", count=count
    )


def read_bytes() -> int:
    """What TileDB may hold of a sparse array's tiles."""
    return max(budget.memory_limit() // 4, 4 << 20)


def write_entries(out: Any, array: Outgoing) -> None:
    """Each write makes a fragment, so batches are joined first."""
    limit = min(_FRAGMENT_BYTES, budget.memory_limit() // 16)
    held: list[Cells] = []

    def flush() -> None:
        cells = Cells.join(held)
        held.clear()
        out[tuple(cells.coords)] = cells.values

    with budget.reserve(4 * limit):
        for cells in array.entries():
            held.append(cells)
            if sum(part.nbytes for part in held) >= limit:
                flush()
        if held:
            flush()
