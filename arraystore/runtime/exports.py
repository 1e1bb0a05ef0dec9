"""Imports on first use: of public names, which keeps `import arraystore` quick, and of optional libraries."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module

# These import other libraries, which may need a lock that a forking thread holds.
_OUTER_ROOMS = tuple(
    f"arraystore.{room}" for room in ("cli", "formats", "integrations", "torch", "loader", "storage.s3")
)
_FIRST_USED = "face.functions", "ops.eager", "write.statements"  # between them, they import most of the core


def exports(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package. `homes` gives the module that has, or is, each name."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = import_module(homes[name])
        found = home if home.__name__ == f"{package}.{name}" else getattr(home, name)
        setattr(sys.modules[package], name, found)
        return found

    def names() -> list[str]:
        known = vars(sys.modules[package])
        return sorted({*known["__all__"], *(name for name in known if name.startswith("__"))})

    return find, names


@contextmanager
def optional_import(
    need: str, extra: str, package: str | None = None, kind: type[Exception] = ModuleNotFoundError
) -> Iterator[None]:
    """Say which extra to install if the block misses a module: one of `package`, if that is given."""
    try:
        yield
    except ModuleNotFoundError as error:
        if package not in (None, (error.name or "").partition(".")[0]):
            raise
        message = f"{need}; in arraystore's source folder, run: pip install '.[{extra}]'"
        raise (
            ModuleNotFoundError(message, name=error.name) if kind is ModuleNotFoundError else kind(message)
        ) from None


def _finish_imports() -> None:
    """Wait for modules that other threads are importing. A forked child would get them half made, and locked."""
    if sum(not thread.name.startswith("arraystore") for thread in threading.enumerate()) > 1:
        for name in _FIRST_USED:  # or a thread could begin one of them after the wait
            import_module(f"arraystore.{name}")
    waited: set[str] = set()
    while names := {name for name in [*sys.modules] if name.startswith("arraystore.")} - waited:
        waited |= names
        for name in names:
            if not name.startswith(_OUTER_ROOMS):
                import_module(name)


os.register_at_fork(before=_finish_imports)
