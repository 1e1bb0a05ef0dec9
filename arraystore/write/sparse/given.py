"""Entries as users give them, in SciPy arrays or in streams, as batches of cells that lie inside the shape."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import _arraystore_kernels as kernels
import numpy as np
from numpy.typing import ArrayLike

from arraystore.layouts.grid import Grid
from arraystore.model.dtypes import exact_cast
from arraystore.model.values import Cells
from arraystore.read.indexing.assigned import lossless_array
from arraystore.read.indexing.masks import filled
from arraystore.read.indexing.selection import Shape
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.write.sparse.order import batch_cells

if TYPE_CHECKING:
    from scipy.sparse import sparray


def coo_cells(matrix: "sparray", dtype: np.dtype) -> Iterator[Cells]:
    shape, step = tuple(map(int, matrix.shape)), batch_cells(matrix.ndim)
    for start in range(0, matrix.nnz, step):
        part = slice(start, start + step)
        coords = np.array([axis[part] for axis in matrix.coords], np.int64)
        yield _checked(Cells(coords, matrix.data[part].astype(dtype, copy=False)), shape)


def compressed_cells(matrix: "sparray", dtype: np.dtype, order: str) -> Iterator[Cells]:
    """The entries of a CSR or CSC matrix, in "row" or "column" order."""
    shape, major = tuple(map(int, matrix.shape)), int(order == "column")
    canonical = matrix.has_canonical_format
    index = np.result_type(matrix.indptr, matrix.indices, np.int32)
    starts, indices = (np.ascontiguousarray(each, index) for each in (matrix.indptr, matrix.indices))
    cuts = np.append(np.arange(0, matrix.nnz, batch_cells(2)), matrix.nnz)
    if not canonical:  # whole rows, so that each batch can be sorted on its own
        cuts = np.unique(starts[starts.searchsorted(cuts.astype(index))])
    for start, stop in pairwise(cuts.tolist()):
        coords = np.empty((2, stop - start), np.int64)
        cells = Cells(coords, np.ascontiguousarray(matrix.data[start:stop], dtype))
        if not kernels.expand_lines(
            starts, indices, index.itemsize, start, shape[1 - major], coords[major], coords[1 - major]
        ):
            _checked(cells, shape)
        sorter = None if canonical else Grid.of_cells(2, order).order(coords)
        yield cells if sorter is None else cells.take(sorter)


def streamed_cells(
    pairs: Iterator[tuple[ArrayLike, ArrayLike]], shape: Shape, dtype: np.dtype
) -> Iterator[Cells]:
    step = batch_cells(len(shape))
    for coords, values in pairs:
        coords, values = _coordinates(coords, len(shape)), np.asarray(lossless_array(filled(values), dtype))
        if values.shape != coords.shape[1:]:
            raise InvalidError(f"a batch has {coords.shape[1]:,} cells but values of shape {values.shape}")
        for start in range(0, len(values), step):  # as copies, since the caller may fill its arrays again
            part = slice(start, start + step)
            own = np.array(exact_cast(values[part], dtype))
            yield _checked(Cells(coords[:, part].astype(np.int64, order="C"), own), shape)


def as_pair(batch: object) -> tuple[ArrayLike, ArrayLike]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise UnsupportedError(f"each batch must be a pair (coordinates, values), not {type(batch).__name__}")
    return batch[0], batch[1]


def _coordinates(given: ArrayLike, rank: int) -> np.ndarray:
    try:
        coords = np.asarray(given) if isinstance(given, tuple) else np.asarray(given).T
    except ValueError as error:
        raise InvalidError(f"a batch's coordinates do not form an array: {error}") from None
    if not coords.size:
        return np.empty((rank, 0), np.int64)
    coords = coords[None] if coords.ndim == rank == 1 else coords
    if coords.ndim != 2 or len(coords) != rank or coords.dtype.kind not in "iu":
        raise InvalidError(
            f"coordinates must be integers, as an (n, {rank}) array or a tuple of {rank} arrays; "
            f"these are {coords.dtype} of shape {np.shape(given)}"
        )
    return coords


def _checked(cells: Cells, shape: Shape) -> Cells:
    outside = (cells.coords.view(np.uint64) >= np.array(shape, np.uint64)[:, None]).any(axis=0)
    if outside.any():
        raise InvalidError(
            f"cell {tuple(cells.coords[:, outside.argmax()].tolist())} is outside shape {shape}"
        )
    return cells
