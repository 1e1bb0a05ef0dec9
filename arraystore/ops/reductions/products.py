"""`prod`. Floats keep their exponents apart, since one piece may overflow where the whole product does not."""

import numpy as np

from arraystore.ops.dtypes import summing_dtype
from arraystore.ops.reductions.reducers import Count, Locate, Reducer, State

_TINY = 1e-280  # a smaller product may have lost digits on the way
_FACTORS = 512  # so many mantissas cannot leave the range of a double


class Prod(Reducer):
    """A state is a value and a power of two, which is always 0 for integers."""

    name = "prod"

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self._wide = dtype, summing_dtype(dtype)
        self.dtypes = self._wide, np.dtype(np.int64)

    def _cast(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.dtype, copy=False).astype(self._wide, copy=False)

    def of_values(self, values: np.ndarray, axes: tuple[int, ...], locate: Locate) -> State:
        values = self._cast(values)
        plain = values.prod(axes, self._wide, keepdims=True)
        is_safe = self._wide.kind not in "fc" or ((abs(plain) > _TINY) & (abs(plain) < np.inf)).all()
        values, powers = _split(plain if is_safe else values)
        total = powers.sum(axes, np.int64, keepdims=True)
        for axis in axes:
            while (length := values.shape[axis]) > 1:
                some = np.array_split(values, -(-length // _FACTORS), axis)
                values, powers = _split(np.stack([each.prod(axis, self._wide) for each in some], axis))
                total += powers.sum(axes, np.int64, keepdims=True)
        return values, total

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, locate: Locate) -> State:
        values, total = self._cast(values), np.zeros(len(starts), np.int64)
        while True:
            values, powers = _split(values)
            total += np.add.reduceat(powers, starts, dtype=np.int64)
            if len(values) == len(starts):
                return values, total
            cuts = np.flatnonzero((np.arange(len(values)) - starts.repeat(lengths)) % _FACTORS == 0)
            values = np.multiply.reduceat(values, cuts, dtype=self._wide)
            starts, lengths = cuts.searchsorted(starts), -(-lengths // _FACTORS)

    def of_fill(self, value: np.ndarray, total: int, less: Count, seen: State) -> State:
        # By squaring. Beyond 62 bits only an exponent's lowest bits still matter.
        times = np.asarray(total if total < 1 << 62 else total % (1 << 61) + (1 << 61)) - less
        square = _split(self._cast(value))
        found: State = np.ones(times.shape, self._wide), np.zeros(times.shape, np.int64)
        for bit in range(int(times.max()).bit_length()):
            both = self.merge(found, 1, square, 1)
            found = tuple(np.where(times >> bit & 1, new, old) for new, old in zip(both, found, strict=True))
            values, powers = self.merge(square, 1, square, 1)
            square = values, powers.clip(-(1 << 50), 1 << 50)
        return found

    def merge(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        values, powers = _split(np.where(in_a == 0, b[0], a[0] * b[0]))
        return values, powers + np.add(a[1], b[1], dtype=np.int64)

    def finish(self, state: State, count: int) -> np.ndarray:
        if not count:
            return np.ones_like(state[0])
        return _scaled(state[0], state[1].clip(-(1 << 20), 1 << 20)) if self._wide.kind in "fc" else state[0]


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if values.dtype.kind == "f":
        return np.frexp(values)
    if values.dtype.kind != "c":
        return values, np.broadcast_to(0, values.shape)
    powers = np.frexp(np.maximum(abs(values.real), abs(values.imag)))[1]
    return _scaled(values, -powers), powers


def _scaled(values: np.ndarray, powers: np.ndarray) -> np.ndarray:
    out = np.empty_like(values)
    out.real = np.ldexp(values.real, powers)
    if values.dtype.kind == "c":
        out.imag = np.ldexp(values.imag, powers)
    return out
