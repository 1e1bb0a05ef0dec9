"""Putting the paths under a real folder on a simulator, so that the same calls run on either."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from arraystore.formats import importer
from arraystore.runtime.errors import StorageError
from arraystore.storage.disk import local
from arraystore.storage.disk.files import Files, Handle
from tools.prove.simulator import Simulator


@contextmanager
def mounted(machine: Simulator, folder: Path) -> Iterator[None]:
    """Stores under `folder` are on `machine`, whose root it is. Other files, such as sources, stay real."""

    def files_at(path: str | Path) -> "_Within":
        return _Within(machine, str(path), "/".join(Path(path).relative_to(folder).parts))

    @contextmanager
    def staging_folder(target: Path, activity: str) -> Iterator[Path]:
        """Without the real one's lock file, which only tells other processes that it is in use."""
        staging = folder / f"{target.name}.{activity}-{os.urandom(4).hex()}"
        machine.add_folder(staging.name)
        try:
            yield staging
        finally:
            _remove_tree(machine, staging.name)

    with ExitStack() as stack:
        for module, name, value in [
            (local, "LocalFiles", files_at),
            (importer, "LocalFiles", files_at),
            (importer, "staging_folder", staging_folder),
            (importer, "keep_private", lambda *paths: None),
        ]:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def _remove_tree(files: Files, path: str) -> None:
    with suppress(StorageError):
        for name in files.names(path):
            _remove_tree(files, f"{path}/{name}")
        if files.exists(path):
            files.remove(path)


class _Within:
    """The `Files` of one folder of a simulator."""

    remote = False

    def __init__(self, machine: Simulator, location: str, folder: str) -> None:
        self.location = self.address = location
        self._machine, self._prefix = machine, f"{folder}/"

    def __getattr__(self, call: str) -> Any:
        method, prefix = getattr(self._machine, call), self._prefix

        def within(path: str, *others: Any, **named: Any) -> Any:
            if call in ("link", "rename"):
                others = ((prefix + others[0]).strip("/"),)
            result = method((prefix + path).strip("/"), *others, **named)
            return _Handle(result, prefix) if call == "open" else result

        found = self.__dict__[call] = method if call == "free_bytes" else within
        return found


class _Handle:
    def __init__(self, handle: Handle, prefix: str) -> None:
        self._handle = handle
        self.is_at = lambda path: handle.is_at(prefix + path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)
