"""What users choose for an AT Matrix, and the defaults that follow from its shape."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from arraystore.layouts.protocol import Layout, check_setting
from arraystore.model.schema import Schema
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.storage.blocks import Blocks
from arraystore.tiles.tile import MAX_TILE_BYTES

_LARGEST_BLOCK = 4096


@dataclass(frozen=True, kw_only=True)
class ATMatrix:
    """Settings of the "atmatrix" layout, which holds only matrices.

    Parameters
    ----------
    block
        The side of an atomic block, a power of two. By default 64 to 256, growing with the matrix.
    threshold
        A block is dense if at least this share of its cells differ from the fill value.
    capacity
        Sparse blocks merge into tiles of at most this many entries. Dense blocks merge into tiles of at most
        as many cells as the array's `tile`.
    fanout
        The most entries in a node of the index.
    """

    name: ClassVar[str] = "atmatrix"
    block: int | None = None
    threshold: float = 0.25
    capacity: int = 65536
    fanout: int = 64

    def __post_init__(self) -> None:
        block = self.block
        if block is not None and (
            type(block) is not int or not 1 <= block <= _LARGEST_BLOCK or block.bit_count() > 1
        ):
            raise InvalidError(f"block must be a power of two from 1 to {_LARGEST_BLOCK:,}, not {block!r}")
        threshold = self.threshold
        if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold <= 1:
            raise InvalidError(f"threshold must be a density from 0 to 1, not {threshold!r}")
        check_setting("capacity", self.capacity, 1, 1 << 20)
        check_setting("fanout", self.fanout, 4, 1024)

    def _default_tile(self, shape: tuple[int, ...], cells: int) -> tuple[int, ...]:
        """The largest square that has at most so many cells in the matrix, but at least a block."""
        _check_rank(shape)
        cells = max(cells, (self.block or 1) ** 2)
        side = 1 << (cells.bit_length() - 1) // 2
        short = min(length or side for length in shape)
        if short >= side or max(shape) <= side:
            return side, side
        # Squares are cut off by the matrix's short side, so the tiles are strips.
        strip = 1 << (-(-side * side // short) - 1).bit_length()
        strip >>= strip * short > cells
        if strip * short < (self.block or 1) ** 2:
            strip *= 2
        return (strip, short) if short == shape[1] else (short, strip)

    def _fitted(self, schema: Schema) -> Schema:
        """The schema with the block's side fixed, so that it stays as it is when the matrix is resized."""
        _check_rank(schema.shape)
        if schema.order != "row":
            raise UnsupportedError(
                f"the atmatrix layout keeps its tiles in Z order and their cells in row order, so it cannot "
                f'take order={schema.order!r}; give order="row"'
            )
        cells = math.prod(schema.tile)
        if cells * schema.dtype.itemsize > MAX_TILE_BYTES:
            raise InvalidError(
                f"tile {schema.tile} allows dense tiles of over 512 MiB in the atmatrix layout; a few MiB work best"
            )
        block = self.block or min(_default_block(schema.shape), 1 << (cells.bit_length() - 1) // 2)
        if block * block > cells:
            raise InvalidError(
                f"a block of {block} x {block} has more cells than tile {schema.tile}, which bounds the dense "
                "tiles; give a smaller block or a larger tile"
            )
        return replace(schema, layout={**schema.layout, "block": block})

    def _bind(self, schema: Schema, blocks: Blocks) -> Layout:
        from arraystore.layouts.atmatrix.layout import ATLayout

        return ATLayout(self._fitted(schema), blocks)


def _default_block(shape: tuple[int, ...]) -> int:
    """Small blocks find the dense regions of a small matrix; large ones keep a large matrix's tiles few."""
    longest = max(length or 4096 for length in shape)  # an empty axis is there to be grown
    side = 64 if longest <= 256 else 128 if longest <= 16384 else 256
    short = min(length or side for length in shape)
    cells = side * side
    while side < longest and side * short < cells:  # a narrow matrix cuts its blocks off
        side *= 2
    return side


def _check_rank(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise UnsupportedError(
            f'the atmatrix layout holds only matrices, not an array of shape {shape}; use layout="fragments"'
        )
