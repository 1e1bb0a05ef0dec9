"""A matrix less its column means, without ever storing that."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.algorithms.blocks import Block, Rows, Sums, column_moments, less_fill, targets
from arraystore.engine.scan import run
from arraystore.engine.sources.feeds import Feed
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.union import Combined
from arraystore.model.values import Cells
from arraystore.ops.products.chain import chain_now
from arraystore.ops.products.gram import squared
from arraystore.ops.summation import aligned
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job

# Subtracting the means after a product loses (mean / deviation) ** 2 in precision: four digits at this ratio.
_MOST_OFFSET = 100
_CHAIN_NUMBERS = 1 << 17  # with more, mmchain holds all of `x @ vectors`, which need not fit the budget
_SAMPLE_ROWS = 65
_THIN = 8  # with more cells than this for each entry, a sparse product is faster than a dense one
_DOUBLE = np.dtype(np.float64)


class Targets(NamedTuple):
    """Some columns of `y`, less their means."""

    y: Source
    mean: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True)
class Centred(Rows):
    """`x + origin - mean`, called C below. Products run on the encoded form unless that would cost too many digits.

    Blocks are shifted by the means of the columns that store every cell: only those can have a mean that dwarfs
    their deviation. The `rest` of the means is subtracted from products, never from a sparse matrix's zeros.
    If the matrix is entries over a fill, `x` is the sparse matrix that is left once that `origin` is taken from it.
    """

    origin: np.ndarray
    mean: np.ndarray  # of `x + origin`
    totals: np.ndarray  # of C's columns: 0, unless no means were subtracted
    squares: np.ndarray  # the diagonal of C.T @ C: exactly 0 for a constant column
    products: np.ndarray | None  # all of C.T @ C, if the first scan took it
    taken_about: np.ndarray  # the first scan's sums were taken this far from the means

    @property
    def rest(self) -> np.ndarray:
        return self.mean - self.origin - self.shift

    def rows(self, indices: np.ndarray) -> np.ndarray:
        return self.x.dense_rows(indices).astype(np.float64) + self.origin - self.mean

    @cached_property
    def _after_product(self) -> bool:
        deviation = np.sqrt(self.squares / self.x.shape[0])
        return bool((np.abs(self.mean) <= _MOST_OFFSET * deviation)[self.squares > 0].all())

    def chain(self, vectors: np.ndarray) -> np.ndarray:
        """`C.T @ (C @ vectors)`, in one scan."""
        # mmchain would take two scans of such an expression. A short matrix's `x @ vectors` is no larger than they are.
        is_evaluated = self.x.sparse and not (self.x.stored or self.x.shortcuts)
        is_short = self.x.sparse and self.x.shape[0] <= self.x.shape[1]
        if is_evaluated or (vectors.size > _CHAIN_NUMBERS and not is_short) or not self._after_product:
            return self.gradient(vectors)[0]
        own = aligned(np.empty, *vectors.shape)
        own[...] = vectors
        own[self._constant] = 0
        product = chain_now(self.x, own, None, _DOUBLE, self.job)
        product -= np.outer(self.x.shape[0] * (self.mean @ own), self.mean).T
        product[self._constant] = 0
        return product

    @cached_property
    def _constant(self) -> np.ndarray:
        """The constant columns, but for those of zeros, which add nothing to a product."""
        return np.flatnonzero((self.squares == 0) & (self.mean != 0))

    def gradient(self, vectors: np.ndarray, wanted: Targets | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For `errors = C @ vectors - wanted`: `C.T @ errors` and their sums of squares, in one scan.

        Means and targets are subtracted row by row, so the result is as exact as the errors are small.
        """
        varies = self.squares[:, None] > 0
        vectors = np.multiply(vectors, varies, order="C")
        offsets, count = self.rest @ vectors if self.x.sparse else None, vectors.shape[1]

        def work(block: Block) -> Sums:
            errors = block.values @ vectors[block.columns]
            if wanted:
                errors -= (block.targets - wanted.mean)[:, wanted.columns]
            if offsets is None:
                return Sums(block.values.T @ errors, np.einsum("ij,ij->j", errors, errors)[None])
            errors -= offsets
            return Sums(block.values.T @ errors, block.copies * column_moments(errors), block.columns)

        product, moments = self.sums(work, "the product", count, y=wanted.y if wanted else None)
        if offsets is not None:
            product -= np.outer(self.rest, moments[0])
        return product * varies, moments[-1]

    def gram(self) -> np.ndarray:
        """`C.T @ C`, in one scan."""
        x, means, shift = self.x, self.mean - self.origin, self.shift
        if not x.sparse and not self._after_product:
            return self.sums(lambda b: Sums(b.values.T @ b.values), "the Gram matrix", len(means), width=0)[0]
        if isinstance(x, Feed) and shift.any():
            x, means = Combined([x], lambda at, own: Cells(at, own[0] - shift[at[1]]), _DOUBLE), self.rest
        gram = run(squared(x, _DOUBLE, self.job), self.job)
        sums = x.shape[0] * means + self.totals
        for row, mean, total in zip(gram, means, self.totals, strict=True):
            row -= mean * sums + total * means
        gram[self.squares == 0] = gram[:, self.squares == 0] = 0
        return gram


