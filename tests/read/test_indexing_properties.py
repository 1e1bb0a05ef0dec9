"""Random keys, valid and not, give NumPy's results and NumPy's errors."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arraystore.read.indexing import answers, assigned, keys, selection
from arraystore.write import assignment
from tests.read.memory_array import MemoryReader, Sliceable, apply

seeds = st.integers(0, 2**32)
quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)
KEYS_PER_EXAMPLE = 25  # drawing from a seeded generator is far cheaper than drawing from Hypothesis


def pick(rng, *options):
    return options[rng.integers(len(options))]


@contextmanager
def small_limits(rng):
    """Shrink the thresholds at random, so that tiny arrays take the paths of large ones."""
    piece = pick(rng, 1, 3, 1 << 16)
    with ExitStack() as stack:
        for module, name, value in [
            (keys, "MASK_PIECE_CELLS", piece),
            (selection, "MASK_PIECE_CELLS", piece),
            (answers, "PART_CELLS", pick(rng, 1, 7, 1 << 18)),
            (answers, "WASTE", pick(rng, 0, 1, 4)),
            (answers, "POINT_BLOCK_CELLS", pick(rng, 1, 1024)),
            (assignment, "BLOCK_CELLS", pick(rng, 1, 2, 4096)),
            (assignment, "THIN_BOXES", pick(rng, 0, 64)),
            (assignment, "LISTED_BLOCKS", pick(rng, 2, 4096)),
            (assigned, "EAGER_CELLS", pick(rng, 0, 4096)),
        ]:
            stack.enter_context(mock.patch.object(module, name, value))
        yield


def random_array(rng):
    shape = tuple(pick(rng, 0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6) for _ in range(rng.integers(5)))
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def random_slice(rng):
    start, stop = (pick(rng, None, None, None, int(rng.integers(-7, 8))) for _ in range(2))
    return slice(start, stop, pick(rng, None, None, None, 1, -1, -1, 2, -2, 3, 10**30))


def random_indices(rng, length, shape):
    slack = int(rng.random() < 0.03 or length == 0)
    index = rng.integers(-length - slack, length + slack, shape)
    if len(shape) == 1 and rng.random() < 0.3:
        index = np.arange(min(shape[0], length))[:: pick(rng, 1, -1)]
    return pick(rng, index, index, index.tolist(), index.astype(">i4"), (abs(index) // 2).astype(np.uint64))


def random_key(rng, shape):
    common = tuple(pick(rng, 0, 1, 2, 2, 2, 3, 3, 3, 4, 4) for _ in range(pick(rng, 1, 1, 2, 3)))
    items, axis = [], 0
    while rng.random() < (0.9 if axis < len(shape) else 0.15):
        length = shape[axis] if axis < len(shape) else 2
        match pick(rng, *["int", "slice", "array"] * 4, "array", "mask", "mask", "new", "dots", "bool"):
            case "int":
                index = int(random_indices(rng, length, (1, 1))[0][0])
                items.append(pick(rng, index, index, np.int8(index), np.array(index)))
            case "slice":
                items.append(random_slice(rng))
            case "array":
                own = tuple(pick(rng, n, n, 1) for n in common)[rng.integers(len(common)) :]
                items.append(random_indices(rng, length, own))
            case "mask":
                own = shape[axis : axis + rng.integers(1, 4)] if rng.random() < 0.95 else (rng.integers(3),)
                mask = np.asarray(rng.random(own) < pick(rng, 0.3, 0.7, 1))
                items.append(pick(rng, mask, mask.tolist(), mask.copy("F")))
                axis += mask.ndim - 1
            case "dots":
                items.append(...)
                axis += rng.integers(-1, 2)
            case other:
                items.append(None if other == "new" else pick(rng, True, np.True_, np.array(True), False))
                axis -= 1
        axis += 1
    return items[0] if len(items) == 1 and rng.random() < 0.8 else tuple(items)


def random_value(rng, shape):
    """A value for NumPy, and the same one for us."""
    own = tuple(pick(rng, n, n, n, 1) for n in shape)[pick(rng, 0, 0, rng.integers(len(shape) + 1)) :]
    own = pick(rng, *[own] * 8, (1, *own), (2, *own), (*own[:-1], 3))
    value = np.asarray(-1 - rng.permutation(math.prod(own)).reshape(own))
    value = pick(rng, value, value.astype(np.int32), value.astype(">i4"), value.astype(float, order="F"))
    return pick(rng, (value, value), (value.tolist(), value.tolist()), (value, Sliceable(value)))


def outcome(function, *args):
    try:
        return function(*args)
    except (IndexError, ValueError, TypeError) as error:
        return error


def assert_same(got, expected, key):
    assert type(got) is type(expected), (key, got, expected)
    if not isinstance(expected, Exception):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), key
        assert got.tobytes() == expected.tobytes(), key


def assert_same_assignment(data, expected, writes, key, value):
    got = data.copy()
    apply(got, writes(data.shape, data.dtype, key, value, 100))
    assert_same(got, expected, key)


@pytest.mark.slow
@quick
@given(seeds)
def test_reads(seed):
    rng = np.random.default_rng(seed)
    with small_limits(rng):
        for _ in range(KEYS_PER_EXAMPLE):
            data = random_array(rng)
            key = random_key(rng, data.shape)
            before = repr(key)
            got, expected = outcome(answers.read, MemoryReader(data), key), outcome(data.__getitem__, key)
            assert_same(got, expected, key)
            assert repr(key) == before
            if isinstance(got, np.ndarray):
                assert got.flags.writeable and not np.shares_memory(got, data)


@pytest.mark.slow
@quick
@given(seeds)
def test_writes(seed):
    rng = np.random.default_rng(seed)
    with small_limits(rng):
        for _ in range(KEYS_PER_EXAMPLE):
            data = random_array(rng)
            key = random_key(rng, data.shape)
            cells = outcome(data.__getitem__, key)
            theirs, ours = (0, 0) if isinstance(cells, Exception) else random_value(rng, cells.shape)
            error = outcome(data.copy().__setitem__, key, theirs)
            result = outcome(assignment.writes, data.shape, data.dtype, key, ours, 100)
            if np.size(theirs) == 0 or (isinstance(cells, np.generic) and np.ndim(theirs)):
                continue  # NumPy's leniency here changes between its releases
            if error:
                assert type(result) is type(error), (data.shape, key, theirs, error)
                continue
            # NumPy's own order among duplicates follows the value's memory layout, so spell it out.
            expected, values = data.copy(), np.empty(cells.shape, data.dtype)
            values[...] = np.asarray(theirs)
            expected.reshape(-1)[cells.flatten()] = values.flatten()
            assert_same_assignment(data, expected, assignment.writes, key, ours)


@pytest.mark.slow
@quick
@given(seeds)
def test_outer_reads_and_writes(seed):
    rng = np.random.default_rng(seed)
    with small_limits(rng):
        for _ in range(5):
            data = random_array(rng)
            key = tuple(
                pick(
                    rng,
                    random_slice(rng),
                    rng.random(n) < 0.6,
                    *([n - 1, rng.integers(-n, n, 3)] if n else []),
                )
                for n in data.shape[: rng.integers(1, 6)]
            )
            cells = data[()]
            for axis in reversed(range(len(key))):
                cells = cells[(slice(None),) * axis + (key[axis],)]
            reader = MemoryReader(data)
            assert_same(answers.read_outer(reader, key), cells, key)
            assert len(reader.calls) <= 1

            value = -1 - np.arange(cells.size).reshape(cells.shape)
            expected = data.copy()
            expected.reshape(-1)[cells.flatten()] = value.flatten()
            assert_same_assignment(data, expected, assignment.outer_writes, key, value)
