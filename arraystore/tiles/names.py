"""What `encoding=` can name. Opening a store checks these names, and need not import the encoders in registry.py."""

from typing import Literal, get_args

from arraystore.runtime.errors import InvalidError

GoalName = Literal["auto", "size", "products", "rows"]
DenseName = Literal["plain", "frame", "scaled", "columns", "dictionary", "packed", "delta", "toc"]
SparseName = Literal["coo", "csr", "csc", "csr-vi", "alto", "hicoo"]
EncodingName = Literal[GoalName, DenseName, "bitplanes", SparseName]

DENSE_NAMES, SPARSE_NAMES, OPTIONS = get_args(DenseName), get_args(SparseName), get_args(EncodingName)


def check_encoding(option: object) -> str:
    if not isinstance(option, str) or option not in OPTIONS:
        raise InvalidError(f"unknown encoding {option!r}; choose from {', '.join(OPTIONS)}")
    return option
