"""Sort keys made of bit fields, of any total width."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

Field = tuple[np.ndarray, int]
"""Non-negative 64-bit integers, and how many bits they need."""


def round_robin(bits: Sequence[int]) -> tuple[int, ...]:
    """The axis that supplies each bit of a Z-order key, lowest bit first. The last axis varies fastest."""
    return tuple(
        axis
        for level in range(max(bits, default=0))
        for axis in reversed(range(len(bits)))
        if level < bits[axis]
    )


def alto_pattern(shape: Sequence[int]) -> tuple[int, ...]:
    """ALTO's key: in each round, every axis that has bits left gives one, the shortest axis first."""
    bits = widths(shape)
    axes = sorted(range(len(bits)), key=bits.__getitem__)
    return tuple(axis for level in range(max(bits)) for axis in axes if level < bits[axis])


def hicoo_pattern(shape: Sequence[int], block_bits: int = 7) -> tuple[int, ...]:
    """HiCOO's order: blocks in Z order, and the cells of a block in row order."""
    within = tuple(axis for axis in reversed(range(len(shape))) for _ in range(block_bits))
    return within + round_robin([max(bits - block_bits, 0) for bits in widths(shape)])


def extended(pattern: tuple[int, ...], widths: Sequence[int]) -> tuple[int, ...]:
    """The pattern with the bits that it lacks on top, the last axis's first. Growing never reorders cells."""
    axes = reversed(range(len(widths)))
    return pattern + tuple(axis for axis in axes for _ in range(widths[axis] - pattern.count(axis)))


def widths(shape: Sequence[int]) -> list[int]:
    """The bits that each axis's indices need."""
    return [max(length - 1, 0).bit_length() for length in shape]


def interleave(coords: Sequence[np.ndarray], pattern: tuple[int, ...]) -> list[Field]:
    """Keys whose bit i is the next unused bit of axis `pattern[i]`, as words, most significant first.

    The coordinates may be any arrays that broadcast together.
    """
    shape = np.broadcast_shapes(*(axis.shape for axis in coords))
    words = [np.zeros(shape, np.uint64) for _ in range(0, max(len(pattern), 1), 64)]
    for word, axis, shift, table in _spreading_tables(pattern):
        words[word] |= table[(coords[axis] >> shift) & (len(table) - 1)]
    return [(word, min(len(pattern) - 64 * i, 64)) for i, word in enumerate(words)][::-1]


@lru_cache(maxsize=32)
def _spreading_tables(pattern: tuple[int, ...]) -> list[tuple[int, int, int, np.ndarray]]:
    """For each few bits of an axis that land in one word: the word, the axis, their shift, and a lookup."""
    tables = []
    used = dict.fromkeys(pattern, 0)
    for word, start in enumerate(range(0, len(pattern), 64)):
        for axis in used:
            targets = [bit for bit, source in enumerate(pattern[start : start + 64]) if source == axis]
            for first in range(0, len(targets), 11):
                table = np.zeros(1, np.uint64)
                for target in targets[first : first + 11]:
                    table = np.append(table, table | np.uint64(1 << target))
                tables.append((word, axis, used[axis] + first, table))
            used[axis] += len(targets)
    return tables


def sort_order(fields: Sequence[Field], *, last_only: bool = False) -> np.ndarray | None:
    """The stable order that sorts by the fields, most significant first, or None if nothing would change.

    With `last_only`, only the last of several equal keys is kept.
    """
    count = len(fields[0][0])
    words = _packed(fields)
    key, bits = words[0]
    index_bits = (count - 1).bit_length()
    if count < 2 or (len(words) == 1 and (key[1:] > key[:-1]).all()):
        return None
    if len(words) > 1:
        order = np.lexsort([word for word, _ in reversed(words)])
        differs = np.logical_or.reduce([np.diff(word[order]) != 0 for word, _ in words])
    elif bits + index_bits <= 64:
        # Sorting values is several times faster than argsort, and the position makes it stable.
        key = (key << np.uint64(index_bits)) | np.arange(count, dtype=np.uint64)
        key.sort()
        order = (key & np.uint64((1 << index_bits) - 1)).view(np.int64)
        key >>= np.uint64(index_bits)
        differs = key[1:] != key[:-1]
    else:
        order = stable_order(key)
        if not last_only:
            return order
        differs = np.diff(key[order]) != 0
    return order[np.append(differs, True)] if last_only and not differs.all() else order


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable `argsort` of integers or byte strings along the last axis, several times faster than NumPy's.

    It sorts words that hold a key's high bits and its position. That leaves few out of order for a merge sort.
    """
    if keys.dtype.kind == "S" or not keys.size:
        return keys.argsort(kind="stable")
    count, least = keys.shape[-1], keys.min()
    index_bits = (count - 1).bit_length()
    dropped = max((int(keys.max()) - int(least)).bit_length() + index_bits - 64, 0)
    words = np.subtract(keys, least, dtype=np.uint64, casting="unsafe")
    words >>= np.uint64(dropped)
    words <<= np.uint64(index_bits)
    words |= np.arange(count, dtype=np.uint64)
    words.sort()
    words &= np.uint64((1 << index_bits) - 1)
    order = words.view(np.int64)
    if dropped:
        starts = np.arange(0, keys.size, count).reshape(*keys.shape[:-1], 1)
        nearly = keys.take(order + starts if keys.size > count else order)
        if (nearly[..., 1:] < nearly[..., :-1]).any():
            order = order.take(nearly.argsort(kind="stable") + starts)
    return order


def lexicographic(coords: np.ndarray) -> list[Field]:
    """The fields that sort (rank, n) coordinates by the first axis, then the second, and so on."""
    return [(axis, int(axis.max(initial=0)).bit_length()) for axis in coords]


def comparable(fields: Sequence[Field]) -> np.ndarray:
    """The fields as one key: unsigned integers or, beyond 64 bits, byte strings of one length."""
    words = [word for word, _ in _packed(fields)]
    if len(words) == 1:
        return words[0]
    return np.column_stack(words).astype(">u8").view(f"S{8 * len(words)}").ravel()


def _packed(fields: Sequence[Field]) -> list[Field]:
    words: list[Field] = []
    for values, bits in fields:
        values = values.view(np.uint64)
        if not words or words[-1][1] + bits > 64:
            words.append((values, bits))
        elif bits:
            words[-1] = (words[-1][0] << np.uint64(bits)) | values, words[-1][1] + bits
    return words
