"""What users pass as `layout=` for a tree, and what a store records of it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from arraystore.layouts.protocol import check_setting
from arraystore.model.schema import Schema
from arraystore.model.selection import MAX_LENGTH
from arraystore.runtime.errors import InvalidError
from arraystore.storage.blocks import Blocks
from arraystore.tiles.tile import PAGE_BYTES

if TYPE_CHECKING:
    from arraystore.layouts.trees import keyspace, layout
    from indexes import leaves

SplitName = Literal["middle", "aligned", "off_dense", "balanced_ratio", "defer_next"]

_MAX_CAPACITY = 1 << 16
_PROBED_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class BTree:
    """Settings of the "btree" layout: a B+-tree whose leaves hold pairs of key and value.

    Parameters
    ----------
    linearization
        How coordinates become keys: "row", "column", "z", "blocked", "interleaved", or a name given to
        `register_linearization`. By default, the array's `order`.
    block, block_order
        For "blocked": the shape of a block (by default the array's `tile`), and the order among blocks,
        "row" or "column". The order within a block is the array's `order`.
    bits
        For "interleaved": the axis that supplies each bit of a key, lowest bit first. Further bits that
        the shape needs follow in row order.
    reserve
        The length to which the first axis can grow before any cell needs a new key. By default a
        sixteenth more than at the first write. Row order never needs new keys for that.
    split
        Where a full leaf is cut: "middle", "aligned", "off_dense", "balanced_ratio" or "defer_next".
    capacity
        The most pairs in a leaf. By default, as many as make 32 KiB with 8-byte keys.
    fanout
        The most children of an inner node.
    """

    name: ClassVar[str] = "btree"
    linearization: str | None = None
    block: tuple[int, ...] | None = None
    block_order: Literal["row", "column"] = "row"
    bits: tuple[int, ...] | None = None
    reserve: int = 0
    split: SplitName = "middle"
    capacity: int | None = None
    fanout: int = 128

    def __post_init__(self) -> None:
        from indexes import splits

        if not isinstance(self.linearization, str | None):
            raise InvalidError(f"linearization must be a name, not {self.linearization!r}")
        if not isinstance(self.split, str) or self.split not in splits.STRATEGIES:
            raise InvalidError(f"unknown split {self.split!r}; choose from {', '.join(splits.STRATEGIES)}")
        if self.block_order not in ("row", "column"):
            raise InvalidError(f"unknown block_order {self.block_order!r}; choose from row, column")
        if (self.block is not None or self.block_order != "row") and self.linearization != "blocked":
            raise InvalidError('block and block_order need linearization="blocked"')
        if (self.bits is not None) != (self.linearization == "interleaved"):
            raise InvalidError('bits and linearization="interleaved" need each other')
        for option in ("block", "bits"):
            if (numbers := getattr(self, option)) is not None:
                if not isinstance(numbers, tuple | list) or any(type(n) is not int for n in numbers):
                    raise InvalidError(f"{option} must be a tuple of whole numbers, not {numbers!r}")
                object.__setattr__(self, option, tuple(numbers))  # a store gives them back as a list
        if len(self.bits or ()) > 63:
            raise InvalidError("bits may list at most the 63 bits of a key")
        check_setting("reserve", self.reserve, 0, MAX_LENGTH)
        check_setting("fanout", self.fanout, 3, 4096)
        if self.capacity is not None:
            check_setting("capacity", self.capacity, 1, _MAX_CAPACITY)

    def _capacity(self, item: int) -> "leaves.Capacity":
        from indexes import leaves

        return leaves.Capacity(self.capacity or PAGE_BYTES // (8 + item))

    def _least_space(self, schema: Schema) -> "keyspace.KeySpace":
        """The keys that the shape and `reserve` need. It raises if there can be none."""
        from arraystore.layouts.trees import keyspace

        name = self.linearization or schema.order
        block: tuple[int, ...] = ()
        if name == "blocked":
            if schema.order == "z":
                raise InvalidError('the order within a block must be "row" or "column", not "z"')
            block = schema.tile if self.block is None else self.block
        if schema.probe and keyspace.probe(name, schema.probe[0]) != schema.probe:
            raise InvalidError(
                f"the linearization registered as {name!r} gives other keys than the one that this array was made "
                "with, so it would misread the array; register the original, and give the new one another name"
            )
        order = keyspace.Order(name, block, self.block_order, schema.order, self.bits or ())
        return keyspace.KeySpace(order, (max(schema.extent[0], self.reserve), *schema.extent[1:])).checked()

    def _probed(self, schema: Schema) -> Schema:
        """A new array's schema, with what will tell its registered order from another of that name."""
        from arraystore.layouts.trees import keyspace

        if self.linearization is None or self.linearization in keyspace.BUILT_IN:
            return schema
        space = self._least_space(schema)
        with suppress(InvalidError):  # a faulty order is refused by the first write
            shape = space.with_room(max(space.shape[0], _PROBED_ROWS)).shape
            return replace(schema, probe=keyspace.probe(self.linearization, shape))
        return schema

    def _bind(self, schema: Schema, blocks: Blocks) -> "layout.TreeLayout":
        from arraystore.layouts.trees import layout

        capacity = self._capacity(schema.dtype.itemsize)
        return layout.TreeLayout(schema, blocks, self._least_space(schema), capacity, self.split, self.fanout)


@dataclass(frozen=True, kw_only=True)
class LABTree(BTree):
    """Settings of the "labtree" layout: a B+-tree whose leaves drop their keys where the array is dense.

    It takes the parameters of `BTree`, with "aligned" as the default `split`, and one more.

    Parameters
    ----------
    dense_capacity
        The most consecutive values in a dense leaf, no fewer than `capacity`. By default twice `capacity`
        if that is given, and otherwise 32 KiB of them.
    """

    name: ClassVar[str] = "labtree"
    split: SplitName = "aligned"
    dense_capacity: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dense_capacity is not None:
            check_setting("dense_capacity", self.dense_capacity, self.capacity or 1, 2 * _MAX_CAPACITY)

    def _capacity(self, item: int) -> "leaves.Capacity":
        from indexes import leaves

        dense = self.dense_capacity or (2 * self.capacity if self.capacity else PAGE_BYTES // item)
        return leaves.Capacity(self.capacity or max(dense * item // (8 + item), 1), dense)
