"""Values as signed integers that sort as NumPy sorts them, so that one set of loops serves every dtype.

NaN and NaT have the greatest key. Complex numbers have byte strings, which only the sorts take.
"""

import _arraystore_kernels as kernels
import numpy as np


def has_nan(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"


def key_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)


def plain(values: np.ndarray, dtype: np.dtype | type | None = None) -> np.ndarray:
    """As a kernel takes them."""
    values = np.ascontiguousarray(values, dtype)
    return values if values.flags.aligned else values.copy()


def keys_of(values: np.ndarray, *, signed_zero: bool = False) -> np.ndarray:
    """Contiguous keys, which may be `values` itself. With `signed_zero`, -0.0 comes before 0.0."""
    kind, own = values.dtype.kind, key_dtype(values.dtype)
    if kind == "c":  # those with a NaN come last: in the imaginary part, in the real part, and then in both
        nan = 2 * np.isnan(values.real) + np.isnan(values.imag)
        return joined_keys(np.stack([nan, keys_of(values.real), keys_of(values.imag)], -1))
    if kind in "mM":
        return plain(values).view(own) - 1  # NaT is the least integer, and wraps around
    if kind == "u" and values.itemsize >= 4:
        return plain(values).view(own) ^ np.iinfo(own).min
    if kind in "biu":
        return plain(values, own)
    floats = plain(values, np.dtype(f"f{own.itemsize}"))
    keys = np.empty(floats.shape, own)
    kernels.float_keys(floats.view(own), signed_zero, keys)
    return keys


def joined_keys(keys: np.ndarray) -> np.ndarray:
    """A byte string for each row of integer keys, which sorts by the first, then the second, and so on."""
    words = plain(keys, np.int64) ^ np.iinfo(np.int64).min
    return words.astype(">i8").view(f"S{8 * keys.shape[-1]}")[..., 0]


def values_of(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The real numbers or times that have these keys."""
    limits = np.iinfo(keys.dtype)
    if dtype.kind in "mM":
        return (keys + 1).view(dtype)
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return (keys ^ limits.min).view(dtype)
    if dtype.kind in "biu":
        return keys.astype(dtype, copy=False)
    bits = keys >> (limits.bits - 1)
    bits &= limits.max
    bits ^= keys
    floats = bits.view(f"f{keys.itemsize}")
    floats[keys == limits.max] = np.nan
    return floats.astype(dtype, copy=False)


def ranks_among(edges: np.ndarray, keys: np.ndarray, *, strict: bool = False) -> np.ndarray:
    """For each key, how many of the ascending edges are at most that key or, if `strict`, below it."""
    if keys.dtype.kind == "S":
        return edges.searchsorted(keys, "left" if strict else "right")
    if strict:
        edges = edges[: edges.searchsorted(np.iinfo(edges.dtype).max)] + 1
    places = np.empty(keys.shape, np.int64)
    kernels.rank_keys(edges, keys, places)
    return places
