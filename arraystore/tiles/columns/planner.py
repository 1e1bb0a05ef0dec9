"""Choosing which columns to code together: planned on a sample, corrected on the real sizes, and then reused."""

from dataclasses import dataclass, replace

import _arraystore_kernels as kernels
import numpy as np

from arraystore.tiles.columns import meta
from arraystore.tiles.columns.survey import MAX_TUPLES, Forms, Survey, best_forms, extrapolated, survey
from arraystore.tiles.goals import GOALS, Goal
from arraystore.tiles.numbers import as_bytes, as_numbers, number_code
from arraystore.tiles.tile import PAGE_BYTES, Encoded, Header

_MAX_COLUMNS = 4096  # beyond this a page holds too few rows for columns to be worth their headers
_MAX_PAGE_ROWS = 1 << 15
_SAMPLE_ROWS = 1024
_NEIGHBOURS = 3  # groups that a column tries to join
_STRETCH = 32  # columns between looks at whether the plan can still win
_FEW_TUPLES, _LITTLE_GAIN = 16, 0.75
_DECODING_NS, _START_NS = 2.5, 150  # for a cell, and for a group in a page
_MAX_META_BYTES = 16 << 20  # every read of a tile holds its whole meta
# A plan is kept while a tile costs between these multiples of what its first tile did.
_FALL, _DRIFT = 0.5, 1.2
_MAX_USES = 64  # columns that a plan does not count could turn repetitive with no change in the cost


@dataclass(frozen=True)
class _Plan:
    groups: list[list[int]]
    counted: np.ndarray  # for each group, whether a dictionary is worth trying
    alone: np.ndarray  # for each column, its cost by itself
    rows: int  # of the first tile
    cost: float = np.inf  # on the first tile


