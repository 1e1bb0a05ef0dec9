"""Which module stores each kind of collection, for `Store.update` and `Store.append`.

A handler stands above the face and works through it, so the table names it as text. It has two functions,
`update(store, collection)` and `append(store, collection, dim)`, which are called inside one transaction.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TypeVar

from arraystore.face.neighbours import is_data_array
from arraystore.runtime.errors import ConflictError, UnsupportedError
from arraystore.runtime.exports import optional_import
from arraystore.storage.history.pins import PATIENCE, attempts
from arraystore.write.sessions.session import Session

T = TypeVar("T")

_TABLES = (("pandas", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch"), ("polars", "DataFrame"))
_FILES = (("builtins", "str"), ("os", "PathLike"))

# The module of a class, its name, and its handler in `arraystore.integrations`. The first match wins.
_HANDLERS = (
    *((library, kind, "tables") for library, kind in (*_TABLES, *_FILES)),
    ("xarray", "Dataset", "xarray.writer"),
    ("xarray", "DataArray", "xarray.writer"),
    ("anndata", "AnnData", "anndata"),
    ("collections.abc", "Mapping", "nested"),  # last, since an xarray Dataset is a mapping too
)


def handler(name: str) -> ModuleType:
    with (
        optional_import("tables need the pyarrow package", "tables", "pyarrow", UnsupportedError),
        optional_import("AnnData needs the anndata package", "anndata", "anndata", UnsupportedError),
    ):
        return import_module(f"arraystore.integrations.{name}")


def is_table(data: object, *, or_file: bool = False) -> bool:
    kinds = (*_TABLES, ("arraystore.formats.tables.table", "Table"), *_FILES * or_file)
    return any(isinstance(data, getattr(sys.modules.get(library), kind, ())) for library, kind in kinds)


def saver_of(data: object) -> ModuleType | None:
    """The handler whose `save` stores this as several arrays. Without pyarrow, a frame of numbers is one matrix."""
    from arraystore.write.frames import is_matrix

    if is_data_array(data):
        return handler("xarray.writer")
    return handler("tables") if is_table(data) and not is_matrix(data) and find_spec("pyarrow") else None


def handler_of(collection: object) -> ModuleType:
    """No library is imported to find out: one that is not loaded cannot have made the collection."""
    for library, kind, name in _HANDLERS:
        if isinstance(collection, getattr(sys.modules.get(library), kind, ())):
            return handler(name)
    kinds = ", ".join(dict.fromkeys(kind for _, kind, _ in _HANDLERS))
    raise UnsupportedError(
        f"{type(collection).__name__} is not a collection that a store takes ({kinds}); "
        "put it in a dict under a name, or call save(name, data)"
    )


@contextmanager
def one_commit(session: Session, operation: str) -> Iterator[None]:
    """A transaction that history calls `operation`, or a savepoint of the one that is open."""
    outer = session.current()
    with session.transaction():
        if not outer and (txn := session.current()):
            txn.operation = operation
        yield


def append_rows(session: Session, work: Callable[[], T]) -> T:
    """An append that reads categories or texts, or grows a later axis, can be overtaken: it then runs again."""

    def once() -> T:
        with one_commit(session, "append"):
            return work()

    if session.current():
        return once()
    with suppress(ConflictError):
        return once()
    with session.repo.turn():
        for _ in attempts(PATIENCE if session.repo.files.remote else 0):  # a bucket has no turns
            with suppress(ConflictError):
                return once()
        return once()
