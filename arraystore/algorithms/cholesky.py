"""An approximate inverse of the normal equations, from the Cholesky factor of a Gram matrix of any size.

The matrices are spooled as panels of columns. Panels follow only the number of columns, so the budget never changes
a result.
"""

import math
from contextlib import ExitStack
from itertools import accumulate

import numpy as np

from arraystore.algorithms import arguments
from arraystore.algorithms.centred import Centred
from arraystore.algorithms.spool import Spool

MOST_COLUMNS = 1 << 14  # the work grows with their cube, and takes minutes here

_PANEL_NUMBERS = 1 << 16
_LEAST_WIDTH = 32  # narrower panels would starve BLAS
_MOST_PANELS = 128
_PANEL_COPIES = 5
# Added to the unit diagonal, since dependent columns have no factor. A smaller one would magnify their rounding.
_LEAST_SHIFT = 1e-12


class _Panels:
    """Lower triangular matrices, numbered from 0. A panel is some columns, from the diagonal down."""

    def __init__(self, matrices: int, size: int, width: int, held: ExitStack) -> None:
        self.spans = [slice(start, min(start + width, size)) for start in range(0, size, width)]
        self._shapes = [(size - span.start, span.stop - span.start) for span in self.spans]
        self._starts = [0, *accumulate(map(math.prod, self._shapes))]
        self._spool = Spool(matrices * self._starts[-1], held)

    def read(self, matrix: int, panel: int) -> np.ndarray:
        return self._spool.read(matrix * self._starts[-1] + self._starts[panel], self._shapes[panel])

    def write(self, matrix: int, panel: int, values: np.ndarray) -> None:
        self._spool.write(matrix * self._starts[-1] + self._starts[panel], values)


class Factors:
    """Of `C.T @ C + penalty * I`, scaled to a unit diagonal, for each penalty. It takes a scan for each panel,
    unless `gram` is given.

    A factor's blocks on the diagonal are stored inverted.
    """

    def __init__(
        self, centred: Centred, penalties: np.ndarray, held: ExitStack, gram: np.ndarray | None
    ) -> None:
        size = len(centred.mean)
        self._penalties = np.unique(penalties)
        width = min(max(_PANEL_NUMBERS // size, _LEAST_WIDTH, size // _MOST_PANELS), size)
        held.enter_context(
            arguments.hold(_PANEL_COPIES * size * width, "linreg_cg on nearly dependent columns", centred.job)
        )
        self._panels = _Panels(len(self._penalties) + 1, size, width, held)
        for panel, span in enumerate(self._panels.spans):
            picking = np.eye(size, span.stop - span.start, -span.start)
            columns = centred.gradient(picking)[0] if gram is None else gram[:, span]
            self._panels.write(0, panel, columns[span.start :])
            del columns
        self._scales = [unit_scales(centred.squares + penalty) for penalty in self._penalties]
        for index in range(len(self._penalties)):
            shift = _LEAST_SHIFT
            while not self._factored(index, shift):
                shift *= 10

    def solve(self, vectors: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """Each column of `vectors` has its own penalty."""
        result, panels = np.empty_like(vectors), list(enumerate(self._panels.spans))
        for index in np.unique(self._penalties.searchsorted(penalties)).tolist():
            own, scales = penalties == self._penalties[index], self._scales[index][:, None]
            values = vectors[:, own] * scales
            for panel, span in panels:
                inverse, below = np.split(self._panels.read(index + 1, panel), [span.stop - span.start])
                values[span] = inverse @ values[span]
                values[span.stop :] -= below @ values[span]
            for panel, span in reversed(panels):
                inverse, below = np.split(self._panels.read(index + 1, panel), [span.stop - span.start])
                values[span] = inverse.T @ (values[span] - below.T @ values[span.stop :])
            result[:, own] = values * scales
        return result

    def _factored(self, index: int, shift: float) -> bool:
        scales, spans = self._scales[index], self._panels.spans
        for panel, span in enumerate(spans):
            values, width = self._panels.read(0, panel), span.stop - span.start
            values *= scales[span.start :, None]
            values *= scales[span]
            np.fill_diagonal(values, 1 + shift)
            for earlier in range(panel):
                rows = self._panels.read(index + 1, earlier)[span.start - spans[earlier].start :]
                values -= rows @ rows[:width].T
            try:
                corner = np.linalg.cholesky(values[:width])
            except np.linalg.LinAlgError:
                return False
            values[width:] = np.linalg.solve(corner, values[width:].T).T
            values[:width] = np.linalg.inv(corner)
            self._panels.write(index + 1, panel, values)
        return True


def unit_scales(diagonal: np.ndarray) -> np.ndarray:
    """What brings a diagonal to 1 from both sides. A constant column gets 0, and so never a coefficient."""
    return np.divide(1, np.sqrt(diagonal), out=np.zeros_like(diagonal), where=diagonal > 0)
