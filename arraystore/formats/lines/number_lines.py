"""Lines of indices and values, read by `numpy.loadtxt` a block at a time, and written a batch at a time."""

import io
import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
from numpy.typing import DTypeLike

from arraystore.formats.outgoing import Outgoing
from arraystore.formats.text import Lines, shown
from arraystore.runtime.errors import InvalidError

_EXACT = 2**53
_FORMATTED = 4096  # lines at a time: as Python objects, numbers take ten times their size


def read_columns(
    block: Lines, dtypes: Sequence[DTypeLike], comment: bytes, expected: str
) -> list[np.ndarray]:
    """A vector for each field. `expected` says what a line holds. An integer may be written as 3.0 or 3e0."""
    with suppress(ValueError):
        return _load(block, dtypes, comment)
    try:
        columns = _load(block, [np.float64] * len(dtypes), comment)
    except ValueError as error:
        raise _first_fault(block, dtypes, comment, expected) or block.refusal(
            f"from here on, {error}"
        ) from None
    for column, dtype in zip(columns, dtypes, strict=True):
        if (kind := np.dtype(dtype).kind) != "f":
            whole = (column == np.trunc(column)) & (abs(column) < _EXACT) & (kind == "i" or column >= 0)
            if not whole.all():
                line = block.line_of(int(whole.argmin()), comment)
                cause = "integers from 2**53 on are exact only where all are written as plain digits"
                raise _first_fault(block, dtypes, comment, expected) or block.error(line, cause)
    return [column.astype(dtype) for column, dtype in zip(columns, dtypes, strict=True)]


def _load(block: Lines, dtypes: Sequence[DTypeLike], comment: bytes) -> list[np.ndarray]:
    record = np.dtype([(f"f{i}", dtype) for i, dtype in enumerate(dtypes)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "loadtxt: input contained no data")
        warnings.filterwarnings("error", category=DeprecationWarning)  # older NumPy would cut 1.5 to 1
        table = np.loadtxt(io.BytesIO(block.data), record, comment.decode(), ndmin=1, encoding="latin-1")
    return [table[name] for name in record.names or ()]


def _first_fault(
    block: Lines, dtypes: Sequence[DTypeLike], comment: bytes, expected: str
) -> InvalidError | None:
    limits = [None if np.dtype(dtype).kind == "f" else np.iinfo(dtype) for dtype in dtypes]
    for line, fields in block.rows(comment):
        if len(fields) != len(dtypes):
            return block.error(
                line, f"expected {expected}, but found {len(fields)} in {shown(b' '.join(fields))}"
            )
        for field, limit in zip(fields, limits, strict=True):
            try:
                number = int(field) if field.lstrip(b"+-").isdigit() else float(field.replace(b"_", b"?"))
            except ValueError:
                hint = "; write decimals with a point, and blanks between fields" if b"," in field else ""
                return block.error(line, f"{shown(field)} is not a number{hint}")
            if limit and not (limit.min <= number <= limit.max and number == int(number)):
                return block.error(line, f"{shown(field)} is not an integer that fits {limit.dtype}")
    return None


def read_sizes(line: Lines, comment: bytes, count: int, what: str) -> tuple[int, ...]:
    """A header's line of `count` sizes."""
    fields = line.data.partition(comment)[0].split()
    if len(fields) != count or not all(field.isdigit() and len(field) < 40 for field in fields):
        raise line.refusal(f"expected {what}, but found {shown(line.data)}")
    if max(sizes := tuple(map(int, fields))) > 2**62:
        raise line.refusal(f"the size {max(sizes):,} is above the limit of 2**62")
    return sizes


def check_base(base: int) -> int:
    if not hasattr(base, "__index__") or base not in (0, 1):
        raise InvalidError(f"base is the number of the first index, 0 or 1, not {base!r}")
    return operator.index(base)


def check_real(array: Outgoing, format: str) -> None:
    if array.dtype.kind in "cmM" or "complex" in array.dtype.name:
        raise array.refusal(format)


def widened(values: np.ndarray) -> np.ndarray:
    """The values in the dtype that readers parse into, so that what they get is equal."""
    if values.dtype == np.uint64:
        return values
    return values.astype(
        {"b": "i8", "i": "i8", "u": "i8", "c": "c16"}.get(values.dtype.kind, "f8"), copy=False
    )


def formatted(pattern: bytes, columns: Sequence[np.ndarray]) -> Iterator[bytes]:
    """The pattern filled in for each row. `%r` gives the shortest text that reads back the same."""
    for start in range(0, len(columns[0]), _FORMATTED):
        parts = [column[start : start + _FORMATTED].tolist() for column in columns]
        yield pattern * len(parts[0]) % tuple(chain.from_iterable(zip(*parts, strict=True)))
