"""The formats, and how one is chosen.

A format is the module of its name in the folder of its family. It is imported on first use, so it may depend on
a slow or optional library.
"""

import importlib
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from arraystore.formats.incoming import Contents, check_readable
from arraystore.formats.outgoing import Export
from arraystore.formats.text import opening_of
from arraystore.runtime.errors import InvalidError, UnsupportedError


@dataclass(frozen=True)
class Format:
    name: str
    family: str
    suffixes: tuple[str, ...]
    library: str | None = None  # installed by `extra`
    markers: tuple[str, ...] = ()  # for a format that is a folder: entries, one of which it always has
    read_options: tuple[str, ...] = ()
    write_options: tuple[str, ...] = ()
    extra: str | None = None  # if it is not the format's name
    sparse: float = 0  # an export of up to this many arrays keeps them sparse
    scans: bool = False  # `read` may go through the file first, and tells `scanned` the bytes done
    opening: bytes | None = None  # a pattern for the start of a file whose suffix says nothing


_TEXT_READ = (
    "dtype",
    "columns",
    "header",
    "delimiter",
    "decimal",
    "skip_rows",
    "missing",
    "text_encoding",
    "empty_rows",
)
_TEXT_WRITE = ("header", "delimiter")


def _packed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + packing for suffix in suffixes for packing in ("", ".gz", ".bz2"))


FORMATS = {
    format.name: format
    for format in (
        Format("npy", "binary", (".npy",)),
        Format("npz", "binary", (".npz",), write_options=("sparse_format",), sparse=1),
        Format(
            "zarr",
            "chunked",
            (".zarr",),
            "zarr",
            ("zarr.json", ".zarray", ".zgroup"),
            ("decode",),
            ("chunks", "zarr_format"),
        ),
        Format(
            "hdf5",
            "chunked",
            (".h5", ".hdf5", ".hdf"),
            "h5py",
            (),
            ("decode",),
            ("chunks",),
            opening=rb"\x89HDF|MATLAB 7\.",
        ),
        Format(
            "tiledb",
            "chunked",
            (".tiledb", ".tdb"),
            "tiledb",
            ("__schema", "__array_schema.tdb", "__group"),
            (),
            ("chunks",),
            sparse=math.inf,
        ),
        Format(
            "lmdb", "binary", (".lmdb", ".mdb"), "lmdb", ("data.mdb",), ("dtype", "row_shape", "key_order")
        ),
        Format(
            "csv", "tables", _packed(".csv"), "pyarrow", (), _TEXT_READ, _TEXT_WRITE, "tables", scans=True
        ),
        Format(
            "tsv", "tables", _packed(".tsv"), "pyarrow", (), _TEXT_READ, _TEXT_WRITE, "tables", scans=True
        ),
        Format(
            "parquet",
            "columnar",
            (".parquet", ".pq"),
            "pyarrow",
            (),
            ("dtype", "columns"),
            ("row_lists",),
            "tables",
        ),
        Format(
            "mtx",
            "lines",
            _packed(".mtx", ".mm"),
            sparse=math.inf,
            scans=True,
            opening=rb"(?i)%%?MatrixMarket",
        ),
        Format(
            "libsvm",
            "lines",
            _packed(".libsvm", ".svm", ".svmlight"),
            read_options=("base", "width"),
            write_options=("base",),
            sparse=math.inf,
            scans=True,
            opening=rb"(?:#.*\n\s*|[-+.,\deE]+\s+)*+(?:qid|\d+):[-+.\deE]+\s",
        ),
        Format(
            "tns",
            "lines",
            _packed(".tns"),
            read_options=("base", "shape", "dtype"),
            write_options=("header",),
            sparse=math.inf,
            scans=True,
            opening=rb"sptensor\s",
        ),
        Format("h5ad", "chunked", (".h5ad",), "h5py", (), ("layer",), (), "hdf5"),
    )
}


class Module(Protocol):
    def read(
        self, source: Path, members: Sequence[str] | None, scratch: Path, **options: Any
    ) -> AbstractContextManager[Contents]:
        """Open the chosen arrays (all, if None) without loading them. Temporary files go in `scratch`."""

    def write(self, target: Path, export: Export, **options: Any) -> None:
        """Create `target`, which is in a folder of its own. The caller syncs it and cleans up."""

    def owns(self, folder: Path) -> bool:
        """Whether everything in the folder belongs to the format. Only for formats that are folders."""


def local_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path, which no library can take for a URL."""
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise InvalidError(f"{text!r} is not a path")
    if "://" in text:
        scheme = text.partition("://")[0]  # the rest may hold a password
        raise UnsupportedError(
            f"{scheme}:// is a URL; only local files and folders can be imported and exported"
        )
    return Path(text).absolute()


def find_format(path: Path, name: str | None, *, look_inside: bool = False) -> Format:
    """The format called `name`, or else the one that the suffix, a folder's entries or the file's start stands for."""
    known = ", ".join(FORMATS)
    if name is not None:
        if name not in FORMATS:
            raise UnsupportedError(f"unknown format {name!r}; the formats are {known}")
        return FORMATS[name]
    by_suffix = [format for format in FORMATS.values() if path.name.lower().endswith(format.suffixes)]
    found = by_suffix or [f for f in FORMATS.values() if any((path / entry).exists() for entry in f.markers)]
    if not found and look_inside and path.is_file():
        start = opening_of(path)
        found = [f for f in FORMATS.values() if f.opening and re.match(f.opening, start)]
        if not found:
            check_readable(path)
    if not found:
        raise UnsupportedError(
            f"cannot tell the format of {path} from its suffix; "
            f"if it is one of {known}, say which with format= (--format)"
        )
    return found[0]


def load(format: Format) -> Module:
    try:
        return importlib.import_module(f"arraystore.formats.{format.family}.{format.name}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != format.library:
            raise
        raise UnsupportedError(
            f"the {format.name} format needs the {format.library} package; "
            f"in arraystore's source folder, run: pip install '.[{format.extra or format.name}]'"
        ) from None


def check_options(format: Format, given: Mapping[str, Any], allowed: Collection[str]) -> None:
    for option in given:
        if option not in allowed:
            others = f"; it takes {', '.join(allowed)}" if allowed else ""
            raise UnsupportedError(
                f"the option {option!r} does not apply to the {format.name} format{others}"
            )
