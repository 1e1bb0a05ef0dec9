"""Checks of the arguments that the tensor products share."""

from numbers import Integral
from typing import Any

import numpy as np

from arraystore.engine.sources.source import Source
from arraystore.ops.operands import is_operand
from arraystore.read.indexing.masks import unmasked
from arraystore.runtime.errors import InvalidError, UnsupportedError


def checked_mode(x: Source, mode: int, operator: str) -> int:
    rank = len(x.shape)
    if not isinstance(mode, Integral) or isinstance(mode, bool):
        raise UnsupportedError(f"mode must be a whole number, the axis to work along, not {mode!r}")
    if not rank:
        raise InvalidError(f"{operator} takes a tensor with at least one mode, not a scalar")
    if not -rank <= int(mode) < rank:
        raise InvalidError(f"a tensor of shape {x.shape} has no mode {mode}; modes run from 0 to {rank - 1}")
    return int(mode) % rank


def in_memory(value: Any, name: str, ndim: int) -> np.ndarray:
    if is_operand(value):
        raise UnsupportedError(f"{name} must be a NumPy array; read a stored one with x[...] first")
    if hasattr(value, "toarray"):
        raise UnsupportedError(f"{name} must be a NumPy array; convert a sparse one with toarray() first")
    try:
        array = unmasked(value)
    except ValueError as error:
        raise InvalidError(f"{name} is not an array: {error}") from None
    if array.ndim != ndim:
        raise InvalidError(
            f"{name} must be a {'vector' if ndim == 1 else 'matrix'}, not of shape {array.shape}"
        )
    return array
