"""Importing delimited text.

Neither the number of rows nor the columns' types are known before the last line. So threads parse the blocks, each
in its own types, and a temporary file collects them. If a column turns to text, the blocks before are parsed again.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import Unpack, cast

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from arraystore.formats.delimited.dialect import Options
from arraystore.formats.delimited.heading import Heading, read_heading
from arraystore.formats.delimited.parser import Parsed, Parser
from arraystore.formats.delimited.records import ENCODING_HINT, Records, blocks
from arraystore.formats.delimited.text_cells import Mixture
from arraystore.formats.incoming import Contents, Import, Member, reading
from arraystore.formats.options import TextOptions
from arraystore.formats.spool import Parked
from arraystore.formats.tables.cells import CellError, cells_of
from arraystore.formats.tables.columns import listed, title
from arraystore.formats.tables.shelf import Shelved, shelve
from arraystore.formats.tables.table import Batch, Column, Table, arrays_of, batch_of, dtype_of
from arraystore.formats.text import count_lines
from arraystore.model.dtypes import check_dtype
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.warning import warn
from arraystore.runtime.workers import ordered_map

_BLOCK_BYTES, _LEAST_BYTES = 8 << 20, 16 << 10
_GROWTH = 24  # "0," becomes an offset in the parser, and eight bytes in a column and again in the matrix
_HEADING_LINES = 20
Places = tuple[int, ...]

_TOTAL = re.compile(r"(?i)\s*((grand )?totals?|sum):?\s*")
_PACKINGS = {b"\x1f\x8b": "gzip", b"BZh": "bz2"}  # not by the suffix, which an unpacked download may keep


def read(request: Import, *, dtype: DTypeLike | None = None, **given: Unpack[TextOptions]) -> Contents:
    name, label, memory = request.only_name(), str(request.source), request.job.memory
    options = Options(**cast(TextOptions, {key: value for key, value in given.items() if value is not None}))
    dtype = None if dtype is None else check_dtype(dtype)
    size = max(min(_BLOCK_BYTES, memory // 80), _LEAST_BYTES)

    @contextmanager
    def pieces(request: Import) -> Iterator[Iterator[Records]]:
        with _opened(request, options) as read_text:
            found = blocks(read_text, label, size, options.skip_rows, longest=max(memory // 64, 2 * size))
            yield itertools.chain([_head(found, label, size)], found)

    def line_of(row: int) -> int:
        """Slow, for messages."""
        assert rows is not None
        index = bisect.bisect(rows.starts, row) - 1
        with pieces(quiet) as found:
            block = next(itertools.islice(found, index, None))
        return parser.line_of(block if index else first, row - rows.starts[index])

    quiet, rows = replace(request, scanned=lambda _: None), None
    with budget.scratch(_GROWTH * size, f"parsing {label}", shared=4 * size) as parallel:
        while rows is None or rows.late_texts():
            with pieces(quiet if rows else request) as found:
                head = next(found)
                if rows is None:
                    heading, first = read_heading(head, request.format, options, request.texts)
                rows = _Rows(request, heading, rows.texts | rows.late_texts() if rows else heading.texts)
                parser = Parser(heading, dtype, rows.texts)
                with closing(ordered_map(parser, itertools.chain([first], found), parallel)) as results:
                    for parsed in results:
                        rows.add(parsed)
    pa.default_memory_pool().release_unused()
    if rows.empty_line and heading.empty_rows is None:
        done, other = ("skipped", "keep") if heading.width == 1 else ("read as missing values", "skip")
        warn(
            f"line {rows.empty_line} of {label} is an empty row, and such rows are {done}; "
            f"to {other} them, give empty_rows={other!r} (--empty-rows)"
        )
    if _TOTAL.fullmatch(rows.last_label):
        warn(f"the last row of {label} starts with {rows.last_label!r}; if it is no data, remove it")
    has_names = heading.names is not None
    table = Table(label, rows.columns(), rows.starts[-1], rows.read, has_names, None, line_of, is_file=True)
    for place, mixture in rows.mixtures.items():
        column = title(heading.names, heading.picked[place])
        try:
            if complaint := mixture.complaint(column):
                warn(f"column {column} of {label} {complaint}")
        except CellError as error:
            raise InvalidError(f"{table.place(error.row)}: in column {column}, {error}") from None
    if led := [heading.picked[p] for p in sorted(heading.zeros) if table.columns[p].dtype.kind in "iu"]:
        warn(
            f"{label} has integers that start with 0, in column {listed([title(heading.names, i) for i in led])}; "
            "to keep the zeros, give text= (--text)"
        )
    if heading.has_row_labels and any(_counts_from(table, first) for first in (0, 1)):
        table = table.select(range(1, len(table.columns)))
    return Contents([Member(name, table, 8 * table.rows * len(table.columns))])


def _counts_from(table: Table, first: int) -> bool:
    """Whether the first column only numbers the rows, as pandas and R do by default."""
    return table.columns[0].type == pa.int64() and all(
        np.array_equal(cells_of(values)[0], np.arange(first, first := first + len(values)))
        for (values,) in map(arrays_of, table.read([0]))
    )


@contextmanager
def _opened(request: Import, options: Options) -> Iterator[Callable[[int], bytes]]:
    """A function that reads the file's text as UTF-8."""
    with (source := request.source).open("rb") as file:
        stream: pa.NativeFile = file
        for magic, packing in _PACKINGS.items():
            if file.peek(3).startswith(magic):
                stream = pa.CompressedInputStream(pa.PythonFile(file, "r"), packing)
        if not options.is_utf8:
            stream = pa.transcoding_input_stream(pa.input_stream(stream), options.text_encoding, "utf-8")

        def read(count: int) -> bytes:
            with reading(str(source)):
                try:
                    data = stream.read(count)
                except UnicodeError as error:
                    raise InvalidError(
                        f"{source} is not {options.text_encoding} text ({error}); {ENCODING_HINT}"
                    ) from None
            request.scanned(file.tell())
            return data

        yield read


