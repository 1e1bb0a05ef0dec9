"""`import_file`: the arrays of a file become one commit of a store."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast

from arraystore.face.collections import handler
from arraystore.face.store import Store
from arraystore.formats.incoming import Contents, Import, Member
from arraystore.formats.options import ImportFormat, ImportOptions
from arraystore.formats.registry import FORMATS, check_options, find_format, load, local_path
from arraystore.formats.work_folder import NEW, keep_private, nearest_folder, remove_abandoned, staging_folder
from arraystore.model.dtypes import check_dtype
from arraystore.model.values import Shaped
from arraystore.read.indexing.assigned import fill_bytes
from arraystore.runtime.errors import ExistsError, InvalidError, StorageError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.runtime.warning import warn
from arraystore.storage.disk.files import Files, TakenError
from arraystore.storage.disk.local import LocalFiles, Location, files_at, scratch_folder
from arraystore.storage.history.pins import hold
from arraystore.storage.history.versions import ok_path, version_path
from arraystore.storage.history.withdrawal import withdrawn_on_failure
from arraystore.write.save_options import ArrayOptions

if TYPE_CHECKING:
    from arraystore.formats.tables.table import Table

_READ_OPTIONS = {option for each in FORMATS.values() for option in each.read_options} - {"dtype"}
_FOR_ANY_ARRAY = ("overwrite", "keep", "codec")


def import_file(
    source: str | os.PathLike[str],
    path: Location,
    *,
    name: str | None = None,
    members: str | Sequence[str] | None = None,
    format: ImportFormat | None = None,
    progress: Progress | None = None,
    **options: Unpack[ImportOptions],
) -> Store:
    """Stream the arrays of a file into a new or existing store, as one commit.

    A failure leaves an existing store as it was, and creates no new one, or in a bucket an empty one.

    Parameters
    ----------
    source
        A local file, or a Zarr, TileDB, LMDB, Parquet or 10x folder. Pickled data is never loaded.
    path
        The store: a folder, or a place in a bucket.
    name
        The name for the array, when exactly one is imported. By default a member keeps its name,
        and an array without one is called "data".
    members
        The arrays to take from a file that holds several. By default, all.
    format
        "npy", "npz", "zarr", "netcdf", "hdf5", "tiledb", "lmdb", "csv", "tsv", "txt", "parquet",
        "mtx", "libsvm", "tns", "h5ad", "anndata_zarr", "10x", "safetensors" or "mat".
        By default, the suffix or the contents decide.
    progress
        Called with the raw bytes done and their total.
    **options
        Options of `save`, applied to every array. For an LMDB database that another program wrote, `dtype`
        and `row_shape` say what its values are, and `key_order` ("bytes", "decimal" or "little") how its keys count.
        `base` (0 or 1) is the first index in LIBSVM and `.tns`; `width` and `shape` give their sizes. `layer` picks
        a layer of an AnnData, and `genome` one of a 10x file.
        `decode=False` keeps the codes of variables that are packed or masked
        by the CF conventions. Tables take `columns`, and delimited text also `text`, `header`, `delimiter`,
        `decimal`, `skip_rows`, `missing`, `empty_rows` and `text_encoding`.

    Returns
    -------
    Store
        The store, open for writing.
    """
    source, files, job = local_path(source), files_at(path), Job.begin(progress)
    source.stat()  # a missing file is reported as missing, whatever its suffix
    wanted = [members] if isinstance(members, str) else members
    chosen = find_format(source, format, look_inside=True)
    saving = dict(options)
    reading = {key: saving.pop(key) for key in _READ_OPTIONS & saving.keys()}
    check_options(chosen, reading, chosen.read_options)
    if "dtype" in saving and "dtype" in chosen.read_options:
        reading["dtype"] = saving["dtype"]
    size, used = source.stat().st_size, 0

    def scanned(done: int) -> None:
        """A first pass over the file counts for half of its bytes. Saving gets what is left."""
        nonlocal used
        used = min(done, size) // 2
        if progress is not None:
            progress(used, size)

    with ExitStack() as held:
        request = Import(
            source, chosen.name, wanted, job, _scratch(files), scanned, held, is_named=name is not None
        )
        contents = load(chosen).read(request, **reading)
        if name is not None:
            if len(contents.members) != 1:
                names = ", ".join(repr(member.name) for member in contents.members)
                raise InvalidError(
                    f"one name cannot serve the arrays {names} of {source}; pick one with members= (--member)"
                )
            contents = replace(contents, members=[replace(contents.members[0], name=name)])
        told = _part_of(progress, used, size - used, size) if chosen.scans else progress
        return import_contents(contents, source, files, told, saving)


def open_table(
    source: str | os.PathLike[str], store: Store, held: ExitStack, texts: Sequence[str]
) -> "Table":
    """The table in a file, which can be read until `held` is closed."""
    (source := local_path(source)).stat()
    chosen = find_format(source, None, look_inside=True)
    if chosen.extra != "tables":
        raise UnsupportedError(f"{source} is not a table but {chosen.name}; use import_file")
    scratch = _scratch(store._session.repo.files)
    request = Import(source, chosen.name, None, Job.begin(None), scratch, lambda _: None, held, texts)
    return replace(cast("Table", load(chosen).read(request).members[0].data), shape=None)


def import_contents(
    contents: Contents, source: Path, path: Location, progress: Progress | None, options: dict[str, object]
) -> Store:
    """Add arrays and attributes to a new or existing store in one commit, and open it.

    A new store is as private as `source`, where they come from.
    """
    files = files_at(path)
    with _destination(files, source) as target, _opened(target) as store, store.transaction():
        attrs = dict(contents.attrs)
        for key, value in contents.attrs.items():
            if store.attrs.get(key, value) != value and not options.get("overwrite"):
                warn(f"{files.location} already has an attribute {key!r}, which keeps its value")
                del attrs[key]
        store.attrs.update(attrs)
        if options.get("overwrite") and contents.clear:
            contents.clear(store)
        taken = [key for key in contents.nested if key in handler("nested").keys(store)]
        if taken and not options.get("overwrite"):
            raise ExistsError(f"{files.location} already has {taken[0]!r}; give overwrite=True (--overwrite)")
        save_all(store, contents.members, progress, options)
        if contents.nested:
            store.update(contents.nested)
    return Store(files, mode="r+")


def save_all(
    store: Store, arrays: list[Member], progress: Progress | None, options: dict[str, object]
) -> None:
    total = sum(member.raw_bytes for member in arrays)
    before = 0
    for member in arrays:
        part = _part_of(progress, before, member.raw_bytes, total)
        store.save(
            member.name, member.data, progress=part, **cast(ArrayOptions, _options_for(member, options))
        )
        before += member.raw_bytes


def _options_for(member: Member, given: dict[str, object]) -> dict[str, object]:
    if member.beside:
        given = {key: value for key, value in given.items() if key in _FOR_ANY_ARRAY}
    options = {**member.options, **given}
    if member.attrs and isinstance(added := given.get("attrs") or {}, Mapping):
        options["attrs"] = {**member.attrs, **added}
    if member.fill_value is not None and "fill_value" not in given:
        try:
            fill_bytes(
                member.fill_value, check_dtype(options.get("dtype") or cast(Shaped, member.data).dtype)
            )
            options["fill_value"] = member.fill_value
        except InvalidError:
            warn(
                f"the fill value {member.fill_value} of {member.name!r} does not fit the new dtype, and becomes 0"
            )
    return options


def _scratch(files: Files) -> str:
    """Scratch space is taken from the store's disk: the system's temporary folder may be in memory."""
    return str(nearest_folder(Path(scratch_folder(files.location))))


def _part_of(progress: Progress | None, before: int, share: int, total: int) -> Progress | None:
    """Report one step's progress, in whatever unit it comes, as a `share` of the `total` bytes."""
    return progress and (
        lambda done, steps: progress(before + (share * done // steps if steps else share), total)
    )


@contextmanager
def _opened(target: Location) -> Iterator[Store]:
    with Store(target, mode="a") as store:
        try:
            yield store
        except BaseException:
            store._session.head.pin.release()  # the traceback would keep it, and so an empty store
            raise


@contextmanager
def _destination(files: Files, source: Path) -> Iterator[Location]:
    """Where to write. A new store is built under another name, and moved to `path` once it is whole.

    A bucket has no rename, so there a failure may leave an empty store.
    """
    path = Path(files.location)
    if not files.remote:
        remove_abandoned(path)
    if files.remote or files.exists(""):
        with withdrawn_on_failure(files):  # it may be an empty folder
            yield files
        return
    with staging_folder(path, "importing") as staging:
        yield staging / NEW
        keep_private(staging / NEW, source)
        _publish(staging / NEW, path)


def _publish(staged: Path, path: Path) -> None:
    parent = LocalFiles(path.parent)
    parent.make_folder("")
    # Without its `.ok`, whoever uses the version first makes the move durable, should this process die.
    store = LocalFiles(staged)
    pin = hold(store, version_path(1))
    store.remove(ok_path(1))
    try:
        parent.rename(os.path.relpath(staged, path.parent), path.name)
    except TakenError:
        raise ExistsError(f"{path} was created during the import; import again to add to it") from None
    parent.sync_folder("")
    if pin is not None:
        with closing(pin), suppress(StorageError):
            LocalFiles(path).note(ok_path(1), b"")
