"""Measuring groups of columns, and what each form would cost them."""

from collections.abc import Sequence
from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np

from arraystore.tiles.columns.meta import CODED, CONSTANT, EXCEPTIONS, FRAME, GROUP, OFFSETS, RAW, RUNS
from arraystore.tiles.goals import Goal
from arraystore.tiles.numbers import as_bytes, number_code

MAX_TUPLES = 1 << 16

# Mirrors Survey in kernels/tiles/columns/encode.cpp.
_FIELDS = ("first", "count", "limit", "tuples", "commonest", "runs", "singles", "span", "base", "finite")
_PAGE_ROWS = 2048  # typical; listed forms pay a little for each page


@dataclass(frozen=True)
class Survey:
    columns: np.ndarray  # those of each group in turn
    figures: dict[str, np.ndarray]  # by field, for each group
    codes: np.ndarray  # (groups, rows): each row's tuple, where the tuples were counted
    examples: np.ndarray  # a row for each of those tuples


def survey(matrix: np.ndarray, groups: Sequence[Sequence[int]], limits: np.ndarray | int) -> Survey:
    """A group's tuples are counted up to its limit. Beyond it they are reported as 0."""
    table = np.zeros((len(groups), len(_FIELDS)), np.int64)
    figures = dict(zip(_FIELDS, table.T, strict=True))
    figures["count"][:], figures["limit"][:] = list(map(len, groups)), limits
    figures["first"][:] = figures["count"].cumsum() - figures["count"]
    columns = np.array([column for group in groups for column in group], np.uint32)
    codes = np.empty((len(groups), len(matrix)), np.uint16)
    examples = kernels.survey_columns(
        as_bytes(matrix), matrix.shape[1], number_code(matrix.dtype), columns, table, codes
    )
    return Survey(columns, figures, codes, np.frombuffer(examples, np.uint32))


def extrapolated(figures: dict[str, np.ndarray], sampled: int, rows: int) -> dict[str, np.ndarray]:
    """What a sample suggests for all the rows.

    Tuples seen once stand for unseen ones: for the square root of the scale if they are rare, as in the
    guaranteed-error estimator, and for all of it if nearly every row is new.
    """
    scale, novelty = rows / sampled, figures["singles"] / sampled
    tuples = figures["tuples"] + figures["singles"] * (scale ** (0.5 + 0.5 * novelty) - 1)
    commonest = figures["commonest"] * scale
    return figures | {
        "tuples": np.where(tuples > MAX_TUPLES, 0, np.ceil(tuples)).astype(np.int64),
        "commonest": commonest,
        "runs": np.minimum(figures["runs"] * scale, rows),
    }


@dataclass(frozen=True)
class Forms:
    """The best form of each group. Sizes, times and costs are for one row."""

    kind: np.ndarray
    width: np.ndarray
    value_width: np.ndarray
    page_bytes: np.ndarray
    cost: np.ndarray  # infinite for several columns with too many tuples


def best_forms(figures: dict[str, np.ndarray], rows: int, item: int, goal: Goal) -> Forms:
    count, tuples, span = figures["count"], figures["tuples"], figures["span"]
    code = 1 + (tuples > 256)
    offset = np.where(span < 0, 8, 1 + (span >> 8 > 0) + (span >> 16 > 0) + 5 * (span >> 24 > 0))
    value_width = np.where(offset <= min(item - 1, 2), offset, 0)
    entries = tuples * count / rows
    exceptions, runs = 1 - figures["commonest"] / rows, figures["runs"] / rows + 1 / _PAGE_ROWS

    # For each form: its bytes in a page, and the nanoseconds that it takes in a product and in a gather.
    page, product, gather = np.empty((3, 7, len(count)))
    page[CONSTANT], product[CONSTANT], gather[CONSTANT] = 0, 0, 1
    page[CODED], product[CODED], gather[CODED] = code, 1 + 2 * code, 10 + 4 * code
    page[FRAME], product[FRAME], gather[FRAME] = offset, 1.5, 6 + 4 * offset
    page[RAW], product[RAW], gather[RAW] = item, 2, 10
    page[EXCEPTIONS], product[EXCEPTIONS], gather[EXCEPTIONS] = (
        (2 + code) * exceptions,
        0.2 + 5 * exceptions,
        60,
    )
    page[OFFSETS], product[OFFSETS] = (
        2 * exceptions + 2 * tuples / _PAGE_ROWS,
        0.2 + 3.5 * exceptions + tuples / 60,
    )
    gather[OFFSETS] = 30 * tuples
    page[RUNS], product[RUNS], gather[RUNS] = (2 + code) * runs, 0.5 + 28 * runs, 60

    dictionary = [CONSTANT, CODED, EXCEPTIONS, OFFSETS, RUNS]
    cost = goal.cost(page + (GROUP.itemsize + 4 * count) / rows, product, gather + count / 2)
    cost[dictionary] += goal.cost(
        entries * np.where(value_width, value_width, item), 2 * entries, 0
    ) + np.where(tuples, 0, np.inf)
    cost[CONSTANT, tuples != 1] = np.inf
    cost[FRAME, (count > 1) | (offset >= min(item, 4))] = np.inf
    cost[RAW, count > 1] = np.inf

    kind, each = cost.argmin(axis=0), np.arange(len(count))
    width = np.where(kind == FRAME, offset, np.where(kind == RAW, item, code * (kind != CONSTANT)))
    return Forms(kind, width, value_width, page[kind, each], cost[kind, each])