def _head(pieces: Iterator[Records], label: str, size: int) -> Records:
    """The first block, with more if its rows are so long that it has few."""
    head = next(pieces, Records(label, 1, b""))
    while (
        count_lines(head.data) < _HEADING_LINES and len(head.data) < 2 * size and (more := next(pieces, None))
    ):
        head = replace(head, data=head.data + more.data)
    return head


class _Rows:
    """The blocks parsed so far, and the types that each column had in them."""

    def __init__(self, request: Import, heading: Heading, texts: set[int]) -> None:
        self._spool, self._heading, self.texts = request.spool(), heading, texts
        self._parked: list[tuple[list[tuple[Places, Shelved]], Places, Parked | None]] = []
        self._shared: dict[Places, Places] = {}  # one copy of each, as a wide table's are long
        self.starts = [0]  # the first row of each block, and then the number of rows
        self._types: list[set[pa.DataType]] = [set() for _ in heading.picked]
        # A block that is one matrix has one dtype, so there the values must tell which columns are integers.
        self._has_values, self._has_fractions = np.zeros((2, len(heading.picked)), bool)
        self._has_floats = False
        self.mixtures = {place: Mixture(heading) for place in sorted(texts - heading.said_texts)}
        self.empty_line: int | None = None
        self.last_label = ""

    def add(self, parsed: Parsed) -> None:
        columns, numbers, groups = parsed.columns, parsed.numbers, dict[int, list[int]]()
        self.starts.append(self.starts[-1] + len(columns.get(0, ()) if numbers is None else numbers))
        self.empty_line = self.empty_line or parsed.empty_line
        for place, values in columns.items():
            self._types[place].add(values.type)
            if place in self.mixtures:
                self.mixtures[place].add(values)
            # Times and texts may get arrays of their own, which are read one by one.
            is_apart = pa.types.is_temporal(values.type) or place in self.texts
            groups.setdefault(place if is_apart else -1, []).append(place)
        if 0 in self.texts and columns:
            self.last_label = columns[0][-1].as_py() or ""
        shelved = [
            (self._one(each), shelve(self._spool, batch_of([columns[p] for p in each])))
            for each in groups.values()
        ]
        rest = self._one([place for place in range(len(self._types)) if place not in columns])
        self._parked.append(
            (
                shelved,
                rest,
                None if numbers is None else self._spool.park(self._noted(numbers, np.array(rest))),
            )
        )

    def _one(self, places: list[int]) -> Places:
        return self._shared.setdefault(tuple(places), tuple(places))

    def _noted(self, values: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Integers come back in their fewest bytes."""
        if values.dtype.kind == "i":
            self._has_values[places] = True
            return values.astype(
                np.min_scalar_type(min(int(values.min()), -int(values.max()) - 1)), copy=False
            )
        if (unknown := ~self._has_fractions[places]).any():
            some = values[:, unknown]
            is_there = some == some
            self._has_values[places[unknown]] |= is_there.any(axis=0)
            is_odd = (some != np.rint(some)) | (np.signbit(some) & (some == 0))
            self._has_fractions[places[unknown]] |= (is_there & is_odd).any(axis=0)
            self._has_floats |= bool(is_there.all())
        return values

    def _type(self, place: int) -> pa.DataType:
        types = self._types[place] - {pa.null()}
        if self._has_values[place]:
            is_float = self._has_fractions[place] or place in self._heading.floats
            types |= {pa.float64() if is_float else pa.int64()}
        if types and types <= {pa.int64(), pa.uint64(), pa.float64()}:
            return next(kind for kind in (pa.float64(), pa.uint64(), pa.int64()) if kind in types)
        if all(map(pa.types.is_temporal, types)) and len({getattr(kind, "tz", None) for kind in types}) == 1:
            return min(types, key=lambda kind: np.ones((), dtype_of(kind)).astype("M8[ns]").item())
        return pa.null() if not types else pa.bool_() if types == {pa.bool_()} else pa.string()

    def late_texts(self) -> set[int]:
        return {place for place in range(len(self._types)) if self._type(place) == pa.string()} - self.texts

    def columns(self) -> list[Column]:
        heading, types = self._heading, list(map(self._type, range(len(self._types))))
        if not any(pa.types.is_temporal(kind) for kind in types):  # among times, an empty column is times
            types = [pa.float64() if kind == pa.null() else kind for kind in types]
        if self._has_floats and set(types) == {pa.int64()}:  # some whole number has a decimal point
            types = [pa.float64()] * len(types)
        index = [Column("__index_level_0__", types.pop(0), is_index=True)] if heading.has_row_labels else []
        names = (
            [heading.names[at] for at in heading.picked[len(index) :]] if heading.names else range(len(types))
        )
        return index + list(map(Column, map(str, names), types))

    def read(self, places: Sequence[int]) -> Iterator[Batch]:
        wanted = set(places)

        @cache
        def among(held: Places) -> dict[int, int]:
            return {place: at for at, place in enumerate(held) if place in wanted}

        for (shelved, rest, parked), (start, stop) in zip(
            self._parked, itertools.pairwise(self.starts), strict=True
        ):
            columns = {}
            if parked and (found := among(rest)):
                numbers = parked.rows(0, stop - start)
                if len(found) == len(wanted):
                    yield numbers if tuple(places) == rest else numbers[:, [found[place] for place in places]]
                    continue
                columns = dict(zip(found, arrays_of(numbers[:, list(found.values())]), strict=True))
            for held, fetch in shelved:
                columns |= zip(held, fetch().columns, strict=True) if among(held) else ()
            if columns:
                yield batch_of([columns[place] for place in places])
