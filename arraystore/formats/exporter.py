"""`export_file`: arrays of one version become a file or folder of another format.

Invariants:
1. The format's library writes only inside a staging folder.
2. The target changes only after everything staged has been synced.
3. A folder is replaced only if all that it holds belongs to the format.
"""

import ctypes
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from arraystore.engine.sources.feeds import Feed
from arraystore.engine.sources.source import Source
from arraystore.face.array import Array
from arraystore.face.expression import Expression
from arraystore.face.store import DEFAULT_NAME, Store
from arraystore.formats.incoming import pick_members
from arraystore.formats.options import ExportFormat, ExportOptions
from arraystore.formats.outgoing import Export, Outgoing, batches_of
from arraystore.formats.registry import FORMATS, Format, check_options, find_format, load, local_path
from arraystore.formats.single_cell import signs
from arraystore.formats.work_folder import NEW, OLD, keep_private, remove_abandoned, staging_folder
from arraystore.model.conventions import COLUMNS, XARRAY
from arraystore.ops import operands
from arraystore.ops.expressions import names
from arraystore.read.sparse.results import check_dense
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import ExistsError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.runtime.warning import warn
from arraystore.storage.disk.files import TakenError
from arraystore.storage.disk.local import LocalFiles

_AT_FDCWD, _EXCHANGE = -100, 2  # Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP are the same number


def export_file(
    source: Array | Expression | Store,
    path: str | os.PathLike[str],
    *,
    members: str | Sequence[str] | None = None,
    format: ExportFormat | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ExportOptions],
) -> None:
    """Stream an array, an expression, or the arrays of a store, into a file or folder of another format.

    The target appears whole and synced, or not at all. It is as private as the store, and as what it replaces.

    Parameters
    ----------
    source
        An `Array`; a `Store`, which becomes a group; or an expression, which is named "data" and has no attributes.
    path
        A local path.
    members
        The arrays to take from a store. By default, all.
    format
        "npy", "npz", "zarr", "netcdf", "hdf5", "tiledb", "lmdb", "csv", "tsv", "txt", "parquet",
        "mtx", "libsvm", "tns", "safetensors", "h5ad" or "anndata_zarr". By default, the suffix decides.
    overwrite
        Replace an existing file, or a folder that holds only this format. Otherwise it is an error.
    progress
        Called with the raw bytes done and their total.
    **options
        `chunks`, a shape, for Zarr, HDF5 and TileDB; `zarr_format`, 2 or 3; `netcdf_format`, 3 or 4;
        `sparse_format`, "csr" or "coo", for `.npz`; `base`, 0 or 1, for LIBSVM; `header` for `.tns`, CSV and TSV;
        `delimiter` for the last two; `row_lists` for Parquet.
    """
    job, overwrite = Job.begin(progress), check_flag(overwrite, "overwrite")
    chosen, wanted = find_format(local_path(path), format), [members] if isinstance(members, str) else members
    if format is None and chosen.name == "zarr" and isinstance(source, Store) and signs.is_annotated(source):
        chosen = FORMATS["anndata_zarr"]
    is_annotated = chosen.library == "anndata"
    arrays = {} if is_annotated and isinstance(source, Store) else _arrays(source, wanted)
    check_options(chosen, options, chosen.write_options)
    target = Path(os.path.realpath(path))
    remove_abandoned(target)
    _check_target(target, chosen, overwrite)

    module, table, annotations = load(chosen, writing=True), None, dict[str, object]()
    if is_annotated:
        from arraystore.formats.single_cell import stored

        arrays, annotations = stored.exported(source, wanted)
    if chosen.extra == "tables":
        from arraystore.formats.tables.stored import exported

        arrays, table = exported(arrays, job, is_all=members is None)
    notes = source.attrs.get(XARRAY, ()) if isinstance(source, Store) and chosen.name == "zarr" else ()
    by_xarray = chosen.name == "netcdf" or all(name in notes for name in arrays)
    if not (table or by_xarray):
        _check_names(arrays, chosen.name, is_annotated)
    texts = [name for name, x in arrays.items() if by_xarray and x.dtype.kind == "T"]
    sources = {name: operands.source(x, "export_file") for name, x in arrays.items() if name not in texts}
    stays_sparse = len(arrays) <= chosen.sparse
    for name, x in sources.items():
        if x.sparse and not stays_sparse:
            others = ", ".join(format.name for format in FORMATS.values() if format.sparse)
            remedy = f"export it alone to a sparse format ({others}), or first copy it with save(path, x, sparse=False)"
            check_dense(x.shape, x.dtype, f"the export of sparse array {name!r}", remedy)
    counts = [_count_entries(x) if isinstance(x, Feed) and stays_sparse else None for x in sources.values()]
    total = sum(map(_raw_bytes, sources.values(), counts))
    advance = (lambda _: None) if table else job.counter(total)
    with staging_folder(target, "exporting") as staging:
        outgoing = [
            Outgoing(name, x, _attrs(arrays[name]), job, str(staging), advance, count)
            for (name, x), count in zip(sources.items(), counts, strict=True)
        ]
        is_group = isinstance(source, Store)
        export = Export(
            outgoing,
            _attrs(source) if is_group else {},
            is_group,
            chosen.name,
            Path(path).name,
            table,
            arrays if by_xarray else {},
            annotations,
        )
        module.write(staging / NEW, export, **options)
        for x in sources.values():
            x.check()
        advance(total)
        stores = {Path(each.layout.blocks.files.location) for x in sources.values() for each in x.snapshots}
        stores |= {Path(source.path)} if isinstance(source, Array | Store) else set()
        keep_private(staging / NEW, *stores, target)
        _sync_tree(staging)
        _check_target(target, chosen, overwrite)  # again, as an export can take hours
        _publish(staging, target, overwrite)


