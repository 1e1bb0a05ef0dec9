"""Random values and keys for comparing a stored array with a NumPy model, bit for bit."""

import math

import numpy as np


def pick(rng, *options):
    return options[rng.integers(len(options))]


def assert_bits(got, expected):
    assert type(got) is type(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(got, expected)  # says where, unless only the bits differ
        raise AssertionError(f"equal values with different bits: {got!r}")


def random_values(rng, shape, dtype):
    """Constants, a few small integers or arbitrary bits, which between them reach every encoding."""
    dtype, size = np.dtype(dtype), math.prod(shape)
    kind = rng.integers(4)
    if kind == 0 and dtype.kind != "b":
        return np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).reshape(shape).copy()
    values = rng.integers(0, pick(rng, 2, 5, 100), size) if kind > 1 else np.full(size, rng.integers(3))
    return values.reshape(shape).astype(dtype)


def random_slice(rng, length):
    def bound():
        return pick(rng, None, int(rng.integers(-length - 1, length + 2)))

    return slice(bound(), bound(), pick(rng, None, None, None, 2, 3, -1, -2))


def random_box(rng, shape):
    starts = [int(rng.integers(length or 1)) for length in shape]
    return tuple(slice(a, int(rng.integers(a, n or 1)) + 1) for a, n in zip(starts, shape, strict=True))


def random_indices(rng, length, count):
    return rng.integers(-length, length, count) if length else np.empty(0, int)


def random_key(rng, shape):
    kind = pick(rng, "all", "cell", "cell", "box", "box", "basic", "rows", "points", "mask", "mixed")
    if not shape or 0 in shape or kind == "all":
        return pick(rng, Ellipsis, ())
    if kind == "cell":
        return tuple(int(rng.integers(-1, length)) for length in shape)
    if kind == "box":
        return random_box(rng, shape)
    if kind == "rows":
        return random_indices(rng, shape[0], rng.integers(6))
    if kind == "points":
        count = rng.integers(20)
        return tuple(random_indices(rng, length, count) for length in shape)
    if kind == "mask":
        return rng.random(shape[: rng.integers(len(shape)) + 1]) < rng.random()
    key = [pick(rng, random_slice(rng, n), random_slice(rng, n), int(rng.integers(n))) for n in shape]
    if kind == "mixed":
        axis = rng.integers(len(shape))
        key[axis] = random_indices(rng, shape[axis], rng.integers(5))
    key.insert(rng.integers(len(key) + 1), pick(rng, None, Ellipsis))
    return tuple(key)
