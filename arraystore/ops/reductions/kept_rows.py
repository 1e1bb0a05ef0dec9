"""Column sums of the rows that a mask keeps, on encoded pages."""

import math

import _arraystore_kernels as kernels
import numpy as np

from arraystore.engine.sources.row_functions import COMPARISON, RowFunction
from arraystore.layouts.tiles import AnyBatch
from arraystore.read.parts import Pages
from arraystore.tiles.numbers import as_bytes, value_code


def kept_sums(part: Pages, dtype: np.dtype, mask: np.ndarray | RowFunction) -> tuple[np.ndarray, int] | None:
    """The sums, and how many rows were kept. A function's columns are decoded from each batch while it is held.

    That needs pages of whole rows, so for others the answer is None.
    """
    (height, *others), number = part.rows.selection.shape, value_code(dtype)
    sums, count, is_whole = np.zeros(math.prod(others)), 0, True
    taken = np.require(mask, None, ["C", "W"]) if isinstance(mask, np.ndarray) else np.empty(height, bool)
    comparisons = np.empty(0, COMPARISON) if isinstance(mask, np.ndarray) else mask.comparisons

    def add(batch: AnyBatch) -> None:
        nonlocal count, is_whole
        if isinstance(mask, RowFunction) and not len(comparisons):
            columns = np.empty((len(mask.columns), height), dtype)
            span = kernels.take_columns(
                *batch[:5], number, np.array(mask.columns, np.int64), as_bytes(columns)
            )
            if span is None:
                is_whole = False
                return
            taken[slice(*span)] = mask.function(*columns[:, slice(*span)])
        kept = kernels.masked_sums(*batch[:5], number, comparisons, taken, sums)
        count, is_whole = count + (kept or 0), is_whole and kept is not None

    part.visit(add)
    return (sums, count) if is_whole else None
