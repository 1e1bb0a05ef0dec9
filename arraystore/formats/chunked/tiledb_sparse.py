"""The cells of sparse TileDB arrays, a batch at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import tiledb

from arraystore.engine.sources.feeds import even
from arraystore.formats.incoming import reading
from arraystore.formats.outgoing import Outgoing
from arraystore.model.values import Cells
from arraystore.runtime import budget
from arraystore.runtime.errors import BudgetError
from arraystore.runtime.job import Job
from arraystore.write.sparse.batches import Batches

_FRAGMENT_BYTES = 64 << 20
_SHARE = 4
_TILE_COPIES = 4  # packed and unpacked, in the half of its memory that TileDB gives to coordinates


def read_entries(
    array: tiledb.Array,
    attr: str,
    dtype: np.dtype,
    origin: Sequence[int],
    shape: Sequence[int],
    label: str,
    job: Job,
) -> Batches:
    """Where the array allows duplicates, they are summed."""
    schema, dims = array.schema, [dim.name for dim in array.schema.domain]
    counts = tiledb.array_fragments(array.uri, ctx=array.ctx).cell_num
    # Given too little memory for one tile, TileDB reports an empty array and no error.
    tile_cells = min(schema.capacity, max(counts, default=0))
    if (needed := _TILE_COPIES * tile_cells * (8 * len(dims) + dtype.itemsize)) > read_bytes(job):
        raise BudgetError(
            f"{label} has tiles of {tile_cells:,} cells; raise the memory budget to {_SHARE * needed:,} bytes"
        )

    def batches() -> Iterator[Cells]:
        with budget.reserve(read_bytes(job)), reading(label), _reporting_memory(label):
            query = array.query(attrs=[attr], order="U", return_incomplete=True)
            for found in query.multi_index[:] if counts else ():
                # Unsigned, so that a distance is right even where a coordinate is past 2**63.
                coords = np.array([found.pop(dim).astype(np.uint64) for dim in dims])
                coords -= np.array([start % 2**64 for start in origin], np.uint64)[:, None]
                (values,) = found.values()
                yield Cells(coords.view(np.int64), np.array(values, dtype))

    duplicates = "sum" if schema.allows_duplicates else "none"
    return Batches(tuple(shape), dtype, batches, duplicates, count=sum(counts))


@contextmanager
def _reporting_memory(label: str) -> Iterator[None]:
    try:
        yield
    except tiledb.TileDBError as error:
        if "Cannot load" not in str(error):
            raise
        raise BudgetError(
            f"TileDB cannot read {label} in a quarter of the memory budget; "
            f"raise the budget, or merge its fragments with tiledb.consolidate ({error})"
        ) from None


def read_bytes(job: Job) -> int:
    """What TileDB may hold of a sparse array's tiles."""
    return max(job.memory // _SHARE, 4 << 20)


def write_entries(out: tiledb.Array, array: Outgoing) -> None:
    """Each write makes a fragment, so batches are joined first."""
    limit = min(_FRAGMENT_BYTES, array.job.memory // 16)
    with budget.reserve(4 * limit):
        for cells in even(array.entries(), limit // (8 * len(array.shape) + array.dtype.itemsize)):
            out[tuple(cells.coords)] = cells.values
