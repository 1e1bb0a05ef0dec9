"""A stored matrix of dense and sparse tiles as one CSR, without listing the dense tiles' coordinates."""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.tiles import DENSE_CELLS, FILL_CELLS, SPARSE_CELLS, DenseTiles, SparseTiles, refs_of
from arraystore.model.selection import Outer
from arraystore.ops.matrices.sparse.panels import Csr, cast, compressed
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import explaining_damage
from arraystore.storage.blocks import malformed
from arraystore.storage.pool import Sweep

_DENSE_CELLS = 4  # for each entry, at most, which a panel's room allows


def merged_tiles(snapshot: Snapshot, dtype: np.dtype) -> Csr | None:
    """None unless the matrix is a layer of dense tiles, with at most a layer of entries around them."""
    domain = snapshot.schema.domain
    with explaining_damage(snapshot):
        layers = snapshot.layers(domain.selection()) if domain.size else []
        dense = [layer for layer in layers if isinstance(layer, DenseTiles)]
        sparse = [layer for layer in layers if isinstance(layer, SparseTiles)]
        if len(dense) != 1 or len(sparse) > 1 or len(layers) > 1 + len(sparse):
            return None
        if any(layer.table[:, FILL_CELLS].any() for layer in sparse):  # deletions
            return None
        table = dense[0].table
        cells, listed = int(table[:, DENSE_CELLS].sum()), sum(_count(layer) for layer in sparse)
        count = cells - int(table[:, FILL_CELLS].sum()) + listed
        if cells > _DENSE_CELLS * count or (table[:, 2:4] > domain.hi).any():
            return None
        sweep = snapshot.sweep()
        rest = _listed(snapshot, sparse, dtype, sweep)
        boxes, values = _painted(dense[0], sweep)
    csr = Csr(np.empty_like(rest.starts), np.empty(count + 1, np.int32), np.empty(count + 1, dtype))
    try:
        count = kernels.spgemm.merge_tiles(csr.code, *rest, boxes, cast(values, dtype), *csr)
    except kernels.Malformed as error:
        raise malformed(dense[0].blocks.files, refs_of(table), str(error)) from None
    return None if count < 0 else Csr(csr.starts, csr.columns[:count], csr.values[:count])


def _count(layer: SparseTiles) -> int:
    return int(layer.table[:, SPARSE_CELLS].sum())


def _listed(snapshot: Snapshot, layers: list[SparseTiles], dtype: np.dtype, sweep: Sweep | None) -> Csr:
    count, done = sum(map(_count, layers)), 0
    coords, values = np.empty((2, count), np.int64), np.empty(count, snapshot.dtype)

    def work(tiles: tuple, pages: tuple, tasks: np.ndarray) -> None:
        nonlocal done
        before, done = (
            done,
            kernels.spgemm.list_pages(tiles, pages, tasks, values.itemsize, done, coords, values),
        )
        if (coords[:, before:done].view(np.uint64).max(axis=1, initial=0) >= snapshot.shape).any():
            raise kernels.Malformed("a cell lies outside its array")

    for layer in layers:
        layer.visit(work, sweep)
    return compressed(coords[0, :done], coords[1, :done], cast(values[:done], dtype), snapshot.shape[0])


def _painted(layer: DenseTiles, sweep: Sweep | None) -> tuple[np.ndarray, np.ndarray]:
    """The boxes, and their cells one box after another.

    A tile does not know its place, so those of one width are stacked and read as one matrix.
    """
    widths = layer.table[:, 3] - layer.table[:, 1]
    values, start, boxes = np.empty(layer.table[:, DENSE_CELLS].sum(), layer.schema.dtype), 0, []
    for width in set(widths.tolist()):
        table = layer.table[widths == width]
        boxes.append(table[:, :4].copy())
        heights = table[:, 2] - table[:, 0]
        ends = heights.cumsum()
        table[:, 0], table[:, 1], table[:, 2], table[:, 3] = ends - heights, 0, ends, width
        stack = Outer([range(ends[-1]), range(width)])
        out = values[start : start + stack.size].reshape(stack.shape)
        DenseTiles(layer.blocks, layer.schema, table, stack).paint(out, sweep)
        start += stack.size
    return np.concatenate(boxes), values
