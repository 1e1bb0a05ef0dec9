"""As much of a slice as fits on a screen. What is left out is not read."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from arraystore.cli.slices import Pick, result_axes
from arraystore.engine.sources.feeds import ascending
from arraystore.face.array import Array
from arraystore.read.items import ItemSnapshot, kind_of
from arraystore.read.names import labels_of
from arraystore.read.sparse.entries import bands

_PLANES = 4  # matrices shown of a slice with more than two axes
_BAND_ENTRIES = 1 << 14


@dataclass(frozen=True)
class Excerpt:
    name: str
    version: int
    dtype: str
    shape: tuple[int, ...]  # of the whole slice
    truncated: bool


@dataclass(frozen=True)
class Table(Excerpt):
    """`values` has an axis for each of the slice's: the array's axis `axes[i]`, at `indices[i]`."""

    axes: list[int]
    indices: list[list[int]]
    columns: list[str] | None  # the names along the last axis of `values`
    values: np.ndarray
    labels: list[list[str] | None]  # along each axis of `values`


@dataclass(frozen=True)
class Listing(Excerpt):
    """Entries of a sparse array in storage order, each at its coordinates in the array."""

    coords: list[list[int]]
    columns: list[str] | None  # the name of each entry's column
    values: list[np.generic]


def column_names(x: Array) -> list[str] | None:
    """The texts that label the last axis, or else the `columns` attribute if it names each index of that."""
    if x.ndim > 1 and (labels := x.labels[-1]) is not None and labels.dtype.kind == "T":
        return list(map(str, labels))
    names = x.attrs.get("columns")
    if x.ndim and isinstance(names, list | tuple) and len(names) == x.shape[-1]:
        return list(names) if all(isinstance(name, str) for name in names) else None
    return None


def excerpt(x: Array, picks: Sequence[Pick], rows: int, columns: int) -> Table | Listing:
    """Both ends of each axis. A sparse slice that does not fit would show only zeros, so its entries are listed."""
    axes, names = result_axes(picks), column_names(x)
    taken = [[pick] if isinstance(pick, int) else pick for pick in picks]
    shape = tuple(len(taken[axis]) for axis in axes)
    indices = [
        _ends(taken[axis], most) for axis, most in zip(axes, _limits(shape, rows, columns), strict=True)
    ]
    shown = tuple(map(len, indices))
    about = x.name, x.version, kind_of(x._whole()), shape
    if 0 in shape:
        values = np.empty(shown, x.dtype)
    elif x.sparse and shown != shape:
        coords, found = _first_entries(x, taken, rows + 1)
        labels = [names[each[-1]] for each in coords[:rows]] if names else None
        return Listing(*about, len(found) > rows, coords[:rows], labels, found[:rows])
    elif x.ndim:
        chosen = dict(enumerate(taken)) | dict(zip(axes, indices, strict=True))
        values = (own := x._whole()).read([np.array(each, np.int64) for each in chosen.values()])
        if isinstance(own, ItemSnapshot):
            values = np.fromiter(own.decode(values.ravel()), object).reshape(values.shape)
        values = np.moveaxis(values, axes, range(len(axes))).reshape(shown)
    else:
        values = np.asarray(x)
    labels = [names[i] for i in indices[-1]] if names and axes and axes[-1] == x.ndim - 1 else None
    return Table(
        *about,
        shown != shape and 0 not in shape,
        axes,
        indices,
        labels,
        values,
        list(map(partial(_labels, x), axes, indices)),
    )


def _labels(x: Array, axis: int, indices: list[int]) -> list[str] | None:
    found = labels_of(x._whole(), axis)
    return None if found is None else list(map(str, found[np.array(indices, np.int64)]))


def _limits(shape: Sequence[int], rows: int, columns: int) -> list[int]:
    limits, planes = [], _PLANES
    for length in reversed(shape[:-2]):
        limits.append(max(min(length, planes), 1))
        planes //= limits[-1]
    return [*reversed(limits), *(rows, columns)[: len(shape)]]


def _ends(indices: Sequence[int], most: int) -> list[int]:
    if len(indices) <= most:
        return list(indices)
    return [*indices[: most - most // 2], *indices[len(indices) - most // 2 :]]


def _first_entries(
    x: Array, taken: Sequence[range | list[int]], most: int
) -> tuple[list[list[int]], list[np.generic]]:
    # The step of a range of one index may be beyond 64 bits.
    selection = ascending(
        [i if isinstance(i, range) and len(i) > 1 else np.array(i, np.int64) for i in taken]
    )
    coords: list[list[int]] = []
    values: list[np.generic] = []
    with closing(bands(x._view(), selection, limit=_BAND_ENTRIES)) as found:  # type: ignore[type-var]
        for _, cells in found:
            coords += cells.coords[:, : most - len(values)].T.tolist()
            values += list(cells.values[: most - len(values)])
            if len(values) == most:
                break
    return coords, values
