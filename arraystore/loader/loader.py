"""The loader that users see: its arguments and its epochs."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from arraystore.errors import InvalidError, UnsupportedError
from arraystore.loader.windows import Pass, Rows, batches


class Loader:
    """Mini-batches of rows, fetched on background threads. Each pass over it is a new epoch.

    One array yields arrays, and several yield tuples. Batches are writable, and neighbouring ones
    are slices of one allocation: copy a batch if you keep only a few.

    Parameters
    ----------
    *arrays
        Stored, NumPy or SciPy arrays of one length. Sparse ones give SciPy batches. The loader
        stays on the versions they have now.
    batch_size
        Rows in a batch.
    shuffle
        Visit the rows in an exact uniform permutation, which takes 4 bytes a row from the budget.
    seed
        With the epoch and the number of rows, it fixes the order on any machine and release.
        By default one is drawn, and can be read from `seed`.
    prefetch
        Fetch at least this many batches ahead, where the budget allows. 0 uses no background threads.
    drop_last
        Leave out a last batch that is short.
    """

    def __init__(
        self,
        *arrays: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        prefetch: int = 4,
        drop_last: bool = False,
    ) -> None:
        self._batch_size = _integer("batch_size", batch_size, 1)
        self._prefetch = _integer("prefetch", prefetch, 0)
        self._shuffle = _flag("shuffle", shuffle)
        self._seed = _integer("seed", np.random.SeedSequence().entropy if seed is None else seed, 0)
        self._epoch = 0
        if not arrays:
            raise InvalidError("Loader needs at least one array")
        self._sources = [_rows_of(array) for array in arrays]
        lengths = [source.shape[0] for source in self._sources]
        if len(set(lengths)) > 1:
            raise InvalidError(f"the arrays must have the same number of rows, but they have {lengths}")
        self._count = lengths[0] - (lengths[0] % self._batch_size if _flag("drop_last", drop_last) else 0)

    @property
    def seed(self) -> int:
        """The seed given, or the one drawn."""
        return self._seed

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass the given epoch. The first is 0."""
        self._epoch = _integer("epoch", epoch, 0)

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return -(-self._count // self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        epoch, self._epoch = self._epoch, self._epoch + 1
        seed = self._seed if self._shuffle else None
        return batches(Pass(self._sources, self._count, self._batch_size, self._prefetch, seed, epoch))

    def __repr__(self) -> str:
        return (
            f"<Loader of {len(self):,} batches of {self._batch_size:,} rows, "
            f"shuffle={self._shuffle}, next epoch {self._epoch}>"
        )


class _InMemory:
    def __init__(self, array: np.ndarray) -> None:
        self._array = np.asarray(array)
        self.shape, self.dtype = array.shape, array.dtype

    def rows(self, indices: np.ndarray) -> np.ndarray:
        # take() is faster, but first copies an array that is not contiguous
        return self._array.take(indices, axis=0) if self._array.flags.carray else self._array[indices]


class _InMemorySparse:
    def __init__(self, matrix: Any) -> None:
        from scipy.sparse import csr_array

        if matrix.ndim != 2:
            raise UnsupportedError(f"a SciPy array of {matrix.ndim} axes must be saved before it is loaded")
        self._matrix = csr_array(matrix)
        self.shape, self.dtype, self.nnz = matrix.shape, matrix.dtype, matrix.nnz

    def rows(self, indices: np.ndarray) -> Any:
        return self._matrix[indices]


def _rows_of(array: Any) -> Rows:
    source: Rows
    if isinstance(array, np.ndarray):
        source = _InMemory(array)
    elif hasattr(array, "tocoo"):
        source = _InMemorySparse(array)
    elif hasattr(array, "_snapshot"):
        source = array._snapshot()
    else:
        raise UnsupportedError(
            f"Loader takes stored, NumPy or SciPy arrays, each as its own argument, not {type(array).__name__}"
        )
    if not source.shape:
        raise InvalidError("a 0-dimensional array has no rows to put in batches")
    return source


def _integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InvalidError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidError(f"{name} must be True or False, not {value!r}")
    return bool(value)