class Planner:
    """Encodes the tiles of one write. Threads may share it: a plan is replaced whole, and any plan is lossless."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._plan: _Plan | None = None
        self._uses = 0

    def encode(self, matrix: np.ndarray, to_beat: float = np.inf) -> tuple[Encoded, float] | None:
        """The tile and the cost of one of its rows, or None if that would not be below `to_beat`."""
        if matrix.itemsize > 8 or matrix.shape[1] > _MAX_COLUMNS:
            return None
        matrix = as_numbers(matrix)
        plan = self._plan
        self._uses += 1
        # Dictionaries that cannot pay on a few rows may well pay on many.
        fitting = plan is not None and len(plan.alone) == matrix.shape[1] and len(matrix) <= 2 * plan.rows
        if plan is not None and fitting and self._uses < _MAX_USES:
            _, found, forms = self._corrected(matrix, plan)
            if plan.cost * _FALL <= forms.cost.sum() < min(plan.cost * _DRIFT, to_beat):
                return self._finish(matrix, found, forms, to_beat)
        self._uses = 0
        plan = self._make_plan(matrix, to_beat)
        if plan is None:
            self._plan = None
            return None
        plan, found, forms = self._corrected(matrix, plan)
        # A lone column that did best without a dictionary is not hashed again until the next plan.
        counted = plan.counted & (forms.kind != meta.FRAME) & (forms.kind != meta.RAW)
        self._plan = replace(plan, counted=counted, cost=float(forms.cost.sum()))
        return self._finish(matrix, found, forms, to_beat)

    def _make_plan(self, matrix: np.ndarray, to_beat: float) -> _Plan | None:
        rows = len(matrix)
        sample = matrix[sampled_rows(rows)] if rows > _SAMPLE_ROWS else matrix

        def estimate(groups: list[list[int]]) -> tuple[dict[str, np.ndarray], np.ndarray]:
            figures = extrapolated(survey(sample, groups, MAX_TUPLES).figures, len(sample), rows)
            return figures, best_forms(figures, rows, matrix.itemsize, self._goal).cost

        figures, alone = estimate([[column] for column in range(matrix.shape[1])])
        tuples = figures["tuples"]
        repetitive = (tuples > 0) & (tuples <= max(rows // 4, 1))
        spent = varied = alone[~repetitive].sum()
        if varied >= to_beat:
            return None
        # Columns that determine one another have like counts, so this order brings them together.
        order = np.lexsort((-figures["commonest"], tuples))
        # Constant columns always gain by joining one another, so they need no trials.
        constant = order[repetitive[order] & (tuples[order] == 1)].tolist()
        groups: list[list[int]] = [constant] if constant else []
        costs: list[float] = estimate(groups)[1].tolist() if constant else []
        columns = order[repetitive[order] & (tuples[order] > 1)].tolist()
        # One look at pairs turns most wide tables away: varied columns that gain little from a neighbour
        # will not gain much from several.
        busy = [column for column in columns if tuples[column] > _FEW_TUPLES]
        if len(busy) > _STRETCH and to_beat < np.inf:
            pairs = np.reshape(busy[len(busy) % 2 :], (-1, 2))
            apart, joint = alone[pairs].sum(axis=1), estimate(pairs.tolist())[1]
            if (
                varied + np.minimum(apart, joint)[joint > _LITTLE_GAIN * apart].sum() * _LITTLE_GAIN
                >= to_beat
            ):
                return None
        for done, column in enumerate(columns):
            if done and done % _STRETCH == 0:
                # Later columns are more varied, so they are unlikely to cost less than these did.
                before, spent = spent, varied + sum(costs)
                if spent + (spent - before) / _STRETCH * (len(columns) - done) >= to_beat:
                    return None
            near = range(max(len(groups) - _NEIGHBOURS, 0), len(groups))
            joint = estimate([[*groups[k], column] for k in near])[1] if groups else np.empty(0)
            savings = np.array(costs[near.start :]) + alone[column] - joint
            if len(savings) and savings.max() > 0:
                best = int(savings.argmax())
                groups[near[best]].append(column)
                costs[near[best]] = joint[best]
            else:
                groups.append([column])
                costs.append(alone[column])
        if sum(costs) + varied >= to_beat:
            return None
        groups = sorted(
            [*map(sorted, groups), *([column] for column in np.flatnonzero(~repetitive).tolist())]
        )
        return _Plan(groups, _worth_counting(groups, figures, rows), alone, rows)

    def _corrected(self, matrix: np.ndarray, plan: _Plan) -> tuple[_Plan, Survey, Forms]:
        """Measure the groups on all rows, and halve those that turn out worse than their columns alone."""
        alone, measured = plan.alone.copy(), np.zeros(len(plan.alone), bool)
        while True:
            found, forms = self._measure(matrix, plan.groups, plan.counted * MAX_TUPLES)
            # A sample that misjudged a group has misjudged its columns too, so they are measured before it is split.
            suspects = found.columns[_worse_than_apart(found, forms, alone).repeat(found.figures["count"])]
            if len(suspects := suspects[~measured[suspects]]):
                alone[suspects] = self._measure(matrix, suspects[:, None].tolist(), MAX_TUPLES)[1].cost
                measured[suspects] = True
            plan, failed = replace(plan, alone=alone), _worse_than_apart(found, forms, alone)
            if not failed.any():
                return plan, found, forms
            groups = []
            for group, split in zip(plan.groups, failed, strict=True):
                groups += [group[: len(group) // 2], group[len(group) // 2 :]] if split else [group]
            plan = replace(plan, groups=groups, counted=plan.counted.repeat(1 + failed))

    def _measure(
        self, matrix: np.ndarray, groups: list[list[int]], limits: np.ndarray | int
    ) -> tuple[Survey, Forms]:
        found = survey(matrix, groups, limits)
        return found, best_forms(found.figures, len(matrix), matrix.itemsize, self._goal)

    def _finish(
        self, matrix: np.ndarray, found: Survey, forms: Forms, to_beat: float
    ) -> tuple[Encoded, float] | None:
        starts = len(forms.cost) * forms.page_bytes.sum() / PAGE_BYTES  # of a group in a page, for each row
        cost = float(forms.cost.sum() + self._goal.cost(0.0, _START_NS * starts, 0))
        if not found.figures["finite"].all():  # the kernels then decode the tile
            cost += self._goal.cost(0.0, _DECODING_NS * matrix.shape[1], 0)
        if cost >= to_beat:
            return None
        tile = _write(matrix, found, forms)
        return (tile, cost) if len(tile.shared) <= _MAX_META_BYTES else None


def sampled_rows(rows: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(rows, _SAMPLE_ROWS, replace=False))


def _worse_than_apart(found: Survey, forms: Forms, alone: np.ndarray) -> np.ndarray:
    apart = np.add.reduceat(alone[found.columns], found.figures["first"])
    return (found.figures["count"] > 1) & (forms.cost > apart * _DRIFT)


def _worth_counting(groups: list[list[int]], figures: dict[str, np.ndarray], rows: int) -> np.ndarray:
    """Hashing is the dearest step, so it is skipped for lone columns that mostly hold new values."""
    varied = (figures["tuples"] == 0) | (figures["tuples"] > max(rows // 2, 1))
    return np.array([len(group) > 1 or not varied[group[0]] for group in groups])


def _write(matrix: np.ndarray, found: Survey, forms: Forms) -> Encoded:
    rows, cols = matrix.shape
    figures, frames = found.figures, forms.kind == meta.FRAME
    has_dictionary = ~frames & (forms.kind != meta.RAW)
    groups = np.zeros(len(forms.kind), meta.GROUP)
    groups["kind"], groups["width"], groups["value_width"] = (
        forms.kind,
        forms.width,
        forms.value_width * has_dictionary,
    )
    groups["first"], groups["count"], groups["base"] = figures["first"], figures["count"], figures["base"]
    groups["tuples"] = np.where(
        frames & (figures["span"] < MAX_TUPLES), figures["span"] + 1, figures["tuples"] * has_dictionary
    )
    examples = found.examples[has_dictionary.repeat(figures["tuples"])]

    pages = max(round(forms.page_bytes.sum() * rows / PAGE_BYTES), 1)
    page_rows = min(-(-rows // pages), _MAX_PAGE_ROWS)
    bounds = np.empty(-(-rows // page_rows) + 1, np.int64)
    dictionaries, data = kernels.write_columns(
        as_bytes(matrix),
        cols,
        number_code(matrix.dtype),
        found.columns,
        groups,
        found.codes,
        examples,
        page_rows,
        bounds,
    )
    shared = meta.pack(groups, found.columns, dictionaries, matrix.dtype, bool(figures["finite"].all()))
    header = Header(meta.ID, matrix.itemsize, 0, rows, cols, page_rows, cols, len(shared))
    return Encoded(header, shared, np.frombuffer(data, np.uint8), bounds, 1, meta.streams(groups), 0)


def encode(matrix: np.ndarray) -> Encoded | None:
    """One tile, on its own."""
    found = Planner(GOALS["auto"]).encode(matrix)
    return found[0] if found and found[0].nbytes < matrix.nbytes else None
