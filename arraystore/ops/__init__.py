"""The scan engine, and the operators that run on it."""

import importlib
from typing import TYPE_CHECKING, Any

from arraystore.ops.blocks import map_blocks
from arraystore.ops.chain import mmchain
from arraystore.ops.gram import gram
from arraystore.ops.groups import group_sums
from arraystore.ops.multiplying import matmul
from arraystore.ops.ranking import TopK, topk
from arraystore.ops.transposing import transpose

if TYPE_CHECKING:
    from arraystore.ops.tensors import mttkrp, ttm, ttv


def __getattr__(name: str) -> Any:
    """Most programs have no tensors, so their operators are imported on first use."""
    if name not in ("mttkrp", "ttm", "ttv"):
        raise AttributeError(f"module 'arraystore.ops' has no attribute {name!r}")
    return getattr(importlib.import_module("arraystore.ops.tensors"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "TopK",
    "gram",
    "group_sums",
    "map_blocks",
    "matmul",
    "mmchain",
    "mttkrp",
    "topk",
    "transpose",
    "ttm",
    "ttv",
]
