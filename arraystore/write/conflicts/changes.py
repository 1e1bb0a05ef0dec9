"""The record of what a commit did to an array: enough to detect a conflict, and to repeat the commit."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.selection import MAX_LENGTH, Points, Region
from arraystore.read.catalog.documents import Body
from arraystore.read.catalog.logged import boxes_of, decode
from arraystore.storage.blocks import malformed
from arraystore.storage.codecs import Codec
from arraystore.storage.disk.files import Files
from arraystore.storage.history.versions import Version
from arraystore.storage.refs import REF, Ref, as_refs, child_count
from arraystore.storage.segments import read_block
from arraystore.storage.sink import Sink
from arraystore.write.conflicts.boxes import of_cells, table_of

_LISTED = 16  # boxes that the version file lists itself
_PART = 1 << 16  # cells or boxes in one block
_FANOUT = 4096
_CELLS, _BOXES = 0, 1

Written = tuple[bool, np.ndarray]
"""True and the (rank, n) coordinates of cells, or False and a row of lows and highs for each box."""


@dataclass
class Change:
    replaced: bool = False  # created, overwritten, restored or deleted
    resized: bool = False
    attrs: set[str] = field(default_factory=set)
    boxes: list[Region] = field(default_factory=list)
    parts: list[Ref] = field(default_factory=list)  # blocks that list further boxes and cells

    @property
    def wrote(self) -> bool:
        return bool(self.boxes or self.parts)

    def copy(self) -> "Change":
        return replace(self, attrs=set(self.attrs), boxes=list(self.boxes), parts=list(self.parts))

    def absorb(self, other: "Change") -> None:
        self.replaced |= other.replaced
        self.resized |= other.resized
        self.attrs |= other.attrs
        self.boxes += other.boxes
        self.parts += other.parts

    def add_box(self, box: Region, sink: Sink) -> None:
        last = self.boxes[-1] if self.boxes else None
        if last and last.along(0, last.hi[0], box.hi[0]) == box:
            self.boxes[-1] = last.join(box)
        elif not self.replaced:
            self.boxes.append(box)
        if len(self.boxes) >= _FANOUT:
            self._store_boxes(sink)

    def add_cells(self, coords: np.ndarray, sink: Sink) -> None:
        if self.replaced:
            return
        if len(self.boxes) + coords.shape[1] <= _LISTED:
            self.boxes += [Region(tuple(cell), tuple(i + 1 for i in cell)) for cell in coords.T.tolist()]
            return
        for start in range(0, coords.shape[1], _PART):
            self._store(_CELLS, coords[:, start : start + _PART], sink)

    def written(self, files: Files, rank: int) -> Iterator[Written]:
        """In bounded batches."""
        if self.boxes:
            yield False, table_of(self.boxes)
        # A block that is listed twice says nothing new, and skipping it keeps shared ones from multiplying the walk.
        waiting, seen = list(self.parts), set[Ref]()
        while waiting:
            if (ref := waiting.pop()) in seen:
                continue
            seen.add(ref)
            block = read_block(files, ref)
            try:
                if count := child_count(ref):
                    waiting += [child.tobytes() for child in np.frombuffer(block, REF, count)]
                    continue
                written = _parse(np.frombuffer(block, np.int64), rank)
            except ValueError as error:
                raise malformed(files, as_refs(ref), str(error)) from None
            yield written

    def tables(self, files: Files, rank: int) -> Iterator[np.ndarray]:
        """The same, with cells as boxes too."""
        return (of_cells(found) if are_cells else found for are_cells, found in self.written(files, rank))

    def meets(self, other: "Change", files: Files, rank: int) -> bool:
        """Whether both wrote some cell."""

        def batches(change: Change) -> Iterator[Points | np.ndarray]:
            return (Points(found) if are_cells else found for are_cells, found in change.written(files, rank))

        return other.wrote and any(
            _meet(ours, theirs, rank) for ours in batches(self) for theirs in batches(other)
        )

    def record(self, sink: Sink) -> tuple[Body, Ref | None]:
        """The form in which a version keeps it: JSON, and a block."""
        if self.replaced and not (self.resized or self.attrs or self.boxes or self.parts):
            return {"replaced": True}, None
        if len(self.boxes) > _LISTED:
            self._store_boxes(sink)
        if len(self.parts) > 1:
            self.parts = [sink.put(b"", as_refs(*self.parts))]
        record = {
            "replaced": self.replaced,
            "resized": self.resized,
            "attrs": sorted(self.attrs),
            "boxes": [[*box.lo, *box.hi] for box in self.boxes],
        }
        return {key: value for key, value in record.items() if value}, self.parts[0] if self.parts else None

    @staticmethod
    def of(version: Version, name: str) -> "Change":
        if version.depth:
            return Change.logged(version.log[-1], name)
        record = version.body.get("changes", {}).get(name, {})
        boxes = [Region(tuple(b[: len(b) // 2]), tuple(b[len(b) // 2 :])) for b in record.get("boxes", ())]
        part = version.roots.get(f"wrote/{name}")
        flags = record.get("replaced", False), record.get("resized", False)
        return Change(*flags, set(record.get("attrs", ())), boxes, [part] if part else [])

    @staticmethod
    def logged(record: bytes, name: str) -> "Change":
        change = Change()
        for edit in (edit for edit in decode(record)[1] if edit.name == name):
            change.attrs.update(edit.attrs, edit.removed)
            change.boxes += [box for write in edit.writes for box in boxes_of(write)]
        return change

    def _store_boxes(self, sink: Sink) -> None:
        self._store(_BOXES, table_of(self.boxes).T, sink)
        self.boxes = []

    def _store(self, kind: int, numbers: np.ndarray, sink: Sink) -> None:
        codec = Codec("zstd", True, True, 8) if numbers.nbytes > 4096 else None
        self.parts.append(sink.put(np.int64(kind).tobytes() + numbers.tobytes(), None, codec))
        if len(self.parts) >= _FANOUT:
            self.parts = [sink.put(b"", as_refs(*self.parts))]


def _parse(numbers: np.ndarray, rank: int) -> Written:
    if (
        len(numbers) < 2
        or numbers.min() < 0
        or numbers.max() > MAX_LENGTH
        or numbers[0] not in (_CELLS, _BOXES)
    ):
        raise ValueError("a record of writes holds impossible numbers")
    if numbers[0] == _CELLS:
        return True, numbers[1:].reshape(rank, -1)
    boxes = numbers[1:].reshape(2 * rank, -1).T.copy()
    if (boxes[:, :rank] > boxes[:, rank:]).any():
        raise ValueError("a record of writes holds an impossible box")
    return False, boxes


def _meet(one: Points | np.ndarray, other: Points | np.ndarray, rank: int) -> bool:
    """Whether two sets of cells, each of points or a table of boxes, have one in common."""
    if isinstance(other, np.ndarray):
        selections = (
            [one] if isinstance(one, Points) else (Region.of_row(row, rank).selection() for row in one)
        )
        return any(len(selection.overlapping(other)) for selection in selections)
    if isinstance(one, np.ndarray):
        return _meet(other, one, rank)
    found, marks = np.zeros(one.size, np.uint8), np.ones(other.size, np.uint8)
    kernels.paint_sorted(np.ascontiguousarray(other.coords), marks, one.packed, found, 1)
    return bool(found.any())
