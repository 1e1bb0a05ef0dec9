"""The scan engine, and the operators that run on it."""

from arraystore.ops.blocks import map_blocks
from arraystore.ops.chain import mmchain
from arraystore.ops.gram import gram
from arraystore.ops.groups import group_sums
from arraystore.ops.multiplying import matmul
from arraystore.ops.ranking import TopK, topk
from arraystore.ops.transposing import transpose

__all__ = ["TopK", "gram", "group_sums", "map_blocks", "matmul", "mmchain", "topk", "transpose"]
