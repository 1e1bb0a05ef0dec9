"""`diff`: the arrays, attributes and cells that differ between two versions."""

import operator
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from arraystore.model import texts
from arraystore.model.owned import CATEGORIES, CODED, OFFSETS, VALUES, owned_name, owners
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.read.catalog.attributes import Attributes
from arraystore.read.head import Head, no_such_array
from arraystore.read.items import ItemSnapshot, codes_of, kind_of, pieces
from arraystore.read.retiler import cut, grown
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.job import Job
from arraystore.upkeep.unshared import Pair, unshared_values

Kind = Literal["added", "removed", "changed"]
Distance = int | float | np.timedelta64

_MOST_REGIONS = 1000
_SETTINGS = {
    **{name: name for name in ("sparse", "layout", "tile", "order", "encoding", "codec")},
    **{"fill": "fill_value", "lossy": "encoding", "bits": "interleave"},
}


@dataclass(frozen=True)
class ArrayDiff:
    """Cells are compared by value, where both shapes have them. NaN equals NaN, and -0.0 equals 0.0."""

    name: str
    change: Kind
    old_shape: tuple[int, ...] | None
    new_shape: tuple[int, ...] | None
    old_dtype: str | None
    new_dtype: str | None
    settings: tuple[str, ...]  # the keywords of `save` that differ, such as "layout"
    attrs: dict[str, Kind]
    cells_changed: int
    cells_added: int
    cells_removed: int
    largest_difference: Distance | None  # absolute, among the changed cells that are NaN on neither side
    regions: list[tuple[slice, ...]]  # disjoint keys to the new array, which hold every changed or added cell


@dataclass(frozen=True)
class StoreDiff:
    """Only what differs is listed, so it is false if nothing does."""

    old_version: int
    new_version: int
    attrs: dict[str, Kind]
    arrays: list[ArrayDiff]

    def __bool__(self) -> bool:
        return bool(self.attrs or self.arrays)


def diff(old: Head, new: Head, name: str | None, job: Job) -> StoreDiff:
    before, after = old.catalog.arrays, new.catalog.arrays
    if name is not None and name not in before and name not in after:
        raise no_such_array(new.repo.location, name, list(after))
    names = owners(before.differing(after)) if name is None else [name]
    found = [_array_diff(each, old, new, job.step(i, len(names))) for i, each in enumerate(names)]
    attrs = _changed_keys(old.catalog.attrs, new.catalog.attrs) if name is None else {}
    return StoreDiff(old.version.number, new.version.number, attrs, list(filter(None, found)))


def _array_diff(name: str, old: Head, new: Head, job: Job) -> ArrayDiff | None:
    (one, old_attrs), (other, new_attrs) = old.catalog.owner(name), new.catalog.owner(name)
    before, after = one.schema if one else None, other.schema if other else None
    attrs, tally, common, settings = _changed_keys(old_attrs, new_attrs), _Tally(), None, dict[str, None]()
    old_dtype, new_dtype = _dtype(old, name), _dtype(new, name)
    if before and after:
        settings = {said: None for key, said in _SETTINGS.items() if _setting_differs(before, after, key)}
        settings |= _renamed(name, old, new, job)
        if len(before.shape) == len(after.shape):
            common = before.domain.meet(after.domain)
            tally.compare(old.snapshot(name), new.snapshot(name), common, job)
        if not (attrs or settings or tally.cells or (before.shape, old_dtype) != (after.shape, new_dtype)):
            return None
    compared = common.size if common else 0
    regions = tally.regions() + (_outside(after.domain, common) if after else [])
    return ArrayDiff(
        name=name,
        change="changed" if before and after else "added" if after else "removed",
        old_shape=before.shape if before else None,
        new_shape=after.shape if after else None,
        old_dtype=old_dtype,
        new_dtype=new_dtype,
        settings=tuple(settings),
        attrs=attrs,
        cells_changed=tally.cells,
        cells_added=after.domain.size - compared if after else 0,
        cells_removed=before.domain.size - compared if before else 0,
        largest_difference=tally.largest,
        regions=[tuple(map(slice, *region))[: len(after.shape)] for region in regions] if after else [],
    )


