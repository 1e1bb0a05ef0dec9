"""Values as signed integers that sort as NumPy sorts them, so that one set of loops serves every dtype.

NaN and NaT have the greatest key. Complex numbers have byte strings, which only the sorts take.
"""

import _arraystore_kernels as kernels
import numpy as np

NETWORK = 32  # the longest rows that the kernel sorts faster than NumPy


def has_nan(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"


def key_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)


def plain(values: np.ndarray, dtype: np.dtype | type | None = None) -> np.ndarray:
    """As a kernel takes them."""
    values = np.ascontiguousarray(values, dtype)
    return values if values.flags.aligned else values.copy()


def for_kernel(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Contiguous keys and False, or else the bits of floats and True. They may be `values` itself."""
    kind, own = values.dtype.kind, key_dtype(values.dtype)
    if kind in "mM":
        return plain(values).view(own) - 1, False  # NaT is the least integer, and wraps around
    if kind == "u" and values.itemsize >= 4:
        return plain(values).view(own) ^ np.iinfo(own).min, False
    if kind in "biu":
        return plain(values, own), False
    return plain(values, np.float64 if own == np.int64 else np.float32).view(own), True


def keys_of(values: np.ndarray, *, signed_zero: bool = False) -> np.ndarray:
    """Contiguous keys, which may be `values` itself. With `signed_zero`, -0.0 comes before 0.0."""
    if values.dtype.kind == "c":  # those with a NaN come last: in the imaginary part, the real part, and both
        nan = 2 * np.isnan(values.real) + np.isnan(values.imag)
        return joined_keys(np.stack([nan, keys_of(values.real), keys_of(values.imag)], -1))
    bits, floats = for_kernel(values)
    if not floats:
        return bits
    keys = np.empty_like(bits)
    kernels.float_keys(bits, signed_zero, keys)
    return keys


def sorted_keys(rows: np.ndarray, *, signed_zero: bool = False) -> np.ndarray:
    """The keys of a real matrix, with each row in order."""
    if rows.shape[1] <= NETWORK:
        keys = np.empty(rows.shape, key_dtype(rows.dtype))
        kernels.sort_rows(*for_kernel(rows), signed_zero, rows.shape[1], keys)
        return keys
    keys = keys_of(rows, signed_zero=signed_zero)
    keys = keys.copy() if np.may_share_memory(keys, rows) else keys
    keys.sort()
    return keys


def joined_keys(keys: np.ndarray) -> np.ndarray:
    """A byte string for each row of integer keys, which sorts by the first, then the second, and so on."""
    words = plain(keys, np.int64) ^ np.iinfo(np.int64).min
    return words.astype(">i8").view(f"S{8 * keys.shape[-1]}")[..., 0]


def values_of(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The real numbers or times that have these keys. It may overwrite the keys."""
    if dtype.kind in "mM":
        return (keys + 1).view(dtype)
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return (keys ^ np.iinfo(keys.dtype).min).view(dtype)
    if dtype.kind in "biu":
        return keys.astype(dtype, copy=False)
    kernels.float_bits(bits := plain(keys))
    return bits.view(f"f{bits.itemsize}").astype(dtype, copy=False)


def ranks_among(edges: np.ndarray, values: np.ndarray, counts: bool = False) -> np.ndarray:
    """For each real value, how many of some ascending keys are at most its own. Or else `counts` of each answer."""
    out = np.zeros(len(edges) + 1, np.int64) if counts else np.empty(len(values), np.int64)
    kernels.rank_keys(edges, *for_kernel(values), counts, out)
    return out


def successors(keys: np.ndarray) -> np.ndarray:
    """Of ascending keys, of which the greatest has none."""
    return keys[: keys.searchsorted(np.iinfo(keys.dtype).max)] + 1
