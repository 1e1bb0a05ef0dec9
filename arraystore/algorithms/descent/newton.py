"""Checking where the steps ended, and going on by Newton's method if that is short of the optimum.

Steps barely move along directions in which the rows barely vary. Correlated columns and outlying rows make such
directions, and the epochs' losses do not show them. Newton's step does: it predicts how much loss is left to remove.

A model is one vector here: the coefficients of the columns less `centre`, and then the intercept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from arraystore.algorithms.blocks import Block, Rows, Sums
from arraystore.algorithms.cholesky import unit_scales
from arraystore.engine.sources.source import Source
from arraystore.runtime.job import Job

MOST_SCANS = 1000


class _Slack(NamedTuple):
    """How much loss may be left to remove."""

    share: float  # of the loss
    of_classes: float  # and this much, since separable classes have no optimum
    of_variance: float  # or for squared loss this share of the variance, since a fit may be exact


HESSIAN_COLUMNS = 256
_NARROW = _Slack(0.02, 0.005, 1e-12)
_WIDE = _Slack(0.1, 0.04, 5e-6)  # without a Hessian, the last few percent would cost hundreds of scans
_LEAST_EIGENVALUE = 1e-13  # beside a unit diagonal, smaller ones are rounding
_PRODUCTS = 6, 60  # the fewest and the most for one step, without a Hessian
_HINGE_SHARPNESS = 12  # of the smooth curve that stands in for the hinge
_LENGTHS = 2.0 ** np.arange(2, -6, -1)  # of a step, tried in one scan
_LEAST_LENGTH = 1e-18
_VECTORS, _HESSIANS = 12, 5  # temporaries included


def numbers_held(columns: int) -> int:
    return _VECTORS * columns + (_HESSIANS * (columns + 1) ** 2 if columns <= HESSIAN_COLUMNS else 0)


@dataclass
class Objective:
    """Dense blocks come centred. For sparse ones, `centre` is subtracted from the products."""

    x: Source
    y: Source
    loss: str
    penalty: float
    intercept: bool
    job: Job
    centre: np.ndarray  # zeros without an intercept
    spreads: np.ndarray  # each column's mean square about `centre`, outliers apart
    scans: int = 0

    def minimized(
        self, weights: np.ndarray, offset: float, variance: float
    ) -> tuple[np.ndarray, float, bool]:
        """The coefficients, the intercept, and whether they are near the optimum. A good model stays as it is."""
        is_narrow = len(weights) <= HESSIAN_COLUMNS
        slack = _NARROW if is_narrow else _WIDE
        left = slack.of_variance * variance if self.loss == "squared" else slack.of_classes
        model = np.append(weights, offset + self.centre @ weights)
        while self.scans < MOST_SCANS:
            value, gradient, curvature = self._derivatives(model, is_narrow)
            allowed = slack.share * value + left
            if value <= allowed:
                return weights, offset, True
            if is_narrow:
                step = _solved(curvature, -gradient)
            else:
                step = self._conjugate_step(model, gradient, curvature, allowed)
            # Twice the gain that the step predicts, since a loss of classes flattens as it falls.
            if -(gradient @ step) <= allowed:
                return weights, offset, True
            if not (length := self._length(model, step, value)):
                # Only rounding keeps a step from lowering a squared loss.
                return weights, offset, self.loss == "squared" and bool(np.isfinite(step).all())
            model += length * step
            weights, offset = model[:-1].copy(), float(model[-1] - self.centre @ model[:-1])
        return weights, offset, False

    def _derivatives(self, model: np.ndarray, is_narrow: bool) -> tuple[float, np.ndarray, np.ndarray]:
        """The objective, its gradient, and its Hessian or else a stand-in for its diagonal."""
        size, rows, predict = len(model), self.x.shape[0], self._predictor(model, is_narrow)

        def work(block: Block) -> tuple[np.ndarray, np.ndarray]:
            z, y = predict(block), block.targets[:, 0]
            slopes, bends = self._slopes(z, y)
            if not is_narrow:
                return slopes, np.array([self._losses(z, y).sum(), bends.sum()])
            weighted = np.column_stack([block.values, np.full(len(z), float(self.intercept))])
            weighted *= np.sqrt(bends)[:, None]
            return slopes, np.append(self._losses(z, y).sum(), weighted.T @ weighted)

        gradient, found = self._weighted_sum(work, is_narrow)
        # Without a Hessian, the true diagonal would be an outlying row's, which suits no other.
        curvature = (
            found[1:].reshape(size, size) if is_narrow else found[1] * np.append(self.spreads, self.intercept)
        )
        penalties = self._penalty_times(np.ones(size))
        return (
            found[0] / rows + model @ self._penalty_times(model) / 2,
            gradient / rows + self._penalty_times(model),
            curvature / rows + (np.diag(penalties) if is_narrow else penalties),
        )

    def _conjugate_step(
        self, model: np.ndarray, gradient: np.ndarray, diagonal: np.ndarray, allowed: float
    ) -> np.ndarray:
        """Newton's step by conjugate gradients, until the later half of them adds little to the gain."""
        inverse, step, residual = unit_scales(diagonal) ** 2, np.zeros(len(model)), -gradient
        direction = inverse * residual
        size, gains = residual @ direction, [0.0]
        predict = self._predictor(model)

        def work(change: Callable[[Block], np.ndarray], block: Block) -> tuple[np.ndarray, np.ndarray]:
            return self._slopes(predict(block), block.targets[:, 0])[1] * change(block), np.empty(0)

        for count in range(1, _PRODUCTS[1] + 1):
            image = self._weighted_sum(partial(work, self._predictor(direction)))[0]
            image = image / self.x.shape[0] + self._penalty_times(direction)
            if not (bend := direction @ image) > 0:
                break
            step += size / bend * direction
            residual -= size / bend * image
            gains.append(gains[-1] + size * (size / bend) / 2)
            if count >= _PRODUCTS[0] and gains[-1] - gains[count // 2] < max(gains[-1] / 4, allowed / 20):
                break
            previous, size = size, residual @ (inverse * residual)
            direction = inverse * residual + size / previous * direction
        return step

    def _length(self, model: np.ndarray, step: np.ndarray, value: float) -> float:
        """The multiple of the step that lowers the objective most, or 0 if none does."""
        lengths, predict, change = _LENGTHS, self._predictor(model), self._predictor(step)

        def work(block: Block) -> np.ndarray:
            z, along, y = predict(block), change(block), block.targets[:, 0]
            return np.array([self._losses(z + length * along, y).sum() for length in lengths])

        while lengths[0] > _LEAST_LENGTH:
            values = self._next_scan().fold(
                work, np.add, np.zeros(len(lengths)), "sgd", len(lengths), 2, self.y
            )
            values /= self.x.shape[0]
            values += [
                (moved := model + length * step) @ self._penalty_times(moved) / 2 for length in lengths
            ]
            if values.min() < value:
                return float(lengths[values.argmin()])
            lengths = lengths / 2 ** len(lengths)
        return 0

    def _losses(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        if self.loss == "squared":
            return (z - y) ** 2 / 2
        lack, sharpness = self._lack(z, y)
        return (np.maximum(lack, 0) + np.log1p(np.exp(-np.abs(lack)))) / sharpness

    def _slopes(self, z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each loss's first and second derivative."""
        if self.loss == "squared":
            return z - y, np.ones(len(z))
        lack, sharpness = self._lack(z, y)
        wrong = 1 / (1 + np.exp(-lack))
        # Far on the wrong side the loss is straight, which would ask for an endless step.
        bends = wrong * np.maximum(1 - wrong, 0.1 / (1 + np.abs(lack)))
        return np.where(y > 0, -wrong, wrong), sharpness * bends

    def _lack(self, z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, int]:
        """Both losses of classes are `log(1 + exp(lack)) / sharpness`."""
        margin = np.where(y > 0, z, -z)
        return (
            (-margin, 1) if self.loss == "logistic" else (_HINGE_SHARPNESS * (1 - margin), _HINGE_SHARPNESS)
        )

    def _penalty_times(self, vector: np.ndarray) -> np.ndarray:
        return np.append(self.penalty * vector[:-1], 0)

    def _next_scan(self) -> Rows:
        self.scans += 1
        return Rows(self.x, self.job, np.zeros(0) if self.x.sparse else self.centre)

    def _predictor(self, model: np.ndarray, dense: bool = False) -> Callable[[Block], np.ndarray]:
        weights, offset = (
            model[:-1],
            model[-1] - (self.centre @ model[:-1] if self.x.sparse and not dense else 0),
        )
        return lambda block: block.values @ weights[block.columns] + offset

    def _weighted_sum(
        self, weigh: Callable[[Block], tuple[np.ndarray, np.ndarray]], dense: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """`weigh` gives a weight for each row, and other numbers. With `dense`, it is given only dense blocks.

        Returns the weighted sum of the centred rows and of the intercept's ones, and the other numbers' totals.
        """
        count, expands = len(self.centre), dense and self.x.sparse

        def work(block: Block) -> Sums:
            if not isinstance(block.values, np.ndarray) and dense:
                values = np.tile(-self.centre, (block.values.shape[0], 1))
                values[:, block.columns] += block.values.toarray()
                block = block._replace(columns=slice(None), values=values)
            weights, others = weigh(block)
            return Sums((weights @ block.values)[:, None], np.append(weights.sum(), others), block.columns)

        width, overall = 2 + count * expands, (count + 1) ** 2 * dense
        sums, found = self._next_scan().sums(work, "sgd", 1, width=width, overall=overall, y=self.y)
        if self.x.sparse and not dense:
            sums[:, 0] -= self.centre * found[0]
        return np.append(sums, self.intercept * found[0]), found[1:]


def _solved(hessian: np.ndarray, vector: np.ndarray) -> np.ndarray:
    if not np.isfinite(hessian).all():
        return np.full(len(vector), np.nan)
    scales = unit_scales(hessian.diagonal().copy())
    values, axes = np.linalg.eigh(hessian * scales * scales[:, None])
    return scales * (axes @ ((scales * vector) @ axes / np.maximum(values, _LEAST_EIGENVALUE)))
