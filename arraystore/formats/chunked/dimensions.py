"""The names of an array's axes, which xarray and netCDF need. An array keeps them in an attribute."""

import posixpath
from collections.abc import Mapping, Sequence

from arraystore.formats.outgoing import Outgoing
from arraystore.model.conventions import DIMENSIONS, ZARR_2_DIMENSIONS, are_dimensions


def dimension_attrs(array: str, names: Sequence[str | None]) -> dict[str, list[str | None]]:
    """The attribute for the names in a file, less those that an export made up."""
    kept = [None if name == _made_up(array, axis) else name for axis, name in enumerate(names)]
    return {DIMENSIONS: kept} if any(kept) else {}


def own_dimensions(array: Outgoing) -> tuple[list[str | None], dict[str, object]]:
    """The name of each axis or None, and the other attributes."""
    attrs, rank = dict(array.attrs), len(array.shape)
    for key in (DIMENSIONS, ZARR_2_DIMENSIONS):
        if are_dimensions(names := attrs.get(key), rank):
            del attrs[key]
            return names, attrs
    return [None] * rank, attrs


def shared_dimensions(arrays: Sequence[Outgoing]) -> Mapping[str, list[str]]:
    """A name for every axis of every array.

    Within a group a name stands for one length, and an array of that name is the axis's coordinate. An axis whose
    name would break this, or that has none, gets one of its own.
    """
    lengths: dict[str, int | None] = {}  # by path; None if no axis may have it
    for array in arrays:
        group, name = posixpath.split(array.name)
        lengths[array.name] = array.shape[0] if own_dimensions(array)[0] == [name] else None
        while group:
            lengths[group], group = None, posixpath.dirname(group)
    chosen: dict[str, list[str]] = {}
    for array in arrays:
        group, names = posixpath.dirname(array.name), chosen.setdefault(array.name, [])
        for axis, (own, length) in enumerate(zip(own_dimensions(array)[0], array.shape, strict=True)):
            made_up = _made_up(array.name, axis)
            name = made_up if not own or own == "." or "/" in own or "\0" in own else own
            while lengths.setdefault(posixpath.join(group, name), length) != length:
                name = f"{name}_" if name.startswith(made_up) else made_up
            names.append(name)
    return chosen


def _made_up(array: str, axis: int) -> str:
    return f"{posixpath.basename(array)}_dim_{axis}"
