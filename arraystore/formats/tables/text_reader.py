"""Importing delimited text.

Neither the number of rows nor the dtype is known before the last line. So threads parse the blocks once,
each into its own dtype, a temporary file collects them, and `save` reads them back in the dtype of the whole.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Unpack, cast

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from arraystore.formats.attributes import storable_attrs
from arraystore.formats.incoming import Contents, Import, chunked_member, reading
from arraystore.formats.options import TextOptions
from arraystore.formats.spool import Parked, Spool
from arraystore.formats.tables import numbers
from arraystore.formats.tables.dialect import DELIMITERS, Options
from arraystore.formats.tables.heading import Table, read_heading
from arraystore.formats.tables.parser import Parsed, Parser
from arraystore.formats.tables.records import ENCODING_HINT, Records, blocks
from arraystore.formats.text import count_lines
from arraystore.model.conventions import COLUMNS
from arraystore.model.dtypes import check_dtype, exact_cast
from arraystore.model.selection import Region
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.warning import warn
from arraystore.runtime.workers import ordered_map

_BLOCK_BYTES, _LEAST_BYTES = 2 << 20, 16 << 10
_GROWTH = 24  # "0," becomes an offset in the parser, and eight bytes in a column and again in the matrix
_HEADING_LINES = 20
_PACKINGS = {b"\x1f\x8b": "gzip", b"BZh": "bz2"}  # not by the suffix, which an unpacked download may keep


def read(request: Import, *, dtype: DTypeLike | None = None, **given: Unpack[TextOptions]) -> Contents:
    name, label, memory = request.only_name(), str(request.source), request.job.memory
    options = Options(**cast(TextOptions, {key: value for key, value in given.items() if value is not None}))
    dtype = None if dtype is None else check_dtype(dtype)
    size = max(min(_BLOCK_BYTES, memory // 80), _LEAST_BYTES)
    with (
        budget.scratch(_GROWTH * size, f"parsing {label}", shared=4 * size) as parallel,
        _opened(request, options) as read_text,
    ):
        pieces = blocks(read_text, label, size, options.skip_rows, longest=max(memory // 64, 2 * size))
        table, first = read_heading(_head(pieces, label, size), DELIMITERS[request.format], options)
        parser = Parser(table, dtype)
        rows = _Rows(request.spool(), table, parser, dtype)
        with closing(ordered_map(parser, itertools.chain([first], pieces), parallel)) as results:
            for parsed in results:
                rows.add(parsed)
    pa.default_memory_pool().release_unused()
    names = table.names and [table.names[index] for index in table.picked]
    attrs = storable_attrs({COLUMNS: names} if names else {}, label)
    chunks = 1, rows.shape[1]
    return Contents([chunked_member(name, label, rows.read, rows.shape, rows.dtype, chunks, attrs=attrs)])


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
    """The blocks parsed so far.

    Invariants:
    1. `dtype` holds every value added, exactly. A block that would break this is refused with its line.
    2. `_starts` has the first row of each parked block, and then the number of rows.
    """

    def __init__(self, spool: Spool, table: Table, parser: Parser, dtype: np.dtype | None) -> None:
        self._spool, self._table, self._parser, self._given = spool, table, parser, dtype
        self._parked: list[Parked | None] = []  # None for rows without any value
        self._starts = [0]
        self._dtypes: set[np.dtype] = set()
        self._has_void = self._has_negatives = self._has_warned = False
        self._rounded: Callable[[], InvalidError] | None = None  # if floats turn up
        self._unsigned: Callable[[], InvalidError] | None = None  # if negative integers do

    @property
    def shape(self) -> tuple[int, int]:
        return self._starts[-1], len(self._table.picked)

    @property
    def dtype(self) -> np.dtype:
        if self._given is not None:
            return self._given
        return numbers.common_dtype(
            self._dtypes or {np.dtype(np.float64)},
            has_nulls=self._has_void,
            has_negatives=self._has_negatives,
        )

    def add(self, parsed: Parsed) -> None:
        self._warn_of_empty_row(parsed)
        values = parsed.values
        if not len(values):
            return
        if self._given is None and parsed.is_void:
            self._has_void = True
            self._parked.append(None)
        else:
            self._parked.append(self._spool.park(values if self._given is not None else self._noted(parsed)))
        self._starts.append(self._starts[-1] + len(values))
        if self._rounded and self.dtype.kind == "f":
            raise self._rounded()
        if self._unsigned and self.dtype.kind == "i":
            raise self._unsigned()

    def read(self, region: Region) -> np.ndarray:
        (start, left), (stop, right) = region.lo, region.hi
        out = np.empty((stop - start, self.shape[1]), self.dtype)
        for index in range(bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            first, parked = self._starts[index], self._parked[index]
            part = out[max(first - start, 0) : self._starts[index + 1] - start]
            if parked is None:
                part[...] = "NaT" if out.dtype.kind == "M" else np.nan
            elif out.dtype.kind == "M":  # a finer unit has a shorter range
                part[...] = exact_cast(parked.rows(max(start - first, 0), len(part)), out.dtype)
            else:
                parked.fetch(max(start - first, 0), part)
        return out[:, left:right]

    def _noted(self, parsed: Parsed) -> np.ndarray:
        """Record what the block demands of the dtype. Integers come back in their fewest bytes."""
        values = parsed.values
        if any((dtype.kind == "M") != (values.dtype.kind == "M") for dtype in self._dtypes):
            raise self._parser.error(parsed.block, 0, 0, "times cannot share an array with numbers")
        self._dtypes.add(values.dtype)
        if values.dtype.kind not in "iu":
            return values
        low, high = int(values.min()), int(values.max())
        self._has_negatives |= low < 0
        is_large = max(high, -low) > numbers.EXACT_LIMIT
        if is_large and not self._rounded and (place := numbers.first_rounded(values)) is not None:
            message = f"would be rounded, as other cells are floats or missing; {numbers.ROUNDING_HINT}"
            self._rounded = self._refusal(parsed, place, message)
        if high >= 2**63 and not self._unsigned:
            message = f"needs uint64, and other cells are negative; {numbers.ROUNDING_HINT}"
            self._unsigned = self._refusal(parsed, int(values.argmax()), message)
        return values if is_large else values.astype(np.min_scalar_type(min(low, -high - 1)), copy=False)

    def _refusal(self, parsed: Parsed, place: int, message: str) -> Callable[[], InvalidError]:
        """Finding the line is slow, so it waits until the error is raised."""
        block, text = parsed.block, f"{parsed.values.flat[place]} {message}"
        row, column = divmod(place, self.shape[1])
        return lambda: self._parser.error(block, row, column, text)

    def _warn_of_empty_row(self, parsed: Parsed) -> None:
        if parsed.empty_line is None or self._has_warned or self._table.empty_rows is not None:
            return
        self._has_warned = True
        done, other = ("skipped", "keep") if self._table.width == 1 else ("read as missing values", "skip")
        warn(
            f"line {parsed.empty_line} of {parsed.block.label} is an empty row, and such rows are {done}; "
            f"to {other} them, give empty_rows={other!r} (--empty-rows)"
        )
