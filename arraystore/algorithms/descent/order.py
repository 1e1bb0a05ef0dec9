"""The order in which an epoch visits the rows. It depends only on the seed and the version.

The rows are cut into runs, and the runs into strata of neighbours. A window takes one run from every stratum, so it is
a fair sample even of sorted data, and its rows are shuffled. Runs do not grow with compression, since fewer
and longer ones make a worse sample.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from arraystore.engine.sources.source import Source
from arraystore.layouts.planes import has_planes
from arraystore.layouts.tiles import DenseTiles, refs_of
from arraystore.loader.order import permutation
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.shares import shares
from arraystore.storage.refs import REF
from arraystore.tiles.tile import PAGE_BYTES, Header

# These fix the order, so they cannot follow the budget.
WINDOW_BYTES = 4 << 20
ENTRY_BYTES = 16
LEAST_RUNS = 256
_SMALL_BYTES = 32 << 20  # encoded: the pool holds so much, so a page may serve windows that lie far apart
_LONG_RUN_BYTES = 4 * PAGE_BYTES  # about a sparse page as CSR, or a page of 8 bit planes once decoded
_LEAST_ROW_BYTES = 96  # a row's index, label and place outweigh a few cells


@dataclass(frozen=True)
class Runs:
    """Run i is rows `bounds[i]` to `bounds[i + 1]`. A window has at most `strata` of them, and `window_bytes`."""

    bounds: np.ndarray
    strata: int
    window_bytes: int
    pages: np.ndarray | None  # each run's page, if a page's runs should be taken close together


@dataclass(frozen=True)
class Window:
    starts: np.ndarray
    lengths: np.ndarray
    seed: int

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def rows(self) -> np.ndarray:
        """In ascending order."""
        ends = self.lengths.cumsum()
        return np.arange(ends[-1]) + (self.starts + self.lengths - ends).repeat(self.lengths)

    def order(self) -> np.ndarray:
        """Positions in `rows`, as the steps take them."""
        return permutation(self.seed, 0, len(self))


def cut_runs(x: Source) -> Runs:
    rows = x.shape[0]
    longest = max(rows // LEAST_RUNS, 1)  # small arrays have too few pages to mix
    planes = any(has_planes(each.schema) for each in x.snapshots)
    pages, small = None, x.encoded_bytes <= _SMALL_BYTES and not planes
    if x.sparse:
        places, weights = _weights(x)
        cuts = np.interp(
            np.arange(0, weights[-1], PAGE_BYTES if small else _LONG_RUN_BYTES), weights, places
        ).astype(np.int64)
        bounds = _split(np.unique(np.append(cuts, rows)), longest)
        sizes = np.diff(np.interp(bounds, places, weights))
    else:
        row_bytes = max(x.shape[1] * step_dtype(x.dtype).itemsize, _LEAST_ROW_BYTES)
        starts = np.unique(np.concatenate([[0, rows], *(_page_starts(x.stored) if x.stored else ())]))
        run_bytes = _LONG_RUN_BYTES if planes else PAGE_BYTES
        bounds = _split(starts, min(max(run_bytes // row_bytes, 1), longest))
        if len(starts) > 2 and 2 * len(bounds) > 3 * len(starts) and not small:
            pages = starts.searchsorted(bounds[:-1], "right") - 1
        sizes = np.diff(bounds) * row_bytes
    largest = int(sizes.max()) + 1
    strata = min(max(WINDOW_BYTES // largest, 1), len(sizes))
    return Runs(bounds, strata, strata * largest, pages)


def windows(runs: Runs, seed: int, epoch: int, lanes: int) -> list[Window]:
    """Every row is in exactly one. Their number is a multiple of `lanes`, if there are enough runs."""
    total = len(runs.bounds) - 1
    count = min(-(-total // (runs.strata * lanes)) * lanes, total)
    keys = np.full(-(-total // count) * count, total * total)
    keys[:total] = permutation(seed, epoch, total)
    if runs.pages is not None:  # a page's runs go to consecutive windows, which find it still in the pool
        keys[:total] += keys[runs.pages.searchsorted(runs.pages)] * total
    # The last stratum may be short, and then the first windows take it, so that the last ones are not lopsided.
    picks = keys.reshape(-1, count).argsort(axis=1, kind="stable") + np.arange(0, total, count)[:, None]
    seeds = np.random.SeedSequence(seed, spawn_key=(epoch, 0)).generate_state(count, np.uint64).tolist()
    lengths = np.diff(runs.bounds)
    chosen = (column[column < total] for column in picks.T)
    return [Window(runs.bounds[own], lengths[own], key) for own, key in zip(chosen, seeds, strict=True)]


def step_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which the kernel takes dense rows. Arrays of another are converted first."""
    if dtype in (np.uint8, np.bool_):
        return np.dtype(np.uint8)
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def _split(bounds: np.ndarray, longest: int) -> np.ndarray:
    """Cut each interval into even parts of at most `longest`."""
    lengths = np.diff(bounds)
    parts = -(-lengths // longest)
    within = np.arange(parts.sum()) - (parts.cumsum() - parts).repeat(parts)
    starts = bounds[:-1].repeat(parts) + within * lengths.repeat(parts) // parts.repeat(parts)
    return np.append(starts, bounds[-1])


def _page_starts(x: Snapshot) -> Iterator[np.ndarray]:
    """The first rows of pages. Runs that stop at them make an epoch read each page once."""
    if x.schema.order != "row":
        return
    for layer in x.layers(x.schema.domain.selection()):
        if isinstance(layer, DenseTiles):
            table = layer.table[(layer.table[:, 1] == 0) & (layer.table[:, 3] >= x.schema.tile[1] // 2)]
            refs = refs_of(table)
            for index, (lo, hi) in enumerate(table[:, [0, 2]].tolist()):
                with layer.blocks.hold(refs[index : index + 1]) as held:
                    header = Header.unpack(held.view(0)[int(refs["children"][index]) * REF.itemsize :])
                yield np.arange(lo, min(hi, x.shape[0]), max(header.page_rows, 1))


def _weights(x: Source) -> tuple[np.ndarray, np.ndarray]:
    """Some rows of a sparse matrix, and the bytes of CSR above each if every tile's entries are spread evenly."""
    spans = [(0, x.shape[0], x.shape[0] * _LEAST_ROW_BYTES)]
    if x.stored:
        spans += [(s.region.lo[0], s.region.hi[0], s.count * ENTRY_BYTES) for s in shares(x.stored, 1 << 15)]
    else:
        spans += [(0, x.shape[0], x.entries * ENTRY_BYTES)]
    lo, hi, nbytes = np.array(spans).T
    places, index = np.unique(np.append(lo, hi), return_inverse=True)
    density = np.bincount(index, np.append(nbytes, -nbytes) / np.tile(hi - lo, 2)).cumsum()
    return places, np.append(0, (density[:-1] * np.diff(places)).cumsum())
