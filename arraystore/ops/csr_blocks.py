"""A sparse matrix as small SciPy matrices of whole rows, without the empty ones, for operators that multiply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from arraystore.engine.fold import Each, Lane
from arraystore.engine.sources.source import Source
from arraystore.model.values import Cells
from arraystore.read import pieces

if TYPE_CHECKING:
    from scipy.sparse import csr_array

R = TypeVar("R")

BLOCK_NUMBERS = 1 << 18  # in a block's product with some vectors. It fixes the order of additions
_SORT_COST = 16  # of dropping the empty columns, for each entry, in numbers of such a product


@dataclass(frozen=True)
class Block:
    """`matrix` is a csr_array of the ascending `rows` and `columns`, which hold all of some entries."""

    rows: np.ndarray
    columns: np.ndarray | slice
    matrix: "csr_array"

    @staticmethod
    def of(cells: Cells, width: int, dtype: np.dtype, vectors: int) -> "Block":
        """`cells` are in row order, and at least one. Their values are copied."""
        from scipy.sparse import csr_array

        rows, indices = cells.coords
        starts = np.flatnonzero(np.append(True, rows[1:] != rows[:-1]))
        columns: np.ndarray | slice = slice(None)
        if width > max(len(cells), min(_SORT_COST * len(cells) // max(vectors, 1), pieces.PIECE_ENTRIES)):
            columns, indices = np.unique(indices, return_inverse=True)
            width = len(columns)
        arrays = cells.values.astype(dtype), indices, np.append(starts, len(cells))
        return Block(rows[starts], columns, csr_array(arrays, shape=(len(starts), width)))


def each_block(
    x: Source,
    work: Callable[[Block], R],
    combine: Callable[[R], object],
    *,
    what: str,
    dtype: np.dtype,
    vectors: int = 1,
    scratch: int = 0,
    shared: int = 0,
) -> Lane:
    """The lane that runs `work` on every block, and `combine` in row order.

    A block is short enough for its product with `vectors` vectors. `scratch` is what `work` needs besides.
    """
    height, width = max(BLOCK_NUMBERS // max(vectors, 1), 1), x.shape[1]
    scratch += min(height, x.shape[0]) * vectors * dtype.itemsize
    needs = {"rows": height, "scratch": scratch, "shared": shared}
    return Lane(
        x,
        Each(what, lambda part: work(Block.of(part.cells(), width, dtype, vectors)), combine, None, **needs),
    )


def first_missing(found: np.ndarray, seen: int, rows: np.ndarray, most: int) -> tuple[np.ndarray, int]:
    """Add to `found`, up to `most`, the numbers from `seen` on that ascending `rows` skip. Also the next `seen`."""
    end = int(rows[-1]) + 1
    if len(found) < most:
        skipped = np.setdiff1d(np.arange(seen, min(end, seen + most + len(rows))), rows, assume_unique=True)
        found = np.concatenate([found, skipped])[:most]
    return found, end
