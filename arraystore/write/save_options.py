"""The keywords of `save` and `create`, as types. `arraystore.create` and `arraystore.save` document them."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal, Protocol, TypedDict

from arraystore.layouts.registry import LayoutName, LayoutSettings
from arraystore.model.lossy import Lossy, LossyFormat
from arraystore.model.schema import OrderName
from arraystore.tiles.names import EncodingName

CodecName = Literal[
    "auto", "none", "entropy",
    "lz4", "shuffle+lz4", "delta+lz4", "delta+shuffle+lz4",
    "zstd", "shuffle+zstd", "delta+zstd", "delta+shuffle+zstd",
    "blosc", "shuffle+blosc", "delta+blosc", "delta+shuffle+blosc",
    "gzip", "shuffle+gzip", "delta+gzip", "delta+shuffle+gzip",
]  # fmt: skip


class NumcodecsCodec(Protocol):
    def get_config(self) -> Mapping[str, object]: ...


Dims = Sequence[str | None] | None
AxisLabels = Mapping[int, object] | Mapping[str, object] | Sequence[object] | None
Categories = Mapping[Any, object] | None
Lengths = int | Sequence[int]
LayoutOption = LayoutName | LayoutSettings
EncodingOption = EncodingName | LossyFormat | Lossy
CodecOption = CodecName | NumcodecsCodec | list[NumcodecsCodec] | tuple[NumcodecsCodec, ...] | None


class ArrayOptions(TypedDict, total=False):
    """The keywords of `save`, for functions that pass them on. Those declare `dtype` and `progress` themselves."""

    layout: LayoutOption
    sparse: bool | None
    tile: Lengths | None
    order: OrderName | None
    encoding: EncodingOption
    interleave: Sequence[int] | None
    codec: CodecOption
    fill_value: object
    dims: Dims
    labels: AxisLabels
    categories: Categories
    attrs: Mapping[str, object] | None
    overwrite: bool
    keep: int | None


class SaveOptions(ArrayOptions, total=False):
    name: str


class NoOptions(TypedDict):
    """Types a `**options` that only catches misspelt keywords, so that a type checker refuses them too."""


class Unset(Enum):
    """The default of a keyword that `save` may take from its data, or from the array that it overwrites."""

    UNSET = "unset"

    def __repr__(self) -> str:
        return "<unset>"


UNSET = Unset.UNSET
