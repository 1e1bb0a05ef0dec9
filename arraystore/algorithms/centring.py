"""A stored matrix less its column means, without ever storing that."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.algorithms.blocks import sum_rows
from arraystore.engine.snapshot import Snapshot
from arraystore.errors import InvalidError
from arraystore.ops.chain import mmchain
from arraystore.ops.gram import gram as raw_gram

# Subtracting the means after a product loses (mean / deviation) ** 2 in precision: four digits at this ratio.
_MOST_OFFSET = 100
_CHAIN_NUMBERS = 1 << 17  # with more, mmchain holds all of `x @ vectors`, which need not fit the budget


@dataclass(frozen=True)
class Centred:
    """`x - mean`, called C below. Products run on the encoded form unless that would cost too many digits."""

    x: Snapshot
    mean: np.ndarray
    squares: np.ndarray  # the diagonal of C.T @ C: exactly 0 for a constant column

    def _after_product(self) -> bool:
        deviation = np.sqrt(self.squares / self.x.shape[0])
        return bool((np.abs(self.mean) <= _MOST_OFFSET * deviation)[self.squares > 0].all())

    def chain(self, vectors: np.ndarray) -> np.ndarray:
        """`C.T @ (C @ vectors)`, in one scan."""
        if vectors.size > _CHAIN_NUMBERS or not self._after_product():

            def work(_: slice, block: np.ndarray) -> np.ndarray:
                block -= self.mean
                return block.T @ (block @ vectors)

            return sum_rows(self.x, work, what="the product", result=vectors.size, width=vectors.shape[1])
        varies = self.squares[:, None] > 0
        vectors = vectors * varies
        product = mmchain(self.x, vectors)
        return np.where(varies, product - np.outer(self.mean, self.x.shape[0] * (self.mean @ vectors)), 0)

    def gram(self) -> np.ndarray:
        """`C.T @ C`, in one scan."""
        if not self._after_product():

            def work(_: slice, block: np.ndarray) -> np.ndarray:
                block -= self.mean
                return block.T @ block

            return sum_rows(self.x, work, what="the Gram matrix", result=len(self.mean) ** 2)
        gram = raw_gram(self.x, dtype=np.float64)
        for row, mean in zip(gram, self.mean, strict=True):
            row -= self.x.shape[0] * mean * self.mean
        gram[self.squares == 0] = gram[:, self.squares == 0] = 0
        return gram


def centre(x: Snapshot, solver: str) -> Centred:
    return centre_with_targets(x, np.empty((x.shape[0], 0)), solver, subtract=True)[0]


def centre_with_targets(
    x: Snapshot, y: Any, solver: str, *, subtract: bool
) -> tuple[Centred, np.ndarray, np.ndarray]:
    """In one scan: C, the means of `y`, and `C.T @ (y - means)`. Without `subtract`, all means count as 0."""
    rows, columns = x.shape

    def targets(span: slice) -> np.ndarray:
        return np.array(y[span], np.float64).reshape(span.stop - span.start, -1)

    # Sums are taken about the first row, which lies within the data, so that large offsets do not cancel.
    first = x[0].astype(np.float64) if subtract else np.zeros(columns)
    first_y = targets(slice(0, 1))[0]
    count = len(first_y)
    if not subtract:
        first_y = np.zeros(count)

    def work(span: slice, block: np.ndarray) -> np.ndarray:
        block -= first
        wanted, ones = targets(span) - first_y, np.ones(len(block))
        x_sums = [ones @ block, np.einsum("ij,ij->j", block, block)]
        y_sums = [ones @ wanted, np.einsum("ij,ij->j", wanted, wanted)]
        return np.concatenate([*x_sums, *y_sums, (block.T @ wanted).ravel()])

    size = 2 * (columns + count) + columns * count
    totals = sum_rows(x, work, what=solver, result=2 * size, width=2 * count + 1)
    sums, squares, sums_y, squares_y, cross = np.split(totals, np.cumsum([columns, columns, count, count]))
    for name, values in (("x", squares), ("y", squares_y)):
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            raise InvalidError(
                f"{solver} needs finite values, but column {bad[0]} of {name} holds NaN, infinity or a value too "
                "large to square; drop or fill those rows first"
            )
    if not subtract:
        sums, sums_y = np.zeros(columns), np.zeros(count)
    centred = Centred(x, first + sums / rows, np.maximum(squares - sums * (sums / rows), 0))
    return centred, first_y + sums_y / rows, cross.reshape(columns, count) - np.outer(sums, sums_y / rows)
