"""The two shapes that written data takes: a dense box, or scattered cells."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from arraystore.model.selection import Region
from indexes.keys import lexicographic, sort_order


class Shaped(Protocol):
    """An array of any kind: stored, lazy, NumPy's, SciPy's or another library's."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


class BoxValues(Protocol):
    """Values that can be fetched a part at a time, from several threads. An ndarray is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: tuple[slice, ...], /) -> np.ndarray:
        """Given one step-1 slice per axis, return an ndarray of that shape, in the array's dtype."""


class Sliceable(Shaped, Protocol):
    """A user's values that can be fetched in parts, such as an h5py dataset. A part may be any kind of array."""

    def __getitem__(self, key: tuple[slice, ...], /) -> Any: ...


@dataclass(frozen=True)
class OnDemand:
    """The values of a region, of which `read` is asked for a part at a time. If `sequential`, by one thread only."""

    read: Callable[[Region], np.ndarray]
    region: Region
    sequential: bool = False
    retiled: Callable[..., Callable[[Region], np.ndarray]] | None = (
        None  # gives a `read` that suits some tiles
    )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.region.shape

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return self.read(self.region.part(key))


@dataclass(frozen=True, slots=True)
class Box:
    """A value for every cell of the box that starts at `lo` and has the shape of `values`."""

    lo: tuple[int, ...]
    values: BoxValues

    @property
    def hi(self) -> tuple[int, ...]:
        return tuple(a + n for a, n in zip(self.lo, self.values.shape, strict=True))

    @property
    def region(self) -> Region:
        return Region(self.lo, self.hi)


@dataclass(frozen=True, slots=True)
class Cells:
    """Scattered cells. Where a cell is listed twice, the later value wins."""

    coords: np.ndarray  # (rank, n) int64, C-contiguous
    values: np.ndarray  # (n,), in the array's dtype

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.coords.nbytes + self.values.nbytes

    def take(self, which: np.ndarray) -> "Cells":
        """The cells at the given positions."""
        return Cells(self.coords.take(which, axis=1), self.values.take(which))

    def part(self, start: int, stop: int) -> "Cells":
        return Cells(np.ascontiguousarray(self.coords[:, start:stop]), self.values[start:stop])

    def runs(self, length: int) -> "Iterator[Cells]":
        return (self.part(start, start + length) for start in range(0, len(self), length))

    def where(self, mask: np.ndarray) -> "Cells":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def in_row_order(self, *, last_only: bool = False) -> "Cells":
        """Sorted, or `self` if they are. `last_only` keeps just the last value of a cell that is listed twice."""
        order = sort_order(lexicographic(self.coords), last_only=last_only)
        return self if order is None else self.take(order)

    def entries(self) -> "Cells":
        """The cells whose bits are not zero."""
        return self.where(nonzero(self.values)) if count_zeros(self.values) else self

    @staticmethod
    def none(rank: int, dtype: np.dtype) -> "Cells":
        return Cells(np.empty((rank, 0), np.int64), np.empty(0, dtype))

    @staticmethod
    def of_entries(lo: tuple[int, ...], values: np.ndarray, fill: bytes | None = None) -> "Cells":
        """The cells of a box whose bits are not those of `fill`, or else zero, in row order."""
        flat = values.ravel()
        places = np.flatnonzero(differs(flat, fill or bytes(flat.itemsize)))
        coords = np.array(np.unravel_index(places, values.shape)) + np.array(lo)[:, None]
        return Cells(coords, flat.take(places))

    @staticmethod
    def of_box(lo: tuple[int, ...], values: np.ndarray) -> "Cells":
        coords = np.indices(values.shape).reshape(len(lo), -1) + np.array(lo)[:, None]
        return Cells(coords, values.ravel())

    @staticmethod
    def join(parts: "list[Cells]") -> "Cells":
        if len(parts) == 1:
            return parts[0]
        return Cells(
            np.concatenate([p.coords for p in parts], axis=1), np.concatenate([p.values for p in parts])
        )


Write = Box | Cells


def run_starts(coords: np.ndarray) -> np.ndarray:
    """Where each run of equal cells begins, among one or more sorted (rank, n) coordinates."""
    return np.flatnonzero(np.append(True, (coords[:, 1:] != coords[:, :-1]).any(axis=0)))


def numbered(coords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct cells among one or more (rank, n) coordinates, in row order, and the place of each among them."""
    order = sort_order(lexicographic(coords))
    coords = coords if order is None else coords.take(order, axis=1)
    is_new = np.append(True, (coords[:, 1:] != coords[:, :-1]).any(axis=0))
    places = np.empty(len(is_new), np.int64)
    places[slice(None) if order is None else order] = is_new.cumsum() - 1
    return coords.compress(is_new, axis=1), places


def differs(values: np.ndarray, fill: bytes) -> np.ndarray:
    """Which values have other bits than `fill`. So -0.0 differs from zero, and NaNs by their payloads."""
    if len(fill) <= 8:
        return np.asarray(values.view(f"u{len(fill)}") != int.from_bytes(fill, "little"))
    words = np.ascontiguousarray(values).view(np.uint64).reshape(*values.shape, 2)
    low, high = np.frombuffer(fill, np.uint64)
    return np.asarray((words[..., 0] != low) | (words[..., 1] != high))


def nonzero(values: np.ndarray) -> np.ndarray:
    return differs(values, bytes(values.itemsize))


def count_zeros(values: np.ndarray) -> int:
    bits = values.view(f"u{values.itemsize}") if values.itemsize <= 8 else nonzero(values)
    return len(values) - int(np.count_nonzero(bits))
