"""`import_file`: the arrays of a file become one commit of a store."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from arraystore.errors import ExistsError, InvalidError
from arraystore.formats.registry import Member, find_format
from arraystore.storage.files import TakenError
from arraystore.storage.local import LocalFiles
from arraystore.store import Store

Progress = Callable[[int, int], None]


def import_file(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    members: str | Sequence[str] | None = None,
    format: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Store:
    """Stream the arrays of a file into a new or existing store, as one commit.

    A failure leaves an existing store as it was, and creates no new one.

    Parameters
    ----------
    source
        An `.npy` or `.npz` file. Pickled data is never loaded.
    path
        The store.
    name
        The name for the array, when exactly one is imported. By default an `.npz` member keeps its name,
        and the array of an `.npy` file is called "data".
    members
        The arrays to take from a file that holds several. By default, all.
    format
        "npy" or "npz". By default, the suffix decides.
    progress
        Called with the raw bytes done and their total.
    **options
        Options of `save`, applied to every array.

    Returns
    -------
    Store
        The store, open for writing.
    """
    source, path = Path(source), Path(LocalFiles(path).location)
    source.stat()  # a missing file is reported as missing, whatever its suffix
    wanted = [members] if isinstance(members, str) else members
    # Scratch space is taken from the store's disk: the system's temporary folder may be in memory.
    scratch = next(folder for folder in (path, *path.parents) if folder.is_dir())
    with find_format(source, format).read(source, wanted, scratch) as arrays:
        if name is not None:
            if len(arrays) > 1:
                names = ", ".join(repr(member.name) for member in arrays)
                raise InvalidError(
                    f"one name cannot serve the arrays {names} of {source}; pick one with members= (--member)"
                )
            arrays = [replace(arrays[0], name=name)]
        with _destination(path, scratch) as target, Store(target, mode="a") as store, store.transaction():
            _save_all(store, arrays, progress, options)
    return Store(path, mode="r+")


def _save_all(store: Store, arrays: list[Member], progress: Progress | None, options: dict[str, Any]) -> None:
    total = sum(member.raw_bytes for member in arrays)
    before = 0
    for member in arrays:
        part = None if progress is None else _part_of(progress, before, member.raw_bytes, total)
        store.save(member.name, member.data, progress=part, **options)
        before += member.raw_bytes


def _part_of(progress: Progress, before: int, share: int, total: int) -> Progress:
    """Report one array's progress, in whatever unit it comes, as bytes of the whole file."""
    return lambda done, steps: progress(before + share * done // max(steps, 1), total)


@contextmanager
def _destination(path: Path, scratch: Path) -> Iterator[Path]:
    """Where to write. A new store is built under another name, and moved to `path` once it is whole.

    Removing a failed store from `path` itself could destroy what another process had put there meanwhile.
    """
    if os.path.lexists(path):
        yield path
        return
    staged = scratch / f"{path.name[:50]}.importing-{os.urandom(4).hex()}"
    try:
        yield staged
        _publish(staged, path)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _publish(staged: Path, path: Path) -> None:
    parent = LocalFiles(path.parent)
    parent.make_folder("")
    try:
        parent.rename(os.path.relpath(staged, path.parent), path.name)
    except TakenError:
        raise ExistsError(f"{path} was created during the import; import again to add to it") from None
    parent.sync_folder("")