def _dtype(head: Head, name: str) -> str | None:
    if (entry := head.catalog.arrays.get(name)) is None:
        return None
    return kind_of(head.snapshot(name)) if entry.schema.holds else str(entry.schema.dtype)


def _renamed(name: str, old: Head, new: Head, job: Job) -> dict[str, None]:
    """Whether "labels" or "categories" differ. The labels of added or removed cells go without saying."""
    found = dict[str, None]()
    for role in sorted({*old.entry(name).schema.owns, *new.entry(name).schema.owns} - {OFFSETS, VALUES}):
        if own := _array_diff(owned_name(name, role), old, new, job.quiet()):
            if role in (CATEGORIES, CODED):
                found["categories"] = None
            elif own.cells_changed or own.old_dtype != own.new_dtype:
                found["labels"] = None
    return found


def _setting_differs(before: Schema, after: Schema, key: str) -> bool:
    if key == "fill" and before.dtype != after.dtype:
        return bool(_unequal(before.filled((1,)), after.filled((1,)))[0])
    return bool(getattr(before, key) != getattr(after, key))


def _changed_keys(old: Attributes, new: Attributes) -> dict[str, Kind]:
    return {
        key: "added" if key not in old else "removed" if key not in new else "changed"
        for key in (() if old.is_same(new) else sorted({*old, *new}))
        if old.fingerprint(key) != new.fingerprint(key)
    }


def _outside(domain: Region, inner: Region | None) -> list[Region]:
    """The rest of `domain`, as disjoint boxes. Both start at the origin."""
    found = [domain] if inner is None else []
    for axis, end in enumerate(inner.hi if inner else ()):
        found.append(domain.along(axis, end, domain.hi[axis]))
        domain = domain.along(axis, 0, end)
    return [region for region in found if region.size]


