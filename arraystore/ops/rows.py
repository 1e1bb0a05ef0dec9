"""For operators that need whole rows of a matrix at once, however its tiles lie."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from arraystore.model.selection import Region
from arraystore.ops.operands import view
from arraystore.read.parts import Mapped, Operand, source_of
from arraystore.read.pieces import Piece
from arraystore.runtime.errors import InvalidError
from arraystore.storage.pool import Sweep

# These fix the order of additions, so they cannot follow the budget.
_BLOCK_BYTES = 2 << 20
_SINGLE_TERMS = 4096  # longer sums in single precision lose digits


def matrix(x: Any, operator: str, client: Any = None) -> Operand:
    operand = x if isinstance(x, Mapped) else view(x, operator, client)
    if len(operand.shape) != 2:
        raise InvalidError(f"{operator} takes a matrix, not an array of shape {operand.shape}")
    return operand


def tiles_hold_rows(x: Operand) -> bool:
    """Whether a scan's pieces, and their decoded parts, are whole rows."""
    return x.schema.order != "column" and x.schema.tile[1] >= x.shape[1]


def block_height(x: Operand, item: int, least: int = 1) -> int:
    """The rows of a block that is to be converted to `item` bytes a cell."""
    item = max(item, x.dtype.itemsize, source_of(x).dtype.itemsize)
    return min(max(_BLOCK_BYTES // (x.shape[1] * item), least), x.shape[0])


def row_blocks(x: Operand, height: int) -> Iterator[Piece]:
    domain = x.schema.domain
    for start in range(0, x.shape[0], height):
        yield Piece(domain.along(0, start, min(start + height, x.shape[0])))


def read_block(x: Operand, region: Region, sweep: Sweep | None) -> np.ndarray:
    values = source_of(x).select(region.selection(), sweep)
    return x.function(values) if isinstance(x, Mapped) else values


def short_runs(length: int, dtype: np.dtype) -> list[slice]:
    """Runs of rows that BLAS may add up in `dtype`."""
    step = _SINGLE_TERMS if dtype in (np.float32, np.complex64) else length
    return [slice(start, start + step) for start in range(0, length, step)]
