"""Importing on first use, so that a program pays only for the rooms that it enters.

A module names what it defers twice: in an ordinary import under `TYPE_CHECKING`, which type checkers and
import-linter read, and in a call to this module, which runs. tests/test_imports.py checks that they agree.

1. No lock is held during an import. Python's own locks order the threads, and one more could deadlock them.
2. A fork waits for other threads' first uses. The child would inherit their modules half made, and locked.
3. It waits without the lock of `logging`, whose own hook may have run first, and which many imports need.
"""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from types import ModuleType
from typing import Any

_changed = threading.Condition()
_importers: list[int] = []  # a thread's id, once for each import that it is in


class Deferred:
    """Stands for a module, and imports it when an attribute is first asked for."""

    __slots__ = ("__dict__", "_deferred_name")

    def __init__(self, name: str) -> None:
        self._deferred_name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # `copy`, `inspect` and debuggers probe for these
            raise AttributeError(attribute)
        module = _load(self._deferred_name)
        self.__dict__ = vars(module)  # shared, so later look-ups cost what the module's own do
        return getattr(module, attribute)


def exports(package: str, homes: Mapping[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package. `homes` gives the module that has, or is, each name."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = _load(homes[name])
        found = home if home.__name__ == f"{package}.{name}" else getattr(home, name)
        setattr(sys.modules[package], name, found)
        return found

    def names() -> list[str]:
        known = vars(sys.modules[package])
        return sorted({*known["__all__"], *(name for name in known if name.startswith("__"))})

    return find, names


def _load(name: str) -> ModuleType:
    with _changed:
        _importers.append(threading.get_ident())
    try:
        # Left to itself, Python locks a module before its package, while a package locks its modules after itself.
        for prefix in accumulate(name.split("."), "{}.{}".format):
            module = importlib.import_module(prefix)
        return module
    finally:
        with _changed:
            _importers.remove(threading.get_ident())
            _changed.notify_all()


def _before_fork() -> None:
    with _without_logging_lock():
        _changed.acquire()
        _changed.wait_for(lambda: set(_importers) <= {threading.get_ident()})


@contextmanager
def _without_logging_lock() -> Iterator[None]:
    """Hooks run newest first, and nothing public orders them or reaches this lock."""
    lock: Any = getattr(sys.modules.get("logging"), "_lock", None)
    if held := lock is not None and lock._is_owned():
        lock.release()
    try:
        yield
    finally:
        if held:
            lock.acquire()


def _after_fork() -> None:
    global _changed
    _changed = threading.Condition()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _changed.release(), after_in_child=_after_fork
)
