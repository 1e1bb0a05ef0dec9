"""What an array is, apart from its values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from arraystore.model.lossy import ErrorBound, Lossy, error_bound, option
from arraystore.model.selection import Region
from arraystore.storage.codecs import Spec

OrderName = Literal["row", "column", "z"]
ORDERS: tuple[OrderName, ...] = get_args(OrderName)


@dataclass(frozen=True)
class Schema:
    shape: tuple[int, ...]
    dtype: np.dtype
    fill: bytes  # the bits of an unwritten cell
    tile: tuple[int, ...]  # one length for each axis of `extent`
    order: OrderName  # of the cells in a tile
    encoding: str
    codec: Spec
    layout: Mapping[str, Any]  # its name and settings
    sparse: bool = False  # only the entries, whose bits are not zero, are stored and read
    bits: tuple[int, ...] = ()  # the axis of each key bit, if the encoding orders cells by a key
    lossy: Lossy | None = None  # how written values are rounded; `encoding` holds what its codes cannot
    probe: tuple[tuple[int, ...], ...] = ()  # of a registered linearization: a shape, and some cells' keys
    holds: str = ""  # what the cells are codes of, if anything: see `model/texts.py`
    owns: tuple[str, ...] = ()  # the roles of the arrays that it owns: see `model/owned.py`

    @property
    def encoding_option(self) -> str | Lossy:
        """The `encoding=` that gives another array this one's."""
        return option(self.lossy) if self.lossy else self.encoding

    @property
    def error_bound(self) -> ErrorBound | None:
        return error_bound(self.lossy, self.dtype) if self.lossy else None

    @property
    def extent(self) -> tuple[int, ...]:
        """The shape as stored: a 0-d array is a vector of one cell."""
        return self.shape or (1,)

    @property
    def rank(self) -> int:
        return len(self.tile)

    @property
    def domain(self) -> Region:
        return Region.whole(self.extent)

    @property
    def nbytes(self) -> int:
        """What NumPy would need."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def tile_bytes(self) -> int:
        """The most raw bytes that a tile can hold at the present shape."""
        return math.prod(map(min, self.tile, self.extent)) * self.dtype.itemsize

    @property
    def cell_bytes(self) -> int:
        """What a cell takes in a list, with its coordinates."""
        return 8 * self.rank + self.dtype.itemsize

    @property
    def fill_value(self) -> np.generic:
        return np.frombuffer(self.fill, self.dtype)[0]

    def with_length(self, length: int) -> "Schema":
        other = object.__new__(Schema)  # `replace` takes ten times as long, which a small append would notice
        other.__dict__.update(self.__dict__, shape=(length, *self.shape[1:]))
        return other

    def filled(self, shape: tuple[int, ...]) -> np.ndarray:
        if not any(self.fill):
            return np.zeros(shape, self.dtype)
        values = np.empty(shape, self.dtype)
        values[...] = np.frombuffer(self.fill, self.dtype).reshape(())
        return values
