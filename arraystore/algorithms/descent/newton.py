"""Checking where the steps ended, and going on by Newton's method if that is short of the optimum.

Steps barely move along directions in which the rows barely vary. Correlated columns and outlying rows make such
directions, and the epochs' losses do not show them. Newton's step does: it predicts how much loss is left to remove.

A model is one vector here: the coefficients of the columns less `centre`, and then the intercept.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from arraystore.algorithms.cholesky import unit_scales
from arraystore.algorithms.descent.order import Runs
from arraystore.engine.sources.source import Source

if TYPE_CHECKING:
    from scipy.sparse import csr_array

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
_BLOCK_NUMBERS = 1 << 16
_VECTORS, _HESSIANS = 12, 5  # temporaries included

Block: TypeAlias = "np.ndarray | csr_array"


def numbers_held(columns: int) -> int:
    return _VECTORS * columns + (_HESSIANS * (columns + 1) ** 2 if columns <= HESSIAN_COLUMNS else 0)


@dataclass
class Objective:
    """Scans run on one thread, in row order, so their bits do not depend on the budget."""

    x: Source
    y: Source
    loss: str
    penalty: float
    intercept: bool
    runs: Runs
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
        size, rows = len(model), self.x.shape[0]
        value, gradient, curvature = 0.0, np.zeros(size), np.zeros((size, size) if is_narrow else 1)
        for block, y in self._blocks(dense=is_narrow):
            z = self._times(block, model)
            slopes, bends = self._slopes(z, y)
            value += float(self._losses(z, y).sum())
            gradient += self._sums(block, slopes)
            if is_narrow:
                weighted = np.column_stack([block, np.full(len(z), float(self.intercept))])
                weighted *= np.sqrt(bends)[:, None]
                curvature += weighted.T @ weighted
            else:
                curvature += bends.sum()
        if not is_narrow:  # the true diagonal would be an outlying row's, which suits no other
            curvature = curvature * np.append(self.spreads, self.intercept)
        penalties = self._penalty_times(np.ones(size))
        return (
            value / rows + model @ self._penalty_times(model) / 2,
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
        for count in range(1, _PRODUCTS[1] + 1):
            image = np.zeros(len(model))
            for block, y in self._blocks(dense=False):
                bends = self._slopes(self._times(block, model), y)[1]
                image += self._sums(block, bends * self._times(block, direction))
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
        lengths = _LENGTHS
        while lengths[0] > _LEAST_LENGTH:
            values = np.zeros(len(lengths))
            for block, y in self._blocks(dense=False):
                z, change = self._times(block, model), self._times(block, step)
                values += [self._losses(z + length * change, y).sum() for length in lengths]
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

    def _blocks(self, *, dense: bool) -> Iterator[tuple[Block, np.ndarray]]:
        """Rows and their labels. Dense blocks are centred, and sparse ones are not."""
        self.scans += 1
        bounds, (rows, columns) = self.runs.bounds[: -1 : self.runs.strata].tolist(), self.x.shape
        height = max(_BLOCK_NUMBERS // columns, 1)
        for start, stop in zip(bounds, [*bounds[1:], rows], strict=True):
            y = self.y.dense_rows(slice(start, stop)).astype(np.float64)
            values = self.x.rows(np.arange(start, stop))
            if self.x.sparse and not dense:
                yield values.astype(np.float64, copy=False), y
                continue
            for top in range(0, len(y), height):
                part = values[top : top + height]
                part = part.toarray() if self.x.sparse else part
                yield part.astype(np.float64, copy=False) - self.centre, y[top : top + height]
            del values, part  # before the next read, so that only one is held

    def _times(self, block: Block, vector: np.ndarray) -> np.ndarray:
        shift = 0 if isinstance(block, np.ndarray) else self.centre @ vector[:-1]
        return block @ vector[:-1] + (vector[-1] - shift)

    def _sums(self, block: Block, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the centred rows, and of the intercept's ones."""
        shift = 0 if isinstance(block, np.ndarray) else self.centre * weights.sum()
        return np.append(weights @ block - shift, self.intercept * weights.sum())


def _solved(hessian: np.ndarray, vector: np.ndarray) -> np.ndarray:
    if not np.isfinite(hessian).all():
        return np.full(len(vector), np.nan)
    scales = unit_scales(hessian.diagonal().copy())
    values, axes = np.linalg.eigh(hessian * scales * scales[:, None])
    return scales * (axes @ ((scales * vector) @ axes / np.maximum(values, _LEAST_EIGENVALUE)))
