"""MATLAB's cells and structs as named arrays, whichever kind of file they come from."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from arraystore.formats.incoming import Member
from arraystore.runtime.errors import Error, UnsupportedError

MAX_DEPTH = 32
DTYPES = {
    "double": "float64",
    "single": "float32",
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    "logical": "bool",
}

Leaf = Callable[[str, str], Member]
"""Opens an array, given its name and a label for errors."""


@dataclass(frozen=True)
class Container:
    """A struct array or, with the one field "", a cell array. Each field has its values in MATLAB's order."""

    shape: tuple[int, ...]
    fields: Mapping[str, list["Value"]]


Value = Container | Leaf | np.ndarray  # the last is the rows of a char array, as texts


def refused(why: str, kind: type[Error] = UnsupportedError) -> Leaf:
    def refuse(name: str, label: str) -> Member:
        raise kind(f"{label} {why}")

    return refuse


def of_class(kind: str) -> Leaf:
    return refused(
        f"has the MATLAB class {kind!r}, which only MATLAB can read; make it a struct or an array there"
    )


def in_memory(values: np.ndarray) -> Leaf:
    return lambda name, _: Member(name, values, values.nbytes, beside=values.dtype.kind in "TU")


def leaves(name: str, value: Value) -> Iterator[tuple[str, Leaf]]:
    """Each array in a value. An empty container gives an empty array, so that its name is not lost."""
    if not isinstance(value, Container):
        yield name, in_memory(value) if isinstance(value, np.ndarray) else value
        return
    shape = value.shape
    if not value.fields:
        yield name, in_memory(np.empty((*shape, 0)))
    for field, items in value.fields.items():
        suffix, is_single = f"/{field}" if field else "", bool(field) and len(items) == 1
        lines = [each for each in items if isinstance(each, np.ndarray) and each.size <= 1]
        if len(lines) == len(items) and not is_single:
            texts = np.array([each.item() if each.size else "" for each in lines], "T")
            yield name + suffix, in_memory(texts.reshape(shape, order="F"))
            continue
        for place, item in enumerate(items):
            index = (place,) if math.prod(shape) in shape else np.unravel_index(place, shape, "F")
            yield from leaves(name + "".join(f"/{i}" for i in index if not is_single) + suffix, item)
