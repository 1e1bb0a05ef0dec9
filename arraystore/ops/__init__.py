"""The scan engine, and the operators that run on it."""

from typing import TYPE_CHECKING

from arraystore.runtime.exports import exports

if TYPE_CHECKING:
    from arraystore.ops.groups import group_sums
    from arraystore.ops.matrices.matmul import matmul
    from arraystore.ops.permutation import transpose
    from arraystore.ops.products.chain import mmchain
    from arraystore.ops.products.gram import gram
    from arraystore.ops.row_maps import map_blocks
    from arraystore.ops.tensors import mttkrp, ttm, ttv
    from arraystore.ops.top_rows import TopK, topk
else:
    # No module may be named like an operator: importing it would put the module in the operator's place.
    __getattr__, __dir__ = exports(
        __name__,
        {
            "map_blocks": "arraystore.ops.row_maps",
            "mmchain": "arraystore.ops.products.chain",
            "gram": "arraystore.ops.products.gram",
            "group_sums": "arraystore.ops.groups",
            "matmul": "arraystore.ops.matrices.matmul",
            "TopK": "arraystore.ops.top_rows",
            "topk": "arraystore.ops.top_rows",
            "mttkrp": "arraystore.ops.tensors",
            "ttm": "arraystore.ops.tensors",
            "ttv": "arraystore.ops.tensors",
            "transpose": "arraystore.ops.permutation",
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
