"""The obstore library and the threads that wait on its requests, both made anew after a fork.

1. obstore's threads do not survive a fork and it cannot start others, so a request in a child would hang.
   It offers no remedy. So a child whose parent had imported it loads a second copy of its private extension
   module, which starts its own. Nothing else uses private names, and the `s3` extra bounds the version for this.
2. A child never drops its parent's clients: they share their sockets with the parent.
"""

import errno
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from types import ModuleType
from typing import NamedTuple, TypeVar

from arraystore.runtime.errors import StorageError, UnsupportedError
from arraystore.runtime.exports import optional_import

T = TypeVar("T")

IN_FLIGHT = 32


class Library(NamedTuple):
    functions: ModuleType  # get, put and the others, each of which takes a client
    new_client: Callable[..., object]


class _Process:
    def __init__(self, parent: "_Process | None" = None) -> None:
        self.parent = parent  # invariant 2
        self.inherited = parent is not None and "obstore" in sys.modules
        self.lock = threading.RLock()
        self.library: Library | None = None
        self.clients: dict[Hashable, object] = {}
        self.executor: Executor | None = None


_process = _Process()


def _after_fork() -> None:
    global _process
    _process = _Process(_process)


os.register_at_fork(after_in_child=_after_fork)


def library() -> Library:
    process = _process
    if process.library is None:
        with process.lock:
            if process.library is None:
                process.library = _second_copy() if process.inherited else _imported()
    return process.library


def client(key: Hashable, make: Callable[[Library], object]) -> object:
    """What `make` builds from the library, once for each key: a client keeps its connections open."""
    process = _process
    if (found := process.clients.get(key)) is None:
        with process.lock:
            if (found := process.clients.get(key)) is None:
                found = process.clients[key] = make(library())
    return found


def start(task: Callable[..., T], *arguments: object) -> "Future[T]":
    """Run a request on a thread of its own."""
    process = _process
    try:
        from concurrent.futures import thread

        with process.lock:
            if process.executor is None:
                process.executor = thread.ThreadPoolExecutor(IN_FLIGHT, "arraystore-s3")
        return process.executor.submit(task, *arguments)
    except RuntimeError:  # the main thread has ended, but atexit handlers may still read and write
        done: Future[T] = Future()
    try:
        done.set_result(task(*arguments))
    except StorageError as error:
        done.set_exception(error)
    return done


def _imported() -> Library:
    with optional_import("s3:// locations need the obstore package", "s3"):
        import obstore
        from obstore.store import S3Store
    return Library(obstore, S3Store)


def _second_copy() -> Library:
    obstore = _imported().functions
    try:
        with tempfile.NamedTemporaryFile(prefix="obstore-", suffix=".so") as file:
            shutil.copyfile(obstore._obstore.__file__, file.name)
            spec = importlib.util.spec_from_file_location(f"_forked_{os.getpid()}._obstore", file.name)
            assert spec and spec.loader
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return Library(module, module._store.S3Store)
    except AttributeError:
        raise UnsupportedError(
            f"obstore {obstore.__version__} cannot be used after a fork; install the version that arraystore's "
            "s3 extra names, or start processes with 'spawn'"
        ) from None
    except (ImportError, OSError) as error:
        raise StorageError(
            errno.ENOEXEC,
            f"a forked process needs its own copy of obstore, and could not load one ({error}); "
            "set TMPDIR to a folder that allows programs, or start processes with 'spawn'",
        ) from None
