"""Reading tiles of bit planes, in which a band of rows needs a page for each plane that is read."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.batches import BATCH_BYTES, each_batch
from arraystore.model.schema import Schema
from arraystore.runtime.errors import CorruptionError, InvalidError, UnsupportedError
from arraystore.storage.blocks import Blocks
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF, Refs
from arraystore.tiles.dense import bitplanes


@dataclass(frozen=True)
class CoarseSchema(Schema):
    """An array as seen through its first planes. It is never stored, and nothing writes under it."""

    precision: int = bitplanes.PLANES


def has_planes(schema: Schema) -> bool:
    """Whether its dense tiles are bit planes. Either all are or none is."""
    return schema.encoding == bitplanes.NAME


def precision_of(schema: Schema) -> int | None:
    return schema.precision if isinstance(schema, CoarseSchema) else None


def coarse(schema: Schema, bits: object) -> CoarseSchema:
    if not has_planes(schema):
        raise UnsupportedError(
            f"at_precision needs an array with encoding={bitplanes.NAME!r}, not {schema.encoding!r}; "
            "save a copy with that encoding"
        )
    if isinstance(bits, bool) or not isinstance(bits, int | np.integer) or not 1 <= bits <= bitplanes.PLANES:
        raise InvalidError(
            f"a precision is a whole number of bits from 1 to {bitplanes.PLANES}, not {bits!r}"
        )
    same = {field.name: getattr(schema, field.name) for field in fields(Schema)}
    return CoarseSchema(**same, precision=int(bits))


class PlaneBatch(NamedTuple):
    """Held bands: the leading arguments of the kernels for planes."""

    tiles: tuple
    boxes: np.ndarray
    pages: tuple
    tasks: np.ndarray
    selection: np.ndarray
    bits: int  # 0 for the exact values

    def gather(self, out: np.ndarray, item: int) -> None:
        kernels.planes.gather(*self, out, item)

    def multiply(self, *arguments: Any) -> int:
        return int(kernels.planes.multiply(*self, *arguments))


def fetch_planes(
    blocks: Blocks, bits: int, refs: Refs, boxes: np.ndarray, packed: np.ndarray, sweep: Sweep | None
) -> None:
    """Have the system start reading what `visit_planes` will need."""
    with suppress(CorruptionError), blocks.hold(refs, sweep) as tiles:  # the read itself will report it
        blocks.read_ahead(np.frombuffer(kernels.planes.locate(tiles.native, boxes, packed, bits)[0], REF))


def visit_planes(
    blocks: Blocks,
    schema: Schema,
    refs: Refs,
    boxes: np.ndarray,
    packed: np.ndarray,
    work: Callable[[PlaneBatch], object],
    sweep: Sweep | None,
    out_bytes: int | None,
) -> None:
    """Call `work` on the bands of some tiles that a selection needs. The rest is as in `each_batch`."""
    bits = precision_of(schema) or 0
    if len(refs) > 1 and not (out_bytes and out_bytes <= BATCH_BYTES):
        blocks.read_ahead(refs)  # waiting for each header in turn would take as long as reading a few planes
    with blocks.hold(refs, sweep) as tiles:
        found = kernels.planes.locate(tiles.native, boxes, packed, bits)
        needed, tasks = np.frombuffer(found[0], REF), np.frombuffer(found[1], np.int64).reshape(-1, 4)
        if not len(tasks):
            return

        def on_pages(pages: tuple, own: np.ndarray) -> None:
            work(PlaneBatch(tiles.native, boxes, pages, own, packed, bits))

        each_batch(blocks, needed.reshape(len(tasks), -1), tasks, on_pages, sweep, out_bytes)
