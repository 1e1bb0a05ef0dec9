"""The dtypes that can be stored, their names on disk, and casts that keep values."""

import numbers
import re
from functools import lru_cache
from typing import Any

import numpy as np

from arraystore.runtime.errors import InvalidError, UnsupportedError

_NUMPY_NAMES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_ML_NAMES = (
    *("bfloat16", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3"),
    *("float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    *("float8_e5m3fnu", "float8_e8m0fnu"),
)
_TIME_NAME = re.compile(r"(datetime|timedelta)64\[([1-9][0-9]{0,8})?([YMWDhms]|[munpfa]s)\]")
_SUPPORTED = (
    "bool, 8- to 64-bit integers, float16, float32, float64, complex64, complex128, datetime64 and "
    "timedelta64 with a unit (such as 'datetime64[s]'), and the floats of ml_dtypes (such as bfloat16)"
)


def check_dtype(dtype: Any) -> np.dtype:
    """The native-order dtype in which values of `dtype` are stored."""
    if isinstance(dtype, str) and dtype in _ML_NAMES:
        return parse_dtype(dtype)  # NumPy knows these names only once ml_dtypes is imported
    try:
        dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        raise UnsupportedError(f"{dtype!r} is not a dtype; use one of: {_SUPPORTED}") from None
    # On some machines longdouble has the name and size of float64; refuse it everywhere alike.
    if dtype.type in (np.longdouble, np.clongdouble) or dtype.names or not _is_known(dtype.name):
        raise UnsupportedError(f"dtype {dtype} cannot be stored; convert to one of: {_SUPPORTED}")
    return parse_dtype(dtype.name)


@lru_cache(maxsize=64)
def is_storable(dtype: np.dtype) -> bool:
    """Whether values of `dtype` are stored just as they are."""
    try:
        return check_dtype(dtype) == dtype
    except UnsupportedError:
        return False


def parse_dtype(name: str) -> np.dtype:
    """The dtype for a name read from a store."""
    if not isinstance(name, str) or not _is_known(name):
        raise UnsupportedError(f"unknown dtype {name!r}; this release of arraystore reads: {_SUPPORTED}")
    if name in _ML_NAMES:
        import ml_dtypes

        if not hasattr(ml_dtypes, name):
            raise UnsupportedError(f"dtype {name} needs a newer ml_dtypes than {ml_dtypes.__version__}")
        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def _is_known(name: str) -> bool:
    return name in _NUMPY_NAMES or name in _ML_NAMES or _TIME_NAME.fullmatch(name) is not None


def exact_cast(part: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if part.dtype.name == dtype.name:
        return part.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        if dtype.kind in "mM":
            return _to_time(part, dtype)
        if part.dtype.kind == "O":
            return _from_objects(part, dtype)
        if part.dtype.name in _ML_NAMES:
            part = part.astype(np.float32)
        if part.dtype.kind not in "biufc":
            raise _incompatible(part, dtype)
        if part.dtype.kind == "c" and dtype.kind != "c":
            _require(part.imag == 0, part, dtype)
            part = part.real
        return _to_integer(part, dtype) if dtype.kind in "biu" else _to_float(part, dtype)


def _to_integer(part: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not np.can_cast(part.dtype, dtype):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if part.dtype.kind == "f":
            # high + 1 is a power of two, and so exact as a float where `high` is not
            fits = (part >= np.float64(low)) & (part < np.float64(high + 1)) & (part == np.trunc(part))
        else:
            fits = (part >= low) & (part <= high)
        _require(fits, part, dtype)
    return part.astype(dtype)


def _to_float(part: np.ndarray, dtype: np.dtype) -> np.ndarray:
    result = part.astype(dtype)
    if dtype.name in _ML_NAMES:
        import ml_dtypes

        # Some of these have no infinity or NaN, and clamp instead of overflowing.
        info = ml_dtypes.finfo(dtype)
        limit = float(info.max) * (1 + float(info.eps) / 2)
        wide, stored = part.astype(np.float64), result.astype(np.float64)
        _require(_is_rounding(part, stored) & (~np.isfinite(wide) | (abs(wide) <= limit)), part, dtype)
    elif not np.can_cast(part.dtype, dtype) and not np.isfinite(result).all():
        _require(_is_rounding(part.real, result.real) & _is_rounding(part.imag, result.imag), part, dtype)
    return result


def _is_rounding(given: np.ndarray, stored: np.ndarray) -> np.ndarray:
    same = (given == stored) | (np.isnan(given) & np.isnan(stored))
    return same | (np.isfinite(given) & np.isfinite(stored))


def _to_time(part: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if part.dtype.kind in "iu":  # counts of the unit, as in NumPy
        _require(part <= np.iinfo(np.int64).max, part, dtype)
        return part.astype(np.int64).view(dtype)
    try:
        if part.dtype.kind in "OSU":
            part = part.astype(f"{dtype.kind}8")  # in the unit that the values themselves need
        if part.dtype.kind != dtype.kind:
            raise _incompatible(part, dtype)
        result = part.astype(dtype, casting="same_kind")
        has_unit = np.datetime_data(part.dtype)[0] != "generic"
        back = result.astype(part.dtype) if has_unit else part
    except InvalidError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidError(f"the values cannot be stored as {dtype}: {error}") from None
    _require((back == part) | np.isnat(part), part, dtype)
    return result


def _from_objects(part: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Python numbers, which may be too large for any NumPy integer."""
    items = part.ravel().tolist()
    for item in items:
        if not isinstance(item, numbers.Number | np.bool_):
            raise InvalidError(f"{item!r} is not a number, and cannot be stored as {dtype}")
    try:
        if dtype.kind not in "biu":
            return exact_cast(part.astype(np.complex128), dtype)
        whole = [int(item.real) for item in items]
        result = np.array(whole, dtype).reshape(part.shape)
    except InvalidError:
        raise
    except (ValueError, OverflowError) as error:
        raise InvalidError(f"the values cannot be stored as {dtype}: {error}") from None
    _require(result.astype(object) == part, part, dtype)
    return result


def _require(kept: np.ndarray, part: np.ndarray, dtype: np.dtype) -> None:
    if not np.all(kept):
        raise InvalidError(
            f"{part.flat[np.argmin(kept)]} would change if stored as {dtype}; "
            "convert it yourself with astype() if that is what you want"
        )


def _incompatible(part: np.ndarray, dtype: np.dtype) -> InvalidError:
    return InvalidError(f"values of dtype {part.dtype} cannot be stored as {dtype}; convert them first")
