"""Assigned values, broadcast and cast a part at a time so that no full-size copy is made."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from arraystore.model.dtypes import exact_cast
from arraystore.model.tensors import from_tensor, is_tensor
from arraystore.model.values import BoxValues, Sliceable
from arraystore.read.indexing.masks import filled
from arraystore.read.indexing.selection import Shape
from arraystore.runtime.errors import InvalidError

Cast = Callable[[np.ndarray, np.dtype], np.ndarray]

EAGER_CELLS = 4096  # a value this small is cast at once, so that its errors come before any write
_EXACT = np.float64(1 << 53)  # a float64 holds every integer below this


def as_source(value: Any, shape: Shape, dtype: np.dtype) -> BoxValues:
    """What `np.empty(shape, dtype)[...] = value` would hold. Parts may be read-only views of `value`."""
    dtype = np.dtype(dtype)
    if isinstance(value, np.ndarray):
        value = np.asarray(value)  # subclasses such as np.matrix index differently
        if value.dtype.kind in "OSUT":  # any one of these items can fail to convert
            value = value.astype(dtype)
    elif not is_sliceable(value):
        value = _from_python(value, len(shape), dtype)
    if math.prod(value.shape) > EAGER_CELLS:
        np.empty(0, value.dtype).astype(dtype)  # NumPy's error or warning, once, in the caller's thread
        return broadcast(value, shape, dtype, _cast_after_warning)
    return broadcast(value, shape, dtype, _cast)


def exact_source(value: Any, shape: Shape, dtype: np.dtype) -> BoxValues:
    """Like `as_source`, but a cast that changes a value beyond float rounding raises `InvalidError`.

    A large value is checked as its parts are fetched.
    """
    dtype = np.dtype(dtype)
    if isinstance(value, np.ndarray) or not is_sliceable(value):
        value = np.asarray(lossless_array(value, dtype))
    return broadcast(value, shape, dtype, exact_cast)


def lossless_array(value: object, dtype: np.dtype) -> np.ndarray:
    """`np.asanyarray(value)`, in a dtype that loses nothing that `dtype` could hold."""
    try:
        array = from_tensor(value) if is_tensor(value) else np.asanyarray(value)
    except ValueError as error:
        raise InvalidError(f"the values do not form an array: {error}") from None
    # NumPy rounds large integers that share a list with a float, or with an integer of another signedness.
    may_be_rounded = dtype.kind in "iu" and array.dtype.kind in "fc" and not hasattr(value, "__array__")
    return np.asarray(value, object) if may_be_rounded and (abs(array.real) >= _EXACT).any() else array


def fill_bytes(fill_value: object, dtype: np.dtype) -> bytes:
    """The bits of one unwritten cell. None means all zeros."""
    if fill_value is None:
        return bytes(dtype.itemsize)
    try:
        value = fill_value if is_sliceable(fill_value) else lossless_array(fill_value, dtype)
        if len(value.shape):
            raise InvalidError(f"it must be a single value, not an array of shape {value.shape}")
        return exact_cast(fetch(value, ()), dtype).tobytes()
    except InvalidError as error:
        raise InvalidError(f"fill_value cannot be used: {error}") from None


def is_sliceable(value: object) -> TypeGuard[Sliceable]:
    """Whether `value` has a shape, a NumPy dtype and slicing, and so can be fetched in parts."""
    has_parts = hasattr(value, "shape") and hasattr(value, "__getitem__")
    if isinstance(value, np.generic) or not has_parts or not hasattr(value, "dtype"):
        return False
    try:
        np.dtype(value.dtype)
    except TypeError:
        return False
    return True


def broadcast(value: Sliceable, shape: Shape, dtype: np.dtype, cast: Cast) -> BoxValues:
    """A sliceable value as a source of the given shape, whose parts pass through `cast`."""
    shape, own = tuple(shape), tuple(map(int, value.shape))
    extra = len(own) - len(shape)
    if any(n != 1 for n in own[: max(extra, 0)]) or any(
        n not in (1, wanted) for n, wanted in zip(own[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"could not broadcast input array from shape {own} into shape {shape}")
    if 0 in own:
        value = np.empty(own, dtype)
    elif math.prod(own) <= EAGER_CELLS:
        value = cast(fetch(value, tuple(slice(0, n) for n in own), dtype), dtype)
    if (
        isinstance(value, np.ndarray)
        and value.dtype == dtype
        and value.flags.aligned
        and shape
        and own == shape
    ):
        return value
    return Broadcast(value, own, shape, dtype, cast)


def fetch(value: Sliceable, key: tuple[slice, ...], dtype: np.dtype | None = None) -> np.ndarray:
    """`value[key]` as an ndarray, also where slicing gives a SciPy sparse array, a masked array or a scalar."""
    part = value[key]
    if type(part) is np.ndarray:
        return part
    if hasattr(part, "toarray"):
        return np.asarray(part.toarray())
    return np.asarray(filled(part.compute() if hasattr(part, "dask") else np.asanyarray(part), dtype))


@dataclass(frozen=True, slots=True)
class Broadcast:
    value: Sliceable
    own: Shape
    shape: Shape
    dtype: np.dtype
    cast: Cast

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        wanted = [range(n)[s] for s, n in zip(key, self.shape, strict=True)]
        shape = tuple(map(len, wanted))
        extra = len(self.own) - len(shape)
        own_key = tuple(
            slice(0, 1) if n == 1 else slice(wanted[axis - extra].start, wanted[axis - extra].stop)
            for axis, n in enumerate(self.own)
        )
        part = fetch(self.value, own_key, self.dtype)
        expected = tuple(len(range(s.start, s.stop)) for s in own_key)
        if part.shape != expected:
            raise ValueError(
                f"slicing the value gave shape {part.shape} where its own shape promised {expected}"
            )
        part = self.cast(part, self.dtype)
        if not part.flags.aligned:
            part = part.copy()
        if extra > 0:
            part = part.reshape(part.shape[extra:])
        return part if part.shape == shape else np.broadcast_to(part, shape)


def _from_python(value: object, rank: int, dtype: np.dtype) -> np.ndarray:
    if np.isscalar(value):
        # Assignment refuses some NumPy scalars that np.asarray would wrap, such as NaN for an integer.
        cell = np.empty((), dtype)
        cell[...] = value
        return cell
    array = np.asarray(value, dtype)
    if array.ndim > rank and isinstance(value, list | tuple):
        raise ValueError(
            "setting an array element with a sequence. "
            f"The requested array would exceed the maximum number of dimension of {rank}."
        )
    return array


def _cast(part: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return part.astype(dtype, copy=False)


def _cast_after_warning(part: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return _cast(part.real if part.dtype.kind == "c" and dtype.kind in "iuf" else part, dtype)
