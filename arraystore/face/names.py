"""`Labels`: what `x.labels` gives."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from arraystore.read.catalog.attrs import FrozenDict
from arraystore.runtime.errors import UnsupportedError


class Labels:
    """The labels of each axis, by its number or name: a NumPy array, or None.

    Those of a stored array can be assigned and deleted, which is a write like any other.
    """

    def __init__(
        self,
        dims: tuple[str | None, ...],
        read: Callable[[int], np.ndarray | None],
        write: Callable[[int, object], None] | None = None,
    ) -> None:
        self._dims, self._read, self._write = dims, read, write

    def __len__(self) -> int:
        return len(self._dims)

    def __iter__(self) -> Iterator[np.ndarray | None]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, axis: int | str) -> np.ndarray | None:
        from arraystore.write.names import axis_of

        if (found := self._read(axis_of(self._dims, axis))) is not None:
            found.setflags(write=False)  # a change would not reach the store
        return found

    def __setitem__(self, axis: int | str, labels: object) -> None:
        from arraystore.write.names import axis_of

        if self._write is None:
            raise UnsupportedError("an expression cannot be changed; give labels= when you save it")
        self._write(axis_of(self._dims, axis), labels)

    def __delitem__(self, axis: int | str) -> None:
        self[axis] = None

    def __repr__(self) -> str:
        return f"<arraystore labels of the axes {self._dims}>"


def keyed(categories: Mapping[int, np.ndarray], labels: np.ndarray | None) -> Mapping[Any, np.ndarray]:
    """Categories by their columns' labels. A change to the result would not reach the store, so it takes none."""
    keys = None if labels is None else labels if labels.dtype.kind in "mM" else labels.tolist()
    return FrozenDict((at if keys is None else keys[at], each) for at, each in categories.items())
