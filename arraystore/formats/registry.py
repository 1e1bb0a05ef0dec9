"""The formats that can be imported, and what a format's module provides."""

import importlib
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from arraystore.errors import InvalidError, NotFoundError, UnsupportedError

# Each format is the module of its name in this package. It is imported on first use, so a format
# may depend on a slow or optional library.
SUFFIXES: dict[str, tuple[str, ...]] = {
    "npy": (".npy",),
    "npz": (".npz",),
}


@dataclass(frozen=True)
class Member:
    """One array of a file. `data` is anything that `save` accepts."""

    name: str
    data: Any
    raw_bytes: int


class Format(Protocol):
    def read(
        self, source: Path, members: Sequence[str] | None, scratch: Path
    ) -> AbstractContextManager[list[Member]]:
        """Open the chosen arrays (all, if None) without loading them. Temporary files go in `scratch`."""


def find_format(source: Path, name: str | None) -> Format:
    """The format called `name`, or else the one that the file's suffix stands for."""
    known = ", ".join(SUFFIXES)
    if name is None:
        name = next((name for name, ends in SUFFIXES.items() if source.name.lower().endswith(ends)), None)
        if name is None:
            raise UnsupportedError(
                f"cannot tell the format of {source} from its suffix; "
                f"if it is one of {known}, say which with format= (--format)"
            )
    if name not in SUFFIXES:
        raise UnsupportedError(f"unknown format {name!r}; the formats are {known}")
    return importlib.import_module(f"arraystore.formats.{name}")


def pick_members(source: Path, present: Collection[str], wanted: Sequence[str] | None) -> list[str]:
    """The names to import: those wanted, once each, or else all that are present."""
    if not present:
        raise InvalidError(f"{source} holds no arrays")
    if wanted is None:
        return list(present)
    if not wanted:
        raise InvalidError("members is empty; leave it out to import every array")
    for name in wanted:
        if name not in present:
            raise NotFoundError(f"{source} has no array {name!r}; it has {', '.join(map(repr, present))}")
    return list(dict.fromkeys(wanted))
