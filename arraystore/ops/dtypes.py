"""The dtypes of sums and products."""

import numpy as np
from numpy.typing import DTypeLike

from arraystore.runtime.errors import UnsupportedError


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums and products of such values are taken."""
    if dtype.kind in "biu":
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    if dtype.kind in "mMOSUT" or dtype.names:
        raise UnsupportedError(f"values of dtype {dtype} cannot be multiplied")
    return dtype if dtype.kind in "fc" and dtype.itemsize >= 4 else np.dtype(np.float32)


def summing_dtype(dtype: np.dtype) -> np.dtype:
    """Partial results of floats meet in double precision, and are rounded at the end."""
    return np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype


def product_dtype(first: np.dtype, second: np.dtype) -> np.dtype:
    """The dtype of sums of products, in which booleans count."""
    both = [dtype if dtype.kind in "biu" else widened(dtype) for dtype in (first, second)]
    return widened(np.result_type(*both))


def matmul_dtype(first: np.dtype, second: np.dtype, asked: DTypeLike | None) -> np.dtype:
    """The dtype of `@`. As in NumPy, booleans give a boolean unless another dtype is asked for."""
    if first.kind == second.kind == "b" and (asked is None or np.dtype(asked).kind == "b"):
        return first
    return checked_dtype(asked, product_dtype(first, second))


def checked_dtype(asked: DTypeLike | None, natural: np.dtype) -> np.dtype:
    if asked is None:
        return natural
    dtype = np.dtype(asked)
    if not np.can_cast(natural, widened(dtype), "same_kind") or dtype.kind == "b":
        raise UnsupportedError(f"a product of {natural} values cannot be taken as {dtype}; leave out dtype=")
    return dtype
