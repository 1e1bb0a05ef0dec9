"""Density maps of two panels, the estimate of their product's, and which tiles are worth making dense.

Tiles are the squares of one grid for all three matrices. Costs are in nanoseconds of one core.
"""

from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np

from arraystore.ops.matrices.sparse.panels import Csr, Panel

LEAST_SHIFT = 8  # smaller tiles would spend their time in Python
_MOST_TILES = 128  # along an axis
WRITE_DENSITY = 0.05  # a result tile is dense from here on
READ_DENSITY = 0.5  # and a tile of the left operand, from here on

TERM, ENTRY, CELL = 0.8, 3.0, 0.6  # a scattered term, an entry moved, a cell cleared
_CALL, _BAND = (
    1e4,
    1e5,
)  # Python's time for a pair of tiles, and for a row of result tiles that has such pairs
# One term of a sparse row times a dense tile, and of BLAS, which has no integers.
_STRIP = {"f4": 0.07, "f8": 0.13, "c16": 0.6, "i8": 0.6, "u8": 0.6}
_BLAS = {"f4": 0.025, "f8": 0.05, "c16": 0.2, "i8": np.inf, "u8": np.inf}
_ROW = 0.3  # for each sum that such a row loads and stores


@dataclass(frozen=True)
class Choice:
    shift: int
    a_counts: np.ndarray  # entries in each tile
    b_counts: np.ndarray
    estimate: np.ndarray  # of each result tile's density
    a_dense: np.ndarray
    b_dense: np.ndarray
    costs: np.ndarray  # of each row of result tiles
    entries: np.ndarray  # expected in each row of result tiles


def shift_for(*lengths: int) -> int:
    return max(LEAST_SHIFT, ((max(lengths) - 1) // _MOST_TILES).bit_length())


def sides(length: int, shift: int) -> np.ndarray:
    """The lengths of the tiles along an axis."""
    return np.minimum(length - np.arange(0, length, 1 << shift, dtype=float), 1 << shift)


def tile_counts(panel: Panel, shift: int) -> np.ndarray:
    counts = np.zeros([-(-len(axis) >> shift) for axis in (panel.rows, panel.columns)])
    kernels.spgemm.count_tiles(panel.csr.starts, panel.csr.columns, shift, counts.shape[1], counts)
    return counts


def estimate(a_counts: np.ndarray, b_counts: np.ndarray, depths: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """1 - prod((1 - a * b) ** depth) for densities a and b, with each power taken as exp(-a * b * depth).

    That makes it one product of the maps. The two differ only where both are near 1.
    """
    return np.asarray(-np.expm1((a_counts / depths) @ b_counts / -areas))


def choose(a: Panel, b: Panel, room: int) -> Choice:
    """The dense tiles of `b` take at most `room` bytes."""
    lengths = len(a.rows), len(b.rows), len(b.columns)
    shift, dtype = shift_for(*lengths), a.csr.values.dtype
    heights, depths, widths = (sides(length, shift) for length in lengths)
    heights = heights[:, None]
    a_counts = tile_counts(a, shift)
    b_counts = a_counts if b is a else tile_counts(b, shift)
    areas, a_areas, b_areas = heights * widths, heights * depths, depths[:, None] * widths
    density = estimate(a_counts, b_counts, depths, areas)
    a_dense = a_counts >= READ_DENSITY * a_areas

    # What each tile of `a` costs for each column of a dense tile, against the terms that it would scatter.
    name = dtype.str[1:]
    strips = a_counts * _STRIP[name] + np.minimum(a_counts, heights) * _ROW
    strips = np.where(a_dense, np.minimum(strips, a_areas * _BLAS[name]), strips)
    scattered = (a_counts.sum(axis=0) * TERM / depths)[:, None] * b_counts
    saving = scattered - strips.sum(axis=0)[:, None] * widths - b_areas * CELL
    if (b_dense := saving > 0).any():
        # A dense tile makes every result tile that it feeds dense, whatever the estimate says.
        saving -= np.sign(a_counts).T @ (_CALL + areas * 2 * CELL * (density < WRITE_DENSITY))
        b_dense = saving > 0
        b_dense &= saving[b_dense].sum() > _BAND * np.count_nonzero(a_counts @ b_dense.any(axis=1))

    # A zero in a dense tile must not meet NaN or infinity, since SciPy never multiplies it.
    if b_dense.any() and (places := _not_finite(a.csr)).size:
        b_dense[a.csr.columns[places] >> shift] = False
    if a_dense.any() and (places := _not_finite(b.csr)).size:
        a_dense[:, (b.csr.starts.searchsorted(places, "right") - 1) >> shift] = False
    b_dense = _best_within(b_dense, saving, b_areas * dtype.itemsize, room)

    entries = (density * areas).sum(axis=1)
    costs = (
        a_counts @ ((b_counts * ~b_dense).sum(axis=1) * TERM / depths + ENTRY)
        + strips @ (b_dense @ widths)
        + entries * ENTRY
    )
    return Choice(shift, a_counts, b_counts, density, a_dense, b_dense, costs, entries)


def _not_finite(csr: Csr) -> np.ndarray:
    return np.flatnonzero(~np.isfinite(csr.values))


def _best_within(wanted: np.ndarray, saving: np.ndarray, sizes: np.ndarray, room: int) -> np.ndarray:
    """The wanted tiles that save most for their size, until the room is spent."""
    if sizes[wanted].sum() <= room:
        return wanted
    places = np.flatnonzero(wanted)
    places = places[(-saving.flat[places] / sizes.flat[places]).argsort(kind="stable")]
    kept = np.zeros_like(wanted)
    kept.flat[places[sizes.flat[places].cumsum() <= room]] = True
    return kept
