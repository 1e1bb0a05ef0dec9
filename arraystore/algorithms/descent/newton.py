"""Checking where the steps ended, and going on by Newton's method if that is short of the optimum.

Steps barely move along directions in which the rows barely vary. Correlated columns and outlying rows make such
directions, and the epochs' losses do not show them. Newton's step does: it predicts how much loss is left to remove.

A model is one matrix here, with a column for each output: the coefficients of the columns less `centre`, and then
the intercept. Only softmax has several outputs. Adding one vector to them all changes no probability, so they are kept
summing to zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from arraystore.algorithms import arguments
from arraystore.algorithms.blocks import Block, Rows, Sums
from arraystore.algorithms.centred import centre
from arraystore.algorithms.cholesky import unit_scales
from arraystore.engine.sources.source import Source
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.job import Job

MOST_SCANS = 1000


class _Slack(NamedTuple):
    """How much loss may be left to remove."""

    share: float  # of the loss
    of_classes: float  # and this much, since separable classes have no optimum
    of_variance: float  # or for squared loss this share of the variance, since a fit may be exact


_HESSIAN_NUMBERS = 257**2  # for all outputs together
_NARROW = _Slack(0.02, 0.005, 1e-12)
_WIDE = _Slack(0.1, 0.04, 5e-6)  # without a Hessian, the last few percent would cost hundreds of scans
_LEAST_EIGENVALUE = 1e-13  # beside a unit diagonal, smaller ones are rounding
_PRODUCTS = 6, 60  # the fewest and the most for one step, without a Hessian
_HINGE_SHARPNESS = 12  # of the smooth curve that stands in for the hinge
_LENGTHS = 2.0 ** np.arange(2, -6, -1)  # of a step, tried in one scan
_LEAST_LENGTH = 1e-18
_LEAST_BEND = 1e-8  # of a probability, for a class that rounding makes certain
_ROUNDING = 1e-14
_VECTORS, _HESSIANS = 14, 5  # temporaries included

_Inverse = Callable[[np.ndarray], np.ndarray]


def is_narrow(columns: int, outputs: int) -> bool:
    """Whether each output gets a Hessian of its own coefficients."""
    return outputs * (columns + 1) ** 2 <= _HESSIAN_NUMBERS


def numbers_held(columns: int, outputs: int) -> int:
    return outputs * (_VECTORS * columns + _HESSIANS * (columns + 1) ** 2 * is_narrow(columns, outputs))


def logistic(
    x: Source, y: Source, classes: int, penalty: float, intercept: bool, tolerance: float, most_scans: int
) -> tuple[np.ndarray, np.ndarray, bool, int]:
    """Logistic regression by Newton's method alone, until at most `tolerance` of the loss is left to remove.

    `y` has each row's class, and may have a second column of weights whose mean is 1.
    Returns the coefficients and intercepts of one output for two classes, or else of one for each class.
    Then come whether it converged, and its scans.
    """
    job, outputs, (rows, columns) = Job.begin().quiet(), classes if classes > 2 else 1, x.shape
    with arguments.hold(numbers_held(columns, outputs), "logistic regression", job), one_blas_thread():
        data = centre(x, job, "logistic regression", subtract=intercept)[0]
        loss, middle = "softmax" if outputs > 1 else "logistic", data.mean - data.origin
        objective = Objective(data.x, y, loss, penalty, intercept, job, middle, data.squares / rows)
        with np.errstate(all="ignore"):
            start, slack = (np.zeros((columns, outputs)), np.zeros(outputs)), (tolerance, _ROUNDING)
            weights, offsets, converged = objective.minimized(*start, slack, most_scans)
    return weights, (offsets - data.origin @ weights) * intercept, converged, objective.scans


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

    def slack(self, outputs: int, variance: float) -> tuple[float, float]:
        """What `sgd` may leave of the loss: a share of it, and an amount."""
        slack = _NARROW if is_narrow(len(self.centre), outputs) else _WIDE
        return slack.share, slack.of_variance * variance if self.loss == "squared" else slack.of_classes

    def minimized(
        self,
        weights: np.ndarray,
        offsets: np.ndarray,
        slack: tuple[float, float],
        most_scans: int,
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """The coefficients, the intercepts, and whether they are near the optimum. A good model stays as it is."""
        narrow, weights, offsets = is_narrow(*weights.shape), _balanced(weights), _balanced(offsets)
        model = np.vstack([weights, offsets + self.centre @ weights])
        while self.scans < most_scans:
            value, gradient, curvature = self._derivatives(model, narrow)
            allowed = slack[0] * value + slack[1]
            if value <= allowed:
                return weights, offsets, True
            if not np.isfinite(curvature).all():
                break
            inverse = _inverse(curvature) if narrow else partial(np.multiply, unit_scales(curvature) ** 2)
            if narrow and len(offsets) == 1:
                step = inverse(-gradient)
            else:
                step = self._conjugate_step(model, gradient, inverse, allowed)
            # Twice the gain that the step predicts, since a loss of classes flattens as it falls.
            if (gain := -np.vdot(gradient, step)) <= allowed:
                return weights, offsets, True
            if not (length := self._length(model, step, value)):
                # Only rounding keeps a step from lowering a squared loss, or any loss by its last digits.
                is_rounding = self.loss == "squared" or gain <= _ROUNDING * (1 + value)
                return weights, offsets, bool(is_rounding and np.isfinite(step).all())
            model += length * step
            weights, offsets = model[:-1].copy(), model[-1] - self.centre @ model[:-1]
        return weights, offsets, False

    def _derivatives(self, model: np.ndarray, narrow: bool) -> tuple[float, np.ndarray, np.ndarray]:
        """The objective, its gradient, and each output's Hessian or else a stand-in for its diagonal."""
        (size, outputs), rows, predict = model.shape, self.x.shape[0], self._predictor(model, narrow)

        def work(block: Block) -> tuple[np.ndarray, np.ndarray]:
            z, (y, weights) = predict(block), _split(block)
            slopes, bends = self._slopes(z, y)
            if outputs > 1:
                bends = bends * np.maximum(1 - bends, _LEAST_BEND)
            slopes, bends, loss = slopes * weights, bends * weights, self._total(z, block)
            if not narrow:
                return slopes, np.append(loss, bends.sum(axis=0))
            values = np.column_stack([block.values, np.full(len(z), float(self.intercept))])
            weighted = (values * own[:, None] for own in np.sqrt(bends.T))
            return slopes, np.append(loss, [each.T @ each for each in weighted])

        gradient, found = self._weighted_sum(work, outputs, narrow)
        penalties, found = self._penalty_times(np.ones((size, 1))), found / rows
        if narrow:
            curvature = found[1:].reshape(outputs, size, size) + np.diag(penalties[:, 0])
        else:  # the true diagonal would be an outlying row's, which suits no other
            curvature = np.outer(np.append(self.spreads, self.intercept), found[1:]) + penalties
        return found[0] + self._penalty(model), gradient / rows + self._penalty_times(model), curvature

    def _conjugate_step(
        self, model: np.ndarray, gradient: np.ndarray, inverse: _Inverse, allowed: float
    ) -> np.ndarray:
        """Newton's step by conjugate gradients, until the later half of them adds little to the gain."""
        step, residual, outputs = np.zeros(model.shape), -_balanced(gradient), model.shape[1]
        direction = _balanced(inverse(residual))
        size, gains = np.vdot(residual, direction), [0.0]
        predict = self._predictor(model)

        def work(change: Callable[[Block], np.ndarray], block: Block) -> tuple[np.ndarray, np.ndarray]:
            y, weights = _split(block)
            bends, along = self._slopes(predict(block), y)[1], change(block)
            if outputs > 1:
                along -= np.einsum("ij,ij->i", bends, along)[:, None]
            return bends * along * weights, np.empty(0)

        for count in range(1, _PRODUCTS[1] + 1):
            image = self._weighted_sum(partial(work, self._predictor(direction)), outputs)[0]
            image = image / self.x.shape[0] + self._penalty_times(direction)
            if not (bend := np.vdot(direction, image)) > 0:
                return step if count > 1 else direction
            step += size / bend * direction
            residual -= size / bend * image
            gains.append(gains[-1] + size * (size / bend) / 2)
            if count >= _PRODUCTS[0] and gains[-1] - gains[count // 2] < max(gains[-1] / 4, allowed / 20):
                break
            scaled = _balanced(inverse(residual))
            previous, size = size, np.vdot(residual, scaled)
            if size <= _ROUNDING * previous:
                break
            direction = scaled + size / previous * direction
        return step

    def _length(self, model: np.ndarray, step: np.ndarray, value: float) -> float:
        """The multiple of the step that lowers the objective most, or 0 if none does."""
        lengths, predict, change = _LENGTHS, self._predictor(model), self._predictor(step)

        def work(block: Block) -> np.ndarray:
            z, along = predict(block), change(block)
            return np.array([self._total(z + length * along, block) for length in lengths])

        while lengths[0] > _LEAST_LENGTH:
            values = self._next_scan().fold(
                work, np.add, np.zeros(len(lengths)), "sgd", len(lengths), 2 * model.shape[1], self.y
            )
            values /= self.x.shape[0]
            values += [self._penalty(model + length * step) for length in lengths]
            if values.min() < value:
                return float(lengths[values.argmin()])
            lengths = lengths / 2 ** len(lengths)
        return 0

    def _total(self, z: np.ndarray, block: Block) -> float:
        y, weights = _split(block)
        return float((self._losses(z, y).reshape(len(z), -1) * weights).sum())

    def _losses(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        if self.loss == "squared":
            return (z - y) ** 2 / 2
        if self.loss == "softmax":
            z = _less_greatest(z)
            return np.log(np.exp(z).sum(axis=1)) - z[np.arange(len(z)), y[:, 0].astype(np.intp)]
        lack, sharpness = self._lack(z, y)
        return (np.maximum(lack, 0) + np.log1p(np.exp(-np.abs(lack)))) / sharpness

    def _slopes(self, z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each loss's first and second derivative. For softmax, the probabilities stand in for the second."""
        if self.loss == "squared":
            return z - y, np.ones(z.shape)
        if self.loss == "softmax":
            shares = np.exp(_less_greatest(z))
            shares /= shares.sum(axis=1, keepdims=True)
            return shares - (y == np.arange(z.shape[1])), shares
        lack, sharpness = self._lack(z, y)
        wrong = 1 / (1 + np.exp(-lack))
        # Far on the wrong side the loss is straight, which would ask for an endless step.
        bends = wrong * np.maximum(1 - wrong, 0.1 / (1 + np.abs(lack)))
        return np.where(y > 0, -wrong, wrong), sharpness * bends

    def _lack(self, z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, int]:
        """Both losses of two classes are `log(1 + exp(lack)) / sharpness`."""
        margin = np.where(y > 0, z, -z)
        return (
            (-margin, 1) if self.loss == "logistic" else (_HINGE_SHARPNESS * (1 - margin), _HINGE_SHARPNESS)
        )

    def _penalty(self, model: np.ndarray) -> float:
        return float(np.vdot(model, self._penalty_times(model))) / 2

    def _penalty_times(self, model: np.ndarray) -> np.ndarray:
        return np.vstack([self.penalty * model[:-1], np.zeros(model.shape[1])])

    def _next_scan(self) -> Rows:
        self.scans += 1
        return Rows(self.x, self.job, np.zeros(0) if self.x.sparse else self.centre)

    def _predictor(self, model: np.ndarray, dense: bool = False) -> Callable[[Block], np.ndarray]:
        weights = model[:-1]
        offsets = model[-1] - (self.centre @ weights if self.x.sparse and not dense else 0)
        return lambda block: block.values @ weights[block.columns] + offsets

    def _weighted_sum(
        self, weigh: Callable[[Block], tuple[np.ndarray, np.ndarray]], outputs: int, dense: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """`weigh` gives a weight for each row and output, and other numbers. With `dense`, it gets only dense blocks.

        Returns the weighted sums of the centred rows and of the intercept's ones, and the other numbers' totals.
        """
        count, expands = len(self.centre), dense and self.x.sparse

        def work(block: Block) -> Sums:
            if not isinstance(block.values, np.ndarray) and dense:
                values = np.tile(-self.centre, (block.values.shape[0], 1))
                values[:, block.columns] += block.values.toarray()
                block = block._replace(columns=slice(None), values=values)
            weights, others = weigh(block)
            return Sums(block.values.T @ weights, np.append(weights.sum(axis=0), others), block.columns)

        width, overall = 2 * outputs + count * expands, outputs * (count + 1) ** 2 * dense
        sums, found = self._next_scan().sums(work, "sgd", outputs, width=width, overall=overall, y=self.y)
        if self.x.sparse and not dense:
            sums -= np.outer(self.centre, found[:outputs])
        return np.vstack([sums, self.intercept * found[:outputs]]), found[outputs:]


def _split(block: Block) -> tuple[np.ndarray, np.ndarray | float]:
    """The rows' targets, and their weights."""
    return block.targets[:, :1], block.targets[:, 1:] if block.targets.shape[1] > 1 else 1.0


def _less_greatest(z: np.ndarray) -> np.ndarray:
    z = np.asfortranarray(z)  # NumPy reduces short rows slowly
    return z - z.max(axis=1, keepdims=True)


def _balanced(values: np.ndarray) -> np.ndarray:
    """Less their mean over the outputs, if there are several."""
    return values - values.mean(axis=-1, keepdims=True) if values.shape[-1] > 1 else values


def _inverse(hessians: np.ndarray) -> _Inverse:
    """Applies the inverse of each to its own column."""
    scales = unit_scales(hessians.diagonal(axis1=1, axis2=2).copy())[:, :, None]
    values, axes = np.linalg.eigh(hessians * scales * scales.mT)
    roots = scales * axes / np.sqrt(np.maximum(values, _LEAST_EIGENVALUE))[:, None]
    return lambda vectors: (roots @ (roots.mT @ vectors.T[:, :, None]))[:, :, 0].T
