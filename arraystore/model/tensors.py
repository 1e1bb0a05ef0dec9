"""Other libraries' tensors as NumPy arrays on the same memory, through DLPack."""

import ctypes
import sys
from typing import Any

import numpy as np

from arraystore.model.dtypes import parse_dtype
from arraystore.runtime.errors import UnsupportedError

# DLPack's codes for the floats that NumPy's reader refuses.
_NARROW_FLOATS = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_UNSIGNED, _CPU = 1, 1
# Where the code of the dtype lies in each kind of capsule: after a pointer, a device and a rank.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _AsBits:
    """Exports a tensor with its narrow floats relabelled as unsigned integers, and notes what they were."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.narrow: str | None = None

    def __dlpack__(self, **options: object) -> object:
        capsule = self._tensor.__dlpack__(**options)
        name = _name_of(capsule)
        code = ctypes.c_uint8.from_address(_address_of(capsule, name) + _CODE_OFFSETS[name])
        self.narrow = _NARROW_FLOATS.get(code.value)
        if self.narrow:
            code.value = _UNSIGNED
        return capsule


def is_tensor(value: object) -> bool:
    """Whether to read it through DLPack. What acts as a NumPy array is read as one, as it may not be in memory."""
    kind = type(value)
    if kind is np.ndarray or not hasattr(kind, "__dlpack__") or hasattr(kind, "null_count"):  # Arrow has gaps
        return False
    is_like_numpy = hasattr(kind, "__array__") and isinstance(getattr(value, "dtype", None), np.dtype)
    return not is_like_numpy or hasattr(value, "__cuda_array_interface__")


def from_tensor(tensor: Any) -> np.ndarray:
    """A view of the tensor, or a copy if it is on another device."""
    is_torch = isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))
    try:
        if is_torch:
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        bits: Any = _AsBits(tensor)
        is_here = is_torch or tensor.__dlpack_device__()[0] == _CPU
        array = np.from_dlpack(bits) if is_here else np.from_dlpack(bits, device="cpu")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"this {type(tensor).__name__} cannot be read as an array: {error}") from None
    return array.view(parse_dtype(bits.narrow)) if bits.narrow else array
