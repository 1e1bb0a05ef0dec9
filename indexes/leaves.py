"""The leaves of a B+-tree or LAB-tree: their two formats, and what fits in each."""

from dataclasses import dataclass

import numpy as np

KEY_LIMIT = 1 << 63


def count_below(keys: np.ndarray, bound: int) -> int:
    """How many of the sorted keys are less than `bound`, which need not fit in int64."""
    return len(keys) if bound >= KEY_LIMIT else int(keys.searchsorted(bound))


def is_entry(values: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """Which values differ from the fill. Bits are compared, so -0.0 and NaN payloads count."""
    values = np.ascontiguousarray(values)
    if values.itemsize <= 8:
        word = f"u{values.itemsize}"
        return values.view(word) != fill.view(word)
    return (values.view("u8").reshape(-1, values.itemsize // 8) != fill.reshape(1).view("u8")).any(axis=1)


@dataclass(frozen=True, eq=False)
class Leaf:
    """Sparse: increasing `keys`, each with its value. Dense: `keys` is None and `values[i]` is at `start + i`.

    `start` is the first stored key in both. A dense leaf's holes hold the fill, and its ends are never holes.
    """

    start: int
    keys: np.ndarray | None
    values: np.ndarray

    def entries(self, fill: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stored keys and their values."""
        if self.keys is not None:
            return self.keys, self.values
        offsets = np.flatnonzero(is_entry(self.values, fill))
        return offsets + self.start, self.values if len(offsets) == len(self.values) else self.values[offsets]

    def lookup(self, keys: np.ndarray, fill: np.ndarray) -> np.ndarray:
        if self.keys is None:
            positions = keys - self.start
            found = (positions >= 0) & (positions < len(self.values))
        else:
            positions = self.keys.searchsorted(keys)
            found = self.keys.take(positions, mode="clip") == keys
        values = self.values.take(positions, mode="clip")
        values[~found] = fill
        return values


@dataclass(frozen=True)
class Capacity:
    """A leaf holds up to `sparse` pairs, or `dense` consecutive values. A plain B+-tree has no dense leaves."""

    sparse: int
    dense: int = 0

    def __post_init__(self) -> None:
        if self.sparse < 1 or (self.dense and self.dense < self.sparse):
            raise ValueError(
                f"a leaf needs a sparse capacity of at least 1 and a dense capacity no smaller (or 0 for none), "
                f"not {self.sparse} and {self.dense}"
            )

    @property
    def unit(self) -> int:
        """The most that any leaf holds."""
        return self.dense or self.sparse

    def prefix(self, keys: np.ndarray) -> int:
        """How many of the first keys fit in one leaf."""
        if len(keys) <= self.sparse:
            return len(keys)
        bound = int(keys[0]) + self.dense
        return self.sparse if int(keys[self.sparse]) >= bound else count_below(keys, bound)

    def suffix(self, keys: np.ndarray) -> int:
        """How many of the last keys fit in one leaf."""
        if len(keys) <= self.sparse:
            return len(keys)
        return max(self.sparse, len(keys) - count_below(keys, int(keys[-1]) - self.dense + 1))

    def leaf(self, keys: np.ndarray, values: np.ndarray, fill: np.ndarray) -> Leaf:
        """These entries in the format that fits, or in the smaller one if both do."""
        start, count = int(keys[0]), len(keys)
        span = int(keys[-1]) - start + 1
        if span > self.dense or (
            count <= self.sparse and (span - count) * values.itemsize > count * keys.itemsize
        ):
            return Leaf(start, keys, values)
        if span == count:
            return Leaf(start, None, values)
        slots = np.full(span, fill)
        slots[keys - start] = values
        return Leaf(start, None, slots)
