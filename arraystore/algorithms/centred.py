"""A matrix less its column means, without ever storing that."""

from dataclasses import dataclass

import numpy as np

from arraystore.algorithms import sparse
from arraystore.algorithms.blocks import sum_rows
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.ops.products.chain import mmchain
from arraystore.ops.products.gram import gram as raw_gram
from arraystore.runtime.errors import InvalidError

# Subtracting the means after a product loses (mean / deviation) ** 2 in precision: four digits at this ratio.
_MOST_OFFSET = 100
_CHAIN_NUMBERS = 1 << 17  # with more, mmchain holds all of `x @ vectors`, which need not fit the budget


@dataclass(frozen=True)
class Targets:
    """Some columns of `y`, less their means."""

    y: Source
    mean: np.ndarray
    columns: np.ndarray

    def __call__(self, rows: slice | np.ndarray) -> np.ndarray:
        values = self.y.dense_rows(rows).astype(np.float64).reshape(-1, len(self.mean))
        return (values - self.mean)[:, self.columns]


@dataclass(frozen=True)
class Centred:
    """`x - mean`, called C below. Products run on the encoded form unless that would cost too many digits."""

    x: Source
    mean: np.ndarray
    squares: np.ndarray  # the diagonal of C.T @ C: exactly 0 for a constant column
    shifted: sparse.Shifted | None = None  # for a sparse matrix

    def row(self, index: int) -> np.ndarray:
        return self.x.dense_rows(slice(index, index + 1))[0] - self.mean

    def _after_product(self) -> bool:
        deviation = np.sqrt(self.squares / self.x.shape[0])
        return bool((np.abs(self.mean) <= _MOST_OFFSET * deviation)[self.squares > 0].all())

    def chain(self, vectors: np.ndarray) -> np.ndarray:
        """`C.T @ (C @ vectors)`, in one scan."""
        if vectors.size > _CHAIN_NUMBERS or not self._after_product():
            return self.gradient(vectors)[0]
        varies = self.squares[:, None] > 0
        vectors = vectors * varies
        product = mmchain(self.x, vectors)
        return np.where(varies, product - np.outer(self.mean, self.x.shape[0] * (self.mean @ vectors)), 0)

    def gradient(self, vectors: np.ndarray, targets: Targets | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For `errors = C @ vectors - targets`: `C.T @ errors` and their sums of squares, in one scan.

        Means and targets are subtracted row by row, so the result is as exact as the errors are small.
        """
        varies = self.squares[:, None] > 0
        vectors = vectors * varies
        if self.shifted is not None:
            product, squares = self.shifted.gradient(self.mean - self.shifted.shift, vectors, targets)
            return product * varies, squares

        def work(span: slice, block: np.ndarray) -> np.ndarray:
            block -= self.mean
            errors = block @ vectors if targets is None else block @ vectors - targets(span)
            found = np.empty((len(vectors) + 1, errors.shape[1]))
            np.matmul(block.T, errors, out=found[:-1])
            found[-1] = np.einsum("ij,ij->j", errors, errors)
            return found

        count, y = vectors.shape[1], targets.y if targets else None
        found = sum_rows(
            self.x, work, what="the product", result=vectors.size + count, width=3 * count, targets=y
        )
        return found[:-1] * varies, found[-1]

    def gram(self) -> np.ndarray:
        """`C.T @ C`, in one scan."""
        if self.shifted is None and not self._after_product():

            def work(_: slice, block: np.ndarray) -> np.ndarray:
                block -= self.mean
                return block.T @ block

            return sum_rows(self.x, work, what="the Gram matrix", result=len(self.mean) ** 2)
        if self.shifted is None:
            gram, means = raw_gram(self.x, dtype=np.float64), self.mean
        else:
            gram, means = self.shifted.gram(), self.mean - self.shifted.shift
        for row, mean in zip(gram, means, strict=True):
            row -= self.x.shape[0] * mean * means
        gram[self.squares == 0] = gram[:, self.squares == 0] = 0
        return gram


def centre(x: Source, solver: str) -> Centred:
    return centre_with_targets(x, InMemory(np.empty((x.shape[0], 0))), solver, subtract=True)[0]


def centre_with_targets(
    x: Source, y: Source, solver: str, *, subtract: bool
) -> tuple[Centred, np.ndarray, np.ndarray]:
    """In one scan: C, the means of `y`, and `C.T @ (y - means)`. Without `subtract`, all means count as 0."""
    rows, columns = x.shape

    def targets(span: slice | np.ndarray) -> np.ndarray:
        values = np.array(y.dense_rows(span), np.float64)
        return values if values.ndim == 2 else values[:, None]

    # Sums are taken about the first row, which lies within the data, so that large offsets do not cancel.
    first = x.dense_rows(slice(0, 1))[0].astype(np.float64) if subtract else np.zeros(columns)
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
    if x.sparse:
        totals, full = sparse.sums_about(x, first, lambda span: targets(span) - first_y, count, solver)
    else:
        totals, full = sum_rows(x, work, what=solver, result=2 * size, width=2 * count + 1, targets=y), None
    sums, squares, sums_y, squares_y, cross = np.split(totals, np.cumsum([columns, columns, count, count]))
    for name, values in (("x", squares), ("y", squares_y)):
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            raise InvalidError(
                f"{solver} needs finite values, but column {bad[0]} of {name} holds NaN, infinity or a value too "
                "large to square; drop or fill those rows first"
            )
    if not subtract:
        sums, sums_y = np.zeros(columns), np.zeros(count)
    mean = first + sums / rows
    shifted = None if full is None else sparse.Shifted(x, np.where(full, mean, 0))
    centred = Centred(x, mean, np.maximum(squares - sums * (sums / rows), 0), shifted)
    return centred, first_y + sums_y / rows, cross.reshape(columns, count) - np.outer(sums, sums_y / rows)
