"""The writers' turn: an exclusive lock on `versions/`, which the thread that has it may take again.

It is held through a descriptor alone, so one that Ctrl-C keeps from being given back goes with the exception.
"""

import os
import threading

from arraystore.runtime.errors import StorageError
from arraystore.runtime.weak import WeakValues
from arraystore.storage.disk.files import Files, Handle
from arraystore.storage.history import pins

_held: WeakValues[tuple[str, int], "Turn"] = WeakValues()  # by store and thread
os.register_at_fork(after_in_child=_held.clear)


class Turn:
    """After a minute's wait, raises if the turn is `needed`, and otherwise goes on without it.

    One that `appends` to a log is `interrupted` if its own thread commits meanwhile, as a signal handler may.
    """

    __slots__ = ("__weakref__", "_files", "_folder", "_needed", "appends", "interrupted")

    def __init__(self, files: Files, *, needed: bool, appends: bool = False) -> None:
        self._files, self._needed = files, needed
        self.appends, self.interrupted = appends, False
        self._folder: Handle | None = None

    def __enter__(self) -> None:
        files = self._files
        if files.remote or own_turn(files):
            return
        try:
            folder = files.open("versions")
            if not folder.lock(exclusive=True) and not any(
                folder.lock(exclusive=True) for _ in pins.attempts(pins.PATIENCE)
            ):
                raise pins.busy(files, "versions")
            self._folder = folder
        except StorageError:
            if self._needed:
                raise
        _held[files.location, threading.get_ident()] = self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        key = self._files.location, threading.get_ident()
        if _held.get(key) is self:
            del _held[key]
        folder, self._folder = self._folder, None
        try:
            if folder is not None:
                folder.unlock()  # closing would not release it for a forked child
        except StorageError:
            pass


def own_turn(files: Files) -> Turn | None:
    """The turn, if this thread has it."""
    return _held.get((files.location, threading.get_ident()))
