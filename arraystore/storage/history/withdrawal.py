"""Taking back a store that was made for a first write, after that write has failed.

1. A store is taken back only under an exclusive lock on version 0, and only if that is all it holds.
   So nobody has it open, and nothing was ever written to it.
2. It stops being a store by one rename, which is durable before anything is removed. A crash leaves
   an empty store or what a crashed creation leaves.
3. A folder is removed only if it is empty, so another process may create a store there at any moment.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from arraystore.runtime.errors import StorageError
from arraystore.storage.disk.files import Files, new_nonce
from arraystore.storage.history.pins import locked
from arraystore.storage.history.versions import HEAD, ok_path, version_path

_EMPTY_STORE = {version_path(0), ok_path(0), HEAD}


@contextmanager
def withdrawn_on_failure(files: Files) -> Iterator[None]:
    """If the block makes a store and then raises, leave none. It must have released its pins by then.

    In a bucket, on a network mount or without locks, another user of the store cannot be ruled out, and it stays.
    """
    if files.remote or files.names(""):
        yield
        return
    had_folder = files.exists("")
    try:
        yield
    except BaseException:
        with suppress(StorageError):  # the block's own error is the one to report
            if not files.exists("versions") or _remove_versions(files):
                files.remove("segments")
                if not had_folder:
                    files.remove("")
        raise


def _remove_versions(files: Files) -> bool:
    if not files.is_local("versions"):
        return False
    with locked(files, version_path(0), exclusive=True) as alone:
        found = {f"versions/{name}" for name in files.names("versions")}
        others = set(files.names("")) - {"versions", "segments"}
        if not alone or found - _EMPTY_STORE or others or files.names("segments"):
            return False
        files.sync_folder("segments")  # a segment that came back without versions would look like damage
        staging = f".create-{new_nonce():016x}"
        files.rename("versions", staging)
    files.sync_folder("")
    for name in files.names(staging):
        files.remove(f"{staging}/{name}")
    files.remove(staging)
    return True
