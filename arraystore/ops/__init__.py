"""The scan engine, and the operators that run on it."""

from typing import TYPE_CHECKING

from arraystore.runtime.exports import exports

if TYPE_CHECKING:
    from arraystore.ops.blocks import map_blocks
    from arraystore.ops.chain import mmchain
    from arraystore.ops.grams import gram
    from arraystore.ops.groups import group_sums
    from arraystore.ops.multiplying import matmul
    from arraystore.ops.ranking import TopK, topk
    from arraystore.ops.tensors import mttkrp, ttm, ttv
    from arraystore.ops.transposing import transpose
else:
    # No module may be named like an operator: importing it would put the module in the operator's place.
    __getattr__, __dir__ = exports(
        __name__,
        {
            "map_blocks": "arraystore.ops.blocks",
            "mmchain": "arraystore.ops.chain",
            "gram": "arraystore.ops.grams",
            "group_sums": "arraystore.ops.groups",
            "matmul": "arraystore.ops.multiplying",
            "TopK": "arraystore.ops.ranking",
            "topk": "arraystore.ops.ranking",
            "mttkrp": "arraystore.ops.tensors",
            "ttm": "arraystore.ops.tensors",
            "ttv": "arraystore.ops.tensors",
            "transpose": "arraystore.ops.transposing",
        },
    )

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
