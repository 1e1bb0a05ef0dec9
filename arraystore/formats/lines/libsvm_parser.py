"""One pass over a LIBSVM file, which leaves its features, labels and query ids in temporary files.

The parser is ours because scikit-learn's refuses unsorted indices and those past 2**31, and names no line.

Invariants of a `Scan`:
1. Features are spooled with the file's own indices, in row order and each once.
2. Labels are spooled both as a vector and as an indicator matrix, since only the last line settles which they are.
"""

from dataclasses import replace

import _arraystore_kernels as kernels
import numpy as np
from numpy.typing import DTypeLike

from arraystore.formats.binary.raw import raw_bytes
from arraystore.formats.incoming import Import, Member, sparse_member
from arraystore.formats.spool import EntrySpool, Spool
from arraystore.formats.text import Lines, shown
from arraystore.model.values import Cells
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.warning import warn

_PARSED = ("i8", "i8", "i8", "i8", "i8", "f8", "f8", "?")


class Scan:
    def __init__(self, request: Import, base: int | None, width: int | None) -> None:
        self._label, self._base, self._width = str(request.source), base, width
        self._features = EntrySpool(request.spool(), np.dtype(np.float64))
        self._classes = EntrySpool(request.spool(), np.dtype(bool))
        self._labels, self._qids = request.spool(), request.spool()
        self._first: dict[str, int] = {}  # the first line of each kind
        self._last_index = self._last_class = -1
        self.rows = 0

    def add(self, block: Lines) -> None:
        parsed = kernels.parse_libsvm(block.data, block.first)
        if len(parsed) == 3:
            line, cause, field = parsed
            raise block.error(line, f"{shown(field)} {cause}")
        lines, label_counts, entry_counts, qids, indices, labels, values, has_qid = (
            np.frombuffer(data, dtype) for data, dtype in zip(parsed, _PARSED, strict=True)
        )
        rows, label_rows = (np.arange(len(lines)).repeat(counts) for counts in (entry_counts, label_counts))

        def note(kind: str, mask: np.ndarray, rows_of: np.ndarray | None = None) -> None:
            if kind not in self._first and mask.any():
                self._first[kind] = int(lines[mask.argmax() if rows_of is None else rows_of[mask.argmax()]])

        note("qid", has_qid)
        note("no qid", ~has_qid)
        note("label", label_counts > 0)
        note("no label", label_counts == 0)
        note("several labels", label_counts > 1)
        note("no class", ~((labels >= 0) & (labels < 2**53) & (labels == np.trunc(labels))), label_rows)
        note("index 0", indices == 0, rows)
        if self._width is not None:
            note("past the width from 0", indices >= self._width, rows)
            note("past the width from 1", indices > self._width, rows)
        self._features.add(Cells(np.array([rows + self.rows, indices]), values))
        self._last_index = int(indices.max(initial=self._last_index))
        if "no class" not in self._first:
            coords = np.array([label_rows + self.rows, labels.astype(np.int64)])
            self._classes.add(Cells(coords, np.ones(len(labels), bool)))
            self._last_class = int(coords[1].max(initial=self._last_class))
        self._labels.append(raw_bytes(labels))
        self._qids.append(raw_bytes(qids))
        self.rows += len(lines)

    def names(self) -> list[str]:
        return ["X", *["y"] * ("label" in self._first), *["qid"] * ("qid" in self._first)]

    def member(self, name: str) -> Member:
        return {"X": self._x, "y": self._y, "qid": self._qid}[name]()

    def _x(self) -> Member:
        base = int("index 0" not in self._first) if self._base is None else self._base
        if base:
            self._refuse("index 0", "there is an index 0, so base= (--base) cannot be 1")
        self._refuse(
            f"past the width from {base}", f"an index is past width={self._width}, counting from {base}"
        )
        width = max(self._last_index + 1 - base, 0) if self._width is None else self._width
        entries = self._features.entries((self.rows, width), (0, base))
        return sparse_member("X", replace(entries, duplicates="none", order="row"))

    def _y(self) -> Member:
        several, none = self._first.get("several labels"), self._first.get("no label")
        if not several and not none:
            return self._vector("y", self._labels, np.float64)
        reason = f"line {several} has several labels" if several else f"line {none} has no label"
        self._refuse("no class", f"{reason}, so labels must be class numbers from 0, and one here is not")
        if not several:
            warn(f"in {self._label}, {reason}, so y is a matrix with a column for each class")
        entries = self._classes.entries((self.rows, self._last_class + 1), (0, 0))
        return replace(sparse_member("y", entries), beside=True)

    def _qid(self) -> Member:
        self._refuse("no qid", f"there is no qid, though line {self._first['qid']} has one")
        return self._vector("qid", self._qids, np.int64)

    def _vector(self, name: str, spool: Spool, dtype: DTypeLike) -> Member:
        data = spool.as_array((self.rows,), np.dtype(dtype))
        return Member(name, data, data.nbytes, beside=True)

    def _refuse(self, kind: str, cause: str) -> None:
        if kind in self._first:
            raise InvalidError(f"{self._label}, line {self._first[kind]}: {cause}")
