"""What `export_file` gives to a format's writer, and the steps that writers share."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from arraystore.engine.sources.feeds import Feed
from arraystore.engine.sources.source import Source
from arraystore.formats.incoming import key_of
from arraystore.layouts.grid import TILE_BYTES, Grid
from arraystore.model.conventions import COLUMNS, DIMENSIONS, TABLE
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.read.catalog.options import check_tile
from arraystore.read.retiler import Shape, cut, grown
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Advance
from arraystore.runtime.warning import warn
from arraystore.write.save_options import Lengths
from arraystore.write.sparse.batches import Batches, from_stored
from arraystore.write.sparse.order import batch_cells

if TYPE_CHECKING:
    from arraystore.face.array import Array
    from arraystore.face.expression import Expression
    from arraystore.formats.tables.table import Table

_COPIES = 5  # of a block: ours, and the library's as it reorders and compresses it


@dataclass(frozen=True)
class Outgoing:
    """One array at one version, or an expression. Temporary files go in `scratch`."""

    name: str
    source: Source
    attrs: Mapping[str, object]
    job: Job
    scratch: str
    advance: Advance
    nnz: int | None = None  # of a sparse array that stays sparse

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def fill_value(self) -> np.generic:
        return np.frombuffer(self.fill, self.dtype)[0]

    @property
    def fill(self) -> bytes:
        """An expression has a value in every cell, and so no fill value but the usual zero."""
        return self.source.stored.schema.fill if self.source.stored else bytes(self.dtype.itemsize)

    @property
    def sparse(self) -> bool:
        return self.source.sparse

    def column_names(self, width: int) -> list[str] | None:
        names = self.attrs.get(COLUMNS)
        if isinstance(names, list) and len(names) == width and all(isinstance(name, str) for name in names):
            return names
        if names is not None:
            warn(
                f"the attribute {COLUMNS!r} of array {self.name!r} is not {width} texts, so it names no columns"
            )
        return None

    def has_fill(self, value: object) -> bool:
        """Whether `value` is the fill value, bit for bit."""
        return np.asarray(value).astype(self.dtype).tobytes() == self.fill

    def refusal(self, format: str) -> UnsupportedError:
        return UnsupportedError(
            f"array {self.name!r} has dtype {self.dtype}, which {format} lacks; export it to a format "
            "that has it (LMDB takes any), or save a copy with another dtype= and export that"
        )

    def chunks(self, given: Lengths | None) -> Shape:
        """The chunk shape asked for, or else the tile, cut down to a few MiB. Never longer than an axis."""
        source, item = self.source, self.dtype.itemsize
        try:
            chunks = source.tile if given is None else check_tile(given, self.shape, item)
        except InvalidError as error:
            raise InvalidError(f"chunks cannot be used for array {self.name!r}: {error}") from None
        lengths = [max(min(pair), 1) for pair in zip(chunks, source.domain.shape, strict=True)]
        axes = list(range(len(lengths)))[:: -1 if source.major else 1]
        while (
            given is None
            and self.nnz is None
            and math.prod(lengths) * item > min(TILE_BYTES, 2 * allowances.BLOCK())
        ):
            axis = next(axis for axis in axes if lengths[axis] > 1)
            lengths[axis] = -(-lengths[axis] // 2)
        return tuple(lengths[: len(self.shape)])

    def chunk_blocks(self, chunks: Shape, *, skip_unwritten: bool) -> Iterator[tuple[object, np.ndarray]]:
        """The array in boxes of whole chunks, each with its index."""
        block, rank = self._block(chunks), len(self.shape)
        for region, values in self._read(block, self._written(block) if skip_unwritten else None):
            yield key_of(region, rank), values.reshape(region.shape[:rank])

    def unwritten_bytes(self, chunks: Shape) -> int:
        """What `chunk_blocks` can skip."""
        written = replace(self, advance=lambda _: None)._written(self._block(chunks))
        return (self.source.domain.size - sum(region.size for region in written)) * self.dtype.itemsize

    def slabs(self, *, whole_rows: bool) -> Iterator[np.ndarray]:
        """Boxes whose cells, one after another, are the array in C order. A 0-d array comes as a vector."""
        unit = (1, *self.shape[1:]) if whole_rows else (1,) * len(self.shape)
        return (values for _, values in self._read(self._block(unit)))

    def column_slabs(self) -> Iterator[np.ndarray]:
        """Like `slabs`, for the transpose."""
        shape = self.source.domain.shape[::-1]
        block = grown((1,) * len(shape), shape, self.dtype.itemsize)
        turned = (Region(part.lo[::-1], part.hi[::-1]) for part in cut(Region.whole(shape), block))
        return (values.T for _, values in self._read(block[::-1], turned))

    def count_entries(self) -> int:
        if self.nnz is not None:
            return self.nnz
        return sum(map(len, replace(self, advance=lambda _: None).entries()))

    def entries(self) -> Iterator[Cells]:
        """The cells that are not zero, in row order and in batches that are not empty."""
        domain = self.source.domain
        ones = (1,) * len(domain.shape)
        if isinstance(self.source, Feed):
            with closing(batches_of(self.source).ordered(Grid(ones, "row", "row"), domain.lo)) as batches:
                for cells in batches:
                    yield cells
                    self.advance(cells.nbytes)
        else:
            item = max(allowances.BLOCK() // batch_cells(len(ones)), self.dtype.itemsize)
            for region, values in self._read(grown(ones, domain.shape, item)):
                if len(cells := Cells.of_entries(region.lo, values)):
                    yield cells

    def _block(self, unit: Shape) -> Shape:
        return grown(unit or (1,), self.source.domain.shape, self.dtype.itemsize)

    def _written(self, block: Shape) -> Iterator[Region]:
        grid, waiting = Grid(block, "row", "row"), [self.source.domain] if all(self.shape) else []
        while waiting:
            region = waiting.pop()
            if not self._holds_cells(region):
                self.advance(region.size * self.dtype.itemsize)
            elif halves := grid.halves(region):
                waiting += halves[::-1]
            else:
                yield region

    def _holds_cells(self, region: Region) -> bool:
        if self.source.stored is None:
            return True
        layers = self.source.stored.layers(region.selection())
        return any(layer.dense or any(len(cells) for cells in layer.cells(None)) for layer in layers)

    def _read(
        self, block: Shape, regions: Iterator[Region] | None = None
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """These boxes of shape `block`, or else all of them."""
        domain, item = self.source.domain, self.dtype.itemsize
        if not domain.size:
            return
        nbytes = _COPIES * math.prod(map(min, block, domain.shape)) * item
        with budget.reserve(nbytes, nbytes, f"exporting array {self.name!r} in parts of shape {block}"):
            read = self.source.retiled(lambda part: self.source.read(part.ranges()), block, self.scratch)
            for region in regions or cut(domain, block):
                yield region, np.ascontiguousarray(read(region))
                self.advance(region.size * item)


@dataclass(frozen=True)
class Export:
    arrays: list[Outgoing]
    attrs: Mapping[str, object]  # the store's
    is_group: bool  # a store was given, rather than one array
    format: str
    file_name: str  # that the target will have, whose suffix may ask for compression
    table: "Table | None" = None  # for a format of tables, what the arrays hold if that is more than a matrix
    given: "Mapping[str, Array | Expression]" = field(default_factory=dict)  # all, if xarray writes them
    annotations: Mapping[str, object] = field(default_factory=dict)  # an AnnData's frames and `uns`

    def only(self, format: str) -> Outgoing:
        if len(self.arrays) > 1:
            names = ", ".join(repr(array.name) for array in self.arrays)
            raise InvalidError(f"{format} holds one array; pick one of {names} with members= (--member)")
        return self.arrays[0]

    def check_dtypes(self, format: str, lacking: str = "") -> None:
        """Refuse the floats of ml_dtypes, which would be read back as raw bytes, and the kinds in `lacking`."""
        for array in self.arrays:
            if not is_numpy_dtype(array.dtype) or array.dtype.kind in lacking:
                raise array.refusal(format)

    def warn_of_store_attrs(self, format: str) -> None:
        if self.attrs:
            warn(f"{format} holds one array, so the store's attributes {list(self.attrs)} are left out")

    def warn_of_bare_values(self, format: str, kept: tuple[str, ...] = ()) -> None:
        """For a format that has no fill values, and no attributes but those that are `kept`."""
        if self.attrs:
            warn(f"{format} has no attributes, so the store's {list(self.attrs)} are left out")
        kept = (*kept, TABLE, DIMENSIONS) if self.table else (*kept, TABLE)
        for array in self.arrays:
            if lost := [key for key in array.attrs if key not in kept]:
                warn(f"{format} has no attributes, so {lost} of array {array.name!r} are left out")
            if any(array.fill):
                warn(
                    f"{format} has no fill value; unwritten cells of array {array.name!r} "
                    f"are written as {array.fill_value}"
                )

    def check_paths(self, format: str, reserved: tuple[str, ...] = ()) -> None:
        """Refuse names that cannot be paths of nested groups. No part may start with a `reserved` text."""
        names = {array.name for array in self.arrays}
        for name in names:
            parts = name.split("/")
            if "\\" in name or any(part in ("", ".", "..") or part.startswith(reserved) for part in parts):
                raise InvalidError(f"{name!r} cannot name an array in {format}; save it under another name")
            for count in range(1, len(parts)):
                if (group := "/".join(parts[:count])) in names:
                    raise InvalidError(
                        f"in {format}, {group!r} cannot be both an array and the group of {name!r}; "
                        "export them separately"
                    )


def batches_of(feed: Feed) -> Batches:
    """A stored array's batches follow the budget, and so are smaller than those of a scan."""
    return from_stored(feed.stored, feed.domain) if feed.stored else feed.as_batches()


def is_numpy_dtype(dtype: np.dtype) -> bool:
    """False for the floats of ml_dtypes."""
    return dtype.type.__module__ == "numpy"
