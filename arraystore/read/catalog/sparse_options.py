"""The options that only sparse arrays have, and those that they cannot."""

import operator
from collections.abc import Iterable
from dataclasses import replace

from arraystore.model.schema import Schema
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.tiles.names import DENSE_NAMES, SPARSE_NAMES
from indexes.keys import alto_pattern, extended, hicoo_pattern, widths

_BAND = 1024  # rows of a default space tile
_AXIS_BITS = 62
_KEYED = ("alto", "hicoo")
_FOR_MATRICES = ("csr", "csc", "csr-vi")
_FLOATS = ("float32", "float64", "complex64", "complex128")


def sparse_tile(shape: tuple[int, ...], order: str) -> tuple[int, ...]:
    """Whole rows however long they are, so that the global order is row order. Likewise columns."""
    if order == "z":
        return (1 << max(10 // max(len(shape) - 1, 1), 1),) * len(shape)
    if order == "column":
        return sparse_tile(shape[::-1], "row")[::-1]
    return (_BAND, *(length or 256 for length in shape[1:]))


def as_sparse(schema: Schema, interleave: Iterable[int] | None, *, arranged: bool) -> Schema:
    """`arranged` says that the user has given an order or a tile."""
    layout, encoding, rank = schema.layout["name"], schema.encoding, len(schema.shape)
    if not rank:
        raise InvalidError("a 0-d array cannot be sparse")
    if schema.dtype.kind not in "biu" and schema.dtype.name not in _FLOATS:
        raise UnsupportedError(
            f"SciPy has no sparse arrays of {schema.dtype}; give dtype= as bool, an integer or {', '.join(_FLOATS)}"
        )
    if any(schema.fill):
        raise InvalidError(f"the fill value of a sparse array is 0, not {schema.fill_value}")
    keyed = interleave is not None or (rank > 2 and not arranged and layout == "fragments")
    if keyed and encoding in ("auto", "size", "products"):
        encoding = "alto"
    if encoding in DENSE_NAMES and layout in ("fragments", "btree"):
        raise InvalidError(
            f"encoding={encoding!r} is for dense tiles; choose auto or one of {', '.join(SPARSE_NAMES)}"
        )
    if encoding in _FOR_MATRICES and (rank != 2 or layout in ("btree", "labtree")):
        raise InvalidError(f"encoding={encoding!r} is for matrices in the fragments or atmatrix layout")
    if interleave is not None and encoding != "alto":
        raise InvalidError(f"interleave= is for encoding='alto', not {encoding!r}")
    bits: tuple[int, ...] = ()
    if encoding in _KEYED:
        if layout != "fragments" or arranged:
            raise InvalidError(
                f"encoding={encoding!r} orders the cells itself, so it needs the fragments layout, "
                "without tile=, order= or tile_order="
            )
        if interleave is not None:
            bits = extended(check_interleave(interleave, rank), widths(schema.shape))
        else:
            bits = (alto_pattern if encoding == "alto" else hicoo_pattern)(schema.shape)
        bits = bits or (rank - 1,)  # an array of one cell may grow
    return replace(schema, sparse=True, encoding=encoding, bits=bits)


def check_interleave(pattern: Iterable[int], rank: int) -> tuple[int, ...]:
    try:
        bits = tuple(map(operator.index, pattern))
    except TypeError:
        raise UnsupportedError(f"interleave must be a sequence of axes, not {pattern!r:.200}") from None
    if not all(0 <= axis < rank and bits.count(axis) <= _AXIS_BITS for axis in set(bits)):
        raise InvalidError(
            f"interleave names an axis from 0 to {rank - 1} for each key bit, and each at most {_AXIS_BITS} times, "
            f"not {bits!r:.200}"
        )
    return bits
