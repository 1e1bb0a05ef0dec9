"""The solvers' scans of a sparse matrix. The means are subtracted from products, never from its zeros."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Source
from arraystore.ops.csr_blocks import BLOCK_NUMBERS, Block, each_block, first_missing
from arraystore.read import pieces
from arraystore.runtime.job import Job

if TYPE_CHECKING:
    from scipy.sparse import coo_array, csr_array

R = TypeVar("R")

_DOUBLE = np.dtype(np.float64)
SAMPLE_ENTRIES = 1 << 18

FARTHEST = np.dtype([("row", np.int64), ("label", np.int64), ("distance", np.float64)])


@dataclass(frozen=True)
class Shifted:
    """A sparse matrix less `shift`, which is zero but in columns that have no zeros.

    Only those can have a mean that dwarfs their deviation, and they can be centred entry by entry.
    """

    x: Source
    shift: np.ndarray

    def fold(
        self, work: Callable[[Block], R], combine: Callable[[R], object], what: str, vectors: int
    ) -> None:
        """See `each_block`. `work` may hold two products with that many vectors, on either side."""
        shifts = self.shift.any()

        def centred(block: Block) -> R:
            if shifts:
                block.matrix.data -= self.shift[block.columns][block.matrix.indices]
            return work(block)

        scratch = 16 * vectors * min(self.x.shape[1], pieces.PIECE_ENTRIES)
        run(
            once(
                each_block(
                    self.x, centred, combine, what=what, dtype=_DOUBLE, vectors=vectors, scratch=scratch
                )
            ),
            Job.begin(),
        )

    def summed(self, work: Callable[[Block], np.ndarray], what: str, vectors: int) -> np.ndarray:
        """The sum of what `work` gives for each block: `vectors` numbers for each of its columns."""
        total = np.zeros((self.x.shape[1], vectors))

        def add(found: tuple[slice | np.ndarray, np.ndarray]) -> None:
            total[found[0]] += found[1]

        self.fold(lambda block: (block.columns, work(block)), add, what, vectors)
        return total

    def gradient(
        self, mean: np.ndarray, vectors: np.ndarray, targets: Callable[[np.ndarray], np.ndarray] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Centred.gradient`, where `mean` is what the shift has left of the means."""
        vectors, offsets, count = np.ascontiguousarray(vectors), mean @ vectors, vectors.shape[1]
        product, moments, done = np.zeros(vectors.shape), np.zeros((2, count)), 0

        def moments_of(errors: np.ndarray) -> np.ndarray:
            return np.array([errors.sum(axis=0), np.einsum("ij,ij->j", errors, errors)])

        def work(block: Block) -> tuple[slice | np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
            errors = block.matrix @ vectors[block.columns] - offsets
            if targets is not None:
                errors -= targets(block.rows)
            return block.columns, block.matrix.T @ errors, moments_of(errors), block.rows

        def add_empty(stop: int, filled: np.ndarray) -> None:
            """The rows without entries, from `done` on."""
            if targets is None:
                moments[:] += (stop - done - len(filled)) * moments_of(-offsets[None])
            elif stop - done > len(filled):
                step = max(BLOCK_NUMBERS // count, 1)
                for start in range(done, stop, step):
                    rows = np.setdiff1d(np.arange(start, min(start + step, stop)), filled, assume_unique=True)
                    moments[:] += moments_of(-offsets - targets(rows))

        def add(found: tuple[slice | np.ndarray, np.ndarray, np.ndarray, np.ndarray]) -> None:
            nonlocal done
            columns, share, own, rows = found
            product[columns] += share
            moments[:] += own
            add_empty(int(rows[-1]) + 1, rows)
            done = int(rows[-1]) + 1

        self.fold(work, add, "the product", count)
        add_empty(self.x.shape[0], np.arange(0))
        product -= np.outer(mean, moments[0])
        return product, moments[1]

    def gram(self) -> np.ndarray:
        total = np.zeros((self.x.shape[1],) * 2)

        def work(block: Block) -> tuple[np.ndarray, "coo_array"]:
            return np.arange(len(total))[block.columns], (block.matrix.T @ block.matrix).tocoo()

        def add(found: tuple[np.ndarray, "coo_array"]) -> None:
            columns, product = found
            total[columns[product.row], columns[product.col]] += product.data

        self.fold(work, add, "the Gram matrix", 1)
        return total


def sums_about(
    x: Source, first: np.ndarray, targets: Callable[[slice | np.ndarray], np.ndarray], count: int, what: str
) -> tuple[np.ndarray, np.ndarray]:
    """For D = `x - first`: the sums of D, D**2, y, y**2 and `D.T @ y`, end to end; and which columns are full."""
    rows, step = x.shape[0], max(BLOCK_NUMBERS // max(count, 1), 1)
    sums_y, squares_y = np.zeros(count), np.zeros(count)

    def work(block: Block) -> np.ndarray:
        matrix, wanted = block.matrix, targets(block.rows)
        gaps = matrix.data - first[block.columns][matrix.indices]
        own = [np.bincount(matrix.indices, weights, matrix.shape[1]) for weights in (None, gaps, gaps**2)]
        matrix.data = gaps
        cross = matrix.T @ wanted
        matrix.data = np.ones(len(gaps))
        return np.column_stack([*own, cross, matrix.T @ wanted])

    found = Shifted(x, np.zeros(0)).summed(work, what, 3 + 2 * count)
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, rows if count else 0, step):
            wanted = targets(slice(start, min(start + step, rows)))
            sums_y += wanted.sum(axis=0)
            squares_y += np.einsum("ij,ij->j", wanted, wanted)
        zeros = rows - found[:, 0]
        beside_zeros = np.where(zeros[:, None] > 0, sums_y - found[:, 3 + count :], 0)
        cross = found[:, 3 : 3 + count] - first[:, None] * beside_zeros
        sums, squares = found[:, 1] - zeros * first, found[:, 2] + zeros * first**2
    return np.concatenate([sums, squares, sums_y, squares_y, cross.ravel()]), zeros == 0


def sample_size(x: Source) -> int:
    """How many rows make a sample, by their mean number of entries."""
    return SAMPLE_ENTRIES * x.shape[0] // max(x.entries, 1)


def sample(data: Shifted, rows: np.ndarray) -> "csr_array":
    matrix = data.x.rows(rows).astype(np.float64)
    matrix.data -= data.shift[matrix.indices]
    return matrix


class Assignment:
    """The rows' nearest centers, which are given about `mean`. Empty rows all share one, and are never visited."""

    def __init__(self, data: Shifted, mean: np.ndarray, centers: np.ndarray) -> None:
        self._data, self._offset, self._k = data, mean - data.shift, len(centers)
        self._centers = np.ascontiguousarray((centers + self._offset).T)
        self._norms = np.einsum("ij,ij->j", self._centers, self._centers)
        self._of_empty = int(self._norms.argmin())

    def _nearest(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        matrix = block.matrix
        scores = self._norms - 2 * (matrix @ self._centers[block.columns])
        lengths = np.add.reduceat(matrix.data**2, matrix.indptr[:-1])
        return scores.argmin(axis=1), np.maximum(scores.min(axis=1) + lengths, 0)

    def _with_empty(self, counts: np.ndarray) -> int:
        empty = self._data.x.shape[0] - int(counts.sum())
        counts[self._of_empty] += empty
        return empty

    def sums(self) -> tuple[np.ndarray, np.ndarray]:
        k = self._k
        sums, counts = np.zeros(self._centers.shape), np.zeros(k)

        def work(block: Block) -> tuple[slice | np.ndarray, np.ndarray, np.ndarray]:
            matrix, labels = block.matrix, self._nearest(block)[0]
            places = matrix.indices.astype(np.int64) * k + labels.repeat(np.diff(matrix.indptr))
            own = np.bincount(places, matrix.data, matrix.shape[1] * k).reshape(-1, k)
            return block.columns, own, np.bincount(labels, minlength=k)

        def add(found: tuple[slice | np.ndarray, np.ndarray, np.ndarray]) -> None:
            sums[found[0]] += found[1]
            counts[:] += found[2]

        self._data.fold(work, add, "kmeans", k)
        self._with_empty(counts)
        return sums.T - np.outer(counts, self._offset), counts

    def farthest(self) -> np.ndarray:
        """The `k` rows that are farthest from their centers."""
        best, empty = np.empty(0, FARTHEST), np.arange(0)
        rows, seen = self._data.x.shape[0], 0

        def work(block: Block) -> np.ndarray:
            found = np.empty(len(block.rows), FARTHEST)
            found["row"] = block.rows
            found["label"], found["distance"] = self._nearest(block)
            return found

        def keep(found: np.ndarray) -> None:
            nonlocal best
            best = np.concatenate([best, found])
            best = best[np.lexsort([best["row"], -best["distance"]])[: self._k]]

        def add(found: np.ndarray) -> None:
            nonlocal empty, seen
            empty, seen = first_missing(empty, seen, found["row"], self._k)
            keep(found)

        self._data.fold(work, add, "kmeans", self._k)
        empty = first_missing(empty, seen, np.array([rows]), self._k)[0]
        keep(np.array([(row, self._of_empty, self._norms.min()) for row in empty.tolist()], FARTHEST))
        return best

    def label(self, out: np.ndarray | None) -> tuple[np.ndarray, float]:
        counts, inertia = np.zeros(self._k, np.int64), 0.0
        if out is not None:
            out[:] = self._of_empty

        def add(found: tuple[np.ndarray, np.ndarray, np.ndarray]) -> None:
            nonlocal inertia
            rows, labels, distances = found
            if out is not None:
                out[rows] = labels
            counts[:] += np.bincount(labels, minlength=self._k)
            inertia += distances.sum()

        self._data.fold(lambda block: (block.rows, *self._nearest(block)), add, "kmeans", self._k)
        return counts, float(inertia + self._with_empty(counts) * self._norms.min())