class _Tally:
    """The changed cells of one array: how many, by how much, and a box around each run of rows that has any."""

    def __init__(self) -> None:
        self.cells = 0
        self.largest: Distance | None = None
        self._boxes: np.ndarray | None = None

    def compare(self, old: Snapshot, new: Snapshot, common: Region, job: Job) -> None:
        if old.content is not None and old.content == new.content:
            return
        if not (old.schema.holds or new.schema.holds):
            return unshared_values(old, new, common, self._add, job)
        self._sides = old, new
        if _have_same_items(old, new, job.quiet()):
            return unshared_values(codes_of(old), codes_of(new), common, self._add_codes, job)
        advance = job.counter(common.size)
        for part in cut(common, grown((1,) * len(common.shape), common.shape, 64)) if common.size else ():
            self._add_codes(Pair(part, old.read(part.ranges()), new.read(part.ranges())), are_alike=False)
            advance(part.size)

    def _add_codes(self, pair: Pair, *, are_alike: bool = True) -> None:
        """Of text or ragged arrays. If they `are_alike`, the same code stands for the same item."""
        old, new = self._sides
        changed = np.asarray(pair.old != pair.new) if are_alike else np.ones(pair.old.shape, bool)
        if isinstance(old, ItemSnapshot) and isinstance(new, ItemSnapshot) and old.element == new.element:
            places = np.flatnonzero(changed)
            sizes = old.sizes(pair.old.flat[places]) + new.sizes(pair.new.flat[places])
            for some in map(places.__getitem__, pieces(sizes)):
                a, b = old.decode(pair.old.flat[some]), new.decode(pair.new.flat[some])
                if not old.is_ragged:
                    a, b = (texts.checked(each, each.dtype) for each in (a, b))
                changed.flat[some] = list(map(_sequences_differ if old.is_ragged else operator.ne, a, b))
        self._note(pair, changed)

    def regions(self) -> list[Region]:
        return [] if self._boxes is None else [Region.of_row(row, len(row) // 2) for row in self._boxes]

    def _add(self, pair: Pair) -> None:
        self._note(pair, changed := _unequal(pair.old, pair.new))
        found = _largest(pair.old[changed], pair.new[changed])
        if found is not None and (self.largest is None or found > self.largest):
            self.largest = found

    def _note(self, pair: Pair, changed: np.ndarray) -> None:
        if not changed.any():
            return
        self.cells += int(np.count_nonzero(changed)) * pair.repeats
        if not isinstance(pair.where, Region):
            boxes = np.concatenate([cells := pair.where[:, changed], cells + 1]).T
        elif changed.shape == pair.where.shape:
            boxes = _row_boxes(changed) + np.array(pair.where.lo * 2)
        else:
            boxes = np.array([pair.where.lo + pair.where.hi])
        self._boxes = _joined(boxes if self._boxes is None else np.concatenate([self._boxes, boxes]))


def _have_same_items(old: Snapshot, new: Snapshot, job: Job) -> bool:
    """Whether the codes that both have stand for the same items, as they do until one is saved anew or compacted."""
    if not old.schema.holds or kind_of(old) != kind_of(new):
        return False
    tally = _Tally()
    for one, other in ((old.owned[role], new.owned[role]) for role in (OFFSETS, VALUES)):
        if one.shape[1:] != other.shape[1:]:
            return False
        tally.compare(one, other, one.schema.domain.meet(other.schema.domain), job)
    return not tally.cells


def _sequences_differ(old: np.ndarray, new: np.ndarray) -> bool:
    return old.shape != new.shape or bool(_unequal(old, new).any())


def _row_boxes(changed: np.ndarray) -> np.ndarray:
    """For each row with a true cell, the box around those."""
    others = range(1, changed.ndim)
    rows = np.flatnonzero(changed.any(axis=tuple(others)))
    lines = [np.asarray(changed[rows].any(axis=tuple(a for a in others if a != axis))) for axis in others]
    starts = [line.argmax(axis=1) for line in lines]
    stops = [line.shape[1] - line[:, ::-1].argmax(axis=1) for line in lines]
    return np.column_stack([rows, *starts, rows + 1, *stops])


def _joined(boxes: np.ndarray) -> np.ndarray:
    """Join the boxes whose rows touch, and then those with the fewest rows between them until few enough are left."""
    rank, boxes = boxes.shape[1] // 2, boxes[boxes[:, 0].argsort(kind="stable")]
    gaps = boxes[1:, 0] - np.maximum.accumulate(boxes[:-1, rank])
    cuts = np.flatnonzero(gaps > 0)
    starts = np.append(0, np.sort(cuts[gaps[cuts].argsort(kind="stable")[1 - _MOST_REGIONS :]]) + 1)
    return np.hstack(
        [np.minimum.reduceat(boxes[:, :rank], starts), np.maximum.reduceat(boxes[:, rank:], starts)]
    )


def _in_one_dtype(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """None if they cannot be compared, as times and numbers cannot. Long doubles hold 64-bit integers exactly."""
    kinds = {old.dtype.kind, new.dtype.kind}
    if old.dtype == new.dtype:
        return old, new
    if not kinds & {"m", "M"}:
        dtype = np.dtype(np.clongdouble if "c" in kinds else np.longdouble)
    elif len(kinds) == 1 and (np.can_cast(old.dtype, new.dtype) or np.can_cast(new.dtype, old.dtype)):
        dtype = np.promote_types(old.dtype, new.dtype)
    else:
        return None
    return _widened(old).astype(dtype), _widened(new).astype(dtype)


def _widened(values: np.ndarray) -> np.ndarray:
    """Short floats, including those of ml_dtypes, as doubles."""
    if values.dtype.kind in "biumM":
        return values
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def _unequal(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        if (both := _in_one_dtype(old, new)) is None:
            return np.ones(old.shape, bool)
        old, new = both
        return np.asarray((old != new) & ((old == old) | (new == new)))


def _largest(old: np.ndarray, new: np.ndarray) -> Distance | None:
    with np.errstate(all="ignore"):
        if (both := _in_one_dtype(old, new)) is None:
            return None
        old, new = both
        known = (old == old) & (new == new)
        if not known.any():
            return None
        old, new = old[known], new[known]
        if old.dtype.kind in "biu":  # unsigned differences cannot overflow
            return int(
                (np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)).max()
            )
        if old.dtype.kind in "mM":
            return cast(np.timedelta64, np.abs(new - old).max())
        if old.dtype.char not in "gG":
            old, new = _widened(old), _widened(new)
        return float(np.fmax.reduce(np.abs(new - old)))