def _products(block: Block, shift: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each shifted column's products with all of them, with `wanted` and with ones. If sparse, then its entries."""
    values, width, counted = block.values, len(shift), []
    if not isinstance(values, np.ndarray):
        from scipy.sparse import csr_array

        indices, ones = np.arange(width)[block.columns][values.indices], np.ones((len(wanted), 1))
        values = csr_array((values.data, indices, values.indptr), (len(wanted), width))
        counted = [np.bincount(indices, minlength=width)]
        if _THIN * (values.nnz / len(wanted) + np.count_nonzero(shift)) < width:
            values = values - csr_array(ones) @ csr_array(shift[None])
            return np.column_stack(
                [(values.T @ values).toarray(), values.T @ wanted, values.T @ ones, *counted]
            )
        values = values.toarray()
    found = np.empty((width, width + wanted.shape[1] + 1))
    kernels.column_products(values, shift, np.ascontiguousarray(wanted), found)
    return np.column_stack([found, *counted]) if counted else found


def centre(
    x: Source,
    job: Job,
    solver: str,
    y: Source | None = None,
    *,
    subtract: bool = True,
    products: bool = False,
) -> tuple[Centred, np.ndarray, np.ndarray]:
    """In one scan: C, the means of `y`, and `C.T @ (y - means)`. Without `subtract`, all means count as 0.

    With `products`, the scan also takes `C.T @ C`, unless that would fill a sparse matrix's zeros.
    """
    x, origin = less_fill(x)
    # Sums are taken about values that the columns hold, so that large offsets do not cancel.
    products = products and (subtract or not origin.any())
    some = min(_SAMPLE_ROWS if products else 1, x.shape[0])
    first, first_y = (
        np.sort(targets(each, slice(0, some), some), axis=0)[some // 2].copy() for each in (x, y)
    )
    if not subtract:
        first, first_y = 0 - origin, np.zeros_like(first_y)
    rows, count = x.shape[0], len(first_y)

    def work(block: Block) -> Sums:
        """For each column: its moments and products with `y`. If sparse, also those of ones in its entries."""
        values, wanted = block.values, block.targets - first_y
        if products:
            return Sums(_products(block, first, wanted), column_moments(wanted))
        if isinstance(values, np.ndarray):
            return Sums(np.concatenate([column_moments(values), wanted.T @ values]).T, column_moments(wanted))
        gaps, cross = values.data, values.T @ wanted
        own = [np.bincount(values.indices, weights, values.shape[1]) for weights in (gaps, gaps**2, None)]
        values.data = np.ones(len(gaps))
        found = np.column_stack([*own[:2], cross, own[2], values.T @ wanted])
        return Sums(found, column_moments(wanted), block.columns)

    vectors = 3 + 2 * count if x.sparse else 2 + count
    scan, square = Rows(x, job, first), None
    if products:
        width = count + x.sparse * len(first)
        found, (sums_y, squares_y) = scan.for_kernel().sums(
            work, solver, len(first) + count + 1 + x.sparse, width=width, y=y
        )
        square, cross, sums, entries = np.split(found, len(first) + np.array([0, count, count + 1]), axis=1)
        found = np.column_stack([sums, square.diagonal(), cross, entries])
    else:
        found, (sums_y, squares_y) = scan.sums(work, solver, vectors, y=y)
    sums, squares, cross, zeros = found[:, 0], found[:, 1], found[:, 2 : 2 + count], np.zeros(len(first))
    if x.sparse:
        zeros = rows - found[:, 2 + count]
    if x.sparse and not products:  # each cell that is not stored is `-first`
        with np.errstate(invalid="ignore", over="ignore"):
            cross -= first[:, None] * np.where(zeros[:, None] > 0, sums_y - found[:, 3 + count :], 0)
            sums, squares = sums - zeros * first, squares + zeros * first**2
    for name, values in (("x", squares), ("y", squares_y)):
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            raise InvalidError(
                f"{solver} needs finite values, but column {bad[0]} of {name} holds NaN, infinity or a value too "
                "large to square; drop or fill those rows first"
            )
    totals = np.zeros_like(sums)
    if not subtract:
        totals, sums, sums_y = sums, totals, np.zeros(count)
    mean = first + sums / rows
    squares = np.maximum(squares - sums * (sums / rows), 0)
    gram = None if square is None else square - np.outer(sums, sums / rows)
    centred = Centred(
        x, job, np.where(zeros, 0, mean), origin, mean + origin, totals, squares, gram, sums / rows
    )
    return centred, first_y + sums_y / rows, cross - np.outer(sums, sums_y / rows)