def _arrays(source: object, members: Sequence[str] | None) -> dict[str, Array | Expression]:
    if isinstance(source, Store):
        return {name: source[name] for name in pick_members(source.path, list(source), members)}
    if not isinstance(source, Array | Expression):
        raise UnsupportedError(
            f"export_file takes an Array or a Store, or an expression, not {type(source).__name__}; "
            "open one with arraystore.open or arraystore.Store"
        )
    if members is not None:
        raise UnsupportedError("members picks arrays from a Store, and cannot be used with one Array")
    return {source.name if isinstance(source, Array) else DEFAULT_NAME: source}


def _check_names(arrays: Mapping[str, Array | Expression], format: str, is_annotated: bool) -> None:
    """For a format without labels or categories. Values are whole without labels, but codes mean nothing alone."""
    for name, x in arrays.items():
        if isinstance(x, Array) and not x._schema.owns:
            continue
        node = x.lazy()._cells._node
        if names.categories_of(node):
            raise UnsupportedError(
                f"{format} cannot hold the categories of array {name!r}; export it to Parquet or CSV, "
                "or export its bare codes as x.lazy() + 0"
            )
        for axis, dim in enumerate(x.dims):
            # The labels may go along as an attribute, or as the array that is named after their axis.
            is_kept = dim in arrays or (axis == 1 and isinstance(x, Array) and COLUMNS in x.attrs)
            is_kept |= is_annotated and (name == "X" or dim in ("obs", "var", "raw_var"))  # or as names
            if not is_kept and names.labels_of(node, axis):
                warn(f"{format} has no labels, so those of axis {axis} of array {name!r} are left out")


def _attrs(x: Array | Expression | Store) -> Mapping[str, object]:
    return x.attrs.asdict() if isinstance(x, Array | Store) else {}


def _count_entries(feed: Feed) -> int:
    return sum(len(cells.entries()) for cells in batches_of(feed).batches())


def _raw_bytes(x: Source, nnz: int | None) -> int:
    item = x.dtype.itemsize
    return math.prod(x.shape) * item if nnz is None else nnz * (8 * len(x.shape) + item)


def _check_target(target: Path, format: Format, overwrite: bool) -> None:
    if not target.exists():
        return
    if is_folder := format.markers and target.suffix.lower() != ".zip":
        replaceable = target.is_dir() and (
            not any(target.iterdir()) or load(format, writing=True).owns(target)
        )
    else:
        replaceable = target.is_file()
    if not replaceable:
        kind = f"a folder of only {format.name} data" if is_folder else "a file"
        raise ExistsError(f"{target} exists and is not {kind}, so it is never replaced; choose another path")
    if not overwrite:
        raise ExistsError(
            f"{target} exists; choose another path, or replace it with overwrite=True (--overwrite)"
        )


def _sync_tree(root: Path) -> None:
    files = LocalFiles(root)
    for folder, _, inside in os.walk(root, topdown=False):
        for name in (*inside, ""):
            files.sync_folder(os.path.relpath(os.path.join(folder, name), root))  # it syncs a file as well


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step. False if nothing was done, as on NFS, which has no such step."""
    libc, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(libc, "renameat2"):
        return not libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _EXCHANGE)
    return hasattr(libc, "renamex_np") and not libc.renamex_np(first, second, _EXCHANGE)


def _publish(staging: Path, target: Path, overwrite: bool) -> None:
    parent = LocalFiles(target.parent)
    parent.make_folder("")
    new, old = (os.path.relpath(staging / name, target.parent) for name in (NEW, OLD))
    try:
        if not (staging / NEW).is_dir():
            (parent.rename if overwrite else parent.link)(new, target.name)
        elif not (overwrite and target.exists()):
            parent.rename(new, target.name)
        elif not _exchange(staging / NEW, target):
            parent.rename(target.name, old)  # it goes back if the next step is never taken
            parent.rename(new, target.name)
    except TakenError:
        raise ExistsError(f"{target} was created during the export; choose another path") from None
    parent.sync_folder("")
