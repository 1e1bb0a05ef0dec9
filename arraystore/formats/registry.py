"""The formats, and how one is chosen.

A format's module is imported on first use, so it may depend on a slow or optional library.
"""

import importlib
import math
import os
import re
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Protocol

from arraystore.formats.incoming import Contents, Import, check_readable
from arraystore.formats.options import TextOptions
from arraystore.formats.outgoing import Export
from arraystore.formats.single_cell import signs
from arraystore.formats.text import opening_of
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.exports import optional_import


@dataclass(frozen=True)
class Format:
    name: str
    module: str  # which has `read`, and `write` unless there is a `writer`
    suffixes: tuple[str, ...]
    _: KW_ONLY
    writer: str | None = None
    library: str | None = None  # installed by `extra`
    markers: tuple[str, ...] = ()  # for a format that is a folder: entries, one of which it always has
    read_options: tuple[str, ...] = ()
    write_options: tuple[str, ...] = ()
    extra: str | None = None  # if it is not the format's name
    sparse: float = 0  # an export of up to this many arrays keeps them sparse
    scans: bool = False  # `read` may go through the file first, so progress is in bytes of the file
    opening: bytes | None = None  # a pattern for the start of a file whose suffix says nothing


def _packed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + packing for suffix in suffixes for packing in ("", ".gz", ".bz2"))


def _delimited(name: str) -> Format:
    return Format(
        name, "delimited.reader", _packed(f".{name}"), writer="delimited.writer", library="pyarrow", extra="tables",
        read_options=("dtype", *TextOptions.__annotations__), write_options=("header", "delimiter"), scans=True,
    )  # fmt: skip


def _annotated(
    name: str, suffixes: tuple[str, ...], options: tuple[str, ...], markers: tuple[str, ...] = ()
) -> Format:
    return Format(
        name, "single_cell.reader", suffixes, writer="single_cell.writer", library="anndata", extra="anndata",
        markers=markers, read_options=("layer",), write_options=("chunks", *options), sparse=math.inf,
    )  # fmt: skip


FORMATS = {
    format.name: format
    for format in (
        Format("npy", "binary.npy", (".npy",)),
        Format("npz", "binary.npz", (".npz",), write_options=("sparse_format",), sparse=1),
        Format(
            "zarr", "chunked.zarr", (".zarr", ".zarr.zip"), library="zarr", markers=("zarr.json", ".zarray", ".zgroup"),
            opening=rb"(?s)PK\x03\x04.*?(zarr\.json|\.z(group|array|attrs|metadata))",
            read_options=("decode",), write_options=("chunks", "zarr_format"),
        ),
        Format(
            "netcdf", "chunked.netcdf_files", (".nc", ".nc4"), library="netCDF4", opening=rb"CDF[\x01\x02\x05]",
            read_options=("decode",), write_options=("netcdf_format",),
        ),
        Format(
            "hdf5", "chunked.hdf5", (".h5", ".hdf5", ".hdf"), library="h5py", opening=rb"\x89HDF|MATLAB 7\.",
            read_options=("decode",), write_options=("chunks",),
        ),
        Format(
            "tiledb", "chunked.tiledb", (".tiledb", ".tdb"), library="tiledb",
            markers=("__schema", "__array_schema.tdb", "__group"), write_options=("chunks",), sparse=math.inf,
        ),
        Format(
            "lmdb", "binary.lmdb", (".lmdb", ".mdb"), library="lmdb", markers=("data.mdb",),
            read_options=("dtype", "row_shape", "key_order"),
        ),
        _delimited("csv"),
        _delimited("tsv"),
        _delimited("txt"),
        Format(
            "parquet", "columnar.parquet", (".parquet", ".pq"), writer="columnar.writer",
            library="pyarrow", extra="tables", read_options=("dtype", "columns"), write_options=("row_lists",),
            opening=b"PAR1",
        ),
        Format(
            "mtx", "lines.mtx", _packed(".mtx", ".mm"), opening=rb"(?i)%%?MatrixMarket", sparse=math.inf, scans=True
        ),
        Format(
            "libsvm", "lines.libsvm", _packed(".libsvm", ".svm", ".svmlight"),
            opening=rb"(?:#.*\n\s*|[-+.,\deE]+\s+)*+(?:qid|\d+):[-+.\deE]+\s",
            read_options=("base", "width"), write_options=("base",), sparse=math.inf, scans=True,
        ),
        Format(
            "tns", "lines.tns", _packed(".tns"), opening=rb"sptensor\s",
            read_options=("base", "shape", "dtype"), write_options=("header",), sparse=math.inf, scans=True,
        ),
        Format("safetensors", "binary.safetensors", (".safetensors",), library="safetensors"),
        Format("mat", "binary.mat", (".mat",), opening=rb"MATLAB 5\.0"),
        _annotated("h5ad", (".h5ad",), ()),
        _annotated("anndata_zarr", (), ("zarr_format",), ("zarr.json", ".zgroup")),
        Format("10x", "single_cell.tenx", (), library="anndata", extra="anndata", read_options=("genome",)),
    )
}  # fmt: skip


class Module(Protocol):
    def read(self, request: Import, **options: object) -> Contents:
        """Open the wanted arrays without loading them."""

    def write(self, target: Path, export: Export, **options: object) -> None:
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
    if not found and look_inside and path.is_dir() and any(path.rglob("*.parquet")):
        found = [FORMATS["parquet"]]
    if found in ([], [FORMATS["txt"]]) and look_inside and path.is_file():
        start = opening_of(path)
        found = [f for f in FORMATS.values() if f.opening and re.match(f.opening, start)] or found
    if look_inside and (inner := signs.format_of(path, found[0].name if found else None)):
        return FORMATS[inner]
    if not found and look_inside:
        check_readable(path)
    if not found:
        raise UnsupportedError(
            f"cannot tell the format of {path} from its suffix; "
            f"if it is one of {known}, say which with format= (--format)"
        )
    return found[0]


def load(format: Format, *, writing: bool = False) -> Module:
    need = f"the {format.name} format needs the {format.library} package"
    with optional_import(need, format.extra or format.name, format.library or "", UnsupportedError):
        return importlib.import_module(f"arraystore.formats.{(writing and format.writer) or format.module}")


def check_options(format: Format, given: Collection[str], allowed: Collection[str]) -> None:
    for option in given:
        if option not in allowed:
            others = f"; it takes {', '.join(allowed)}" if allowed else ""
            raise UnsupportedError(
                f"the option {option!r} does not apply to the {format.name} format{others}"
            )
