"""NumPy and SciPy arrays as tensors on the same memory."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from arraystore.runtime.errors import UnsupportedError

if TYPE_CHECKING:
    from scipy.sparse import sparray

# The types of ml_dtypes that PyTorch has under the same name, with the same bits.
_NARROW_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


def to_tensor(array: "np.ndarray | np.generic | sparray") -> torch.Tensor:
    """A tensor that shares the memory of a NumPy or SciPy array, such as `x[rows]`.

    A sparse matrix gives a CSR tensor, and any other sparse array a COO tensor, whose coordinates are copied.
    So is what PyTorch cannot share: a read-only, byte-swapped or reversed array, or unsorted sparse rows.
    """
    if isinstance(array, torch.Tensor):
        return array
    if isinstance(array, np.ndarray | np.generic):
        return _dense(np.asarray(array))
    if hasattr(array, "tocoo"):
        return _sparse(array)
    raise UnsupportedError(
        f"to_tensor takes a NumPy or SciPy array, not {type(array).__name__}; index a stored array first"
    )


def to_tensors(batch: object) -> Any:
    """Convert the arrays in whatever a transform returned, and leave the rest, such as text, alone."""
    if isinstance(batch, np.ndarray | np.generic):
        return batch if batch.dtype.kind in "OSUT" else to_tensor(batch)
    if isinstance(batch, tuple | list):
        parts = map(to_tensors, batch)
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    if isinstance(batch, Mapping):
        return {key: to_tensors(part) for key, part in batch.items()}
    return to_tensor(batch) if hasattr(batch, "tocoo") else batch


def _dense(array: np.ndarray) -> torch.Tensor:
    odd_strides = any(stride < 0 or stride % max(array.itemsize, 1) for stride in array.strides)
    if odd_strides or not (array.flags.writeable and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), order="C")
    if array.dtype.isbuiltin == 2 and array.dtype.name in _NARROW_FLOATS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise UnsupportedError(
            f"PyTorch has no dtype for {array.dtype}; convert it to numbers with dtype= or transform="
        ) from None


def _sparse(array: "sparray") -> torch.Tensor:
    array = array.tocsr() if array.ndim == 2 else array.tocoo()
    if not array.has_canonical_format:
        array = array.copy()
        array.sum_duplicates()
    values = _dense(array.data)
    if array.ndim == 2:
        indices = _dense(array.indptr), _dense(array.indices)
        return torch.sparse_csr_tensor(*indices, values, array.shape, check_invariants=False)
    coords = torch.from_numpy(np.array(array.coords, np.int64))
    return torch.sparse_coo_tensor(coords, values, array.shape, is_coalesced=True, check_invariants=False)
