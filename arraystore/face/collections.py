"""Which module stores each kind of collection, for `Store.update` and `Store.append`.

A handler stands above the face and works through it, so the table names it as text. It has two functions,
`update(store, collection)` and `append(store, collection, dim)`, which are called inside one transaction.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from arraystore.runtime.errors import UnsupportedError
from arraystore.write.sessions.session import Session

# The module of a class, its name, and its handler in `arraystore.integrations`. The first match wins.
_HANDLERS = (
    ("collections.abc", "Mapping", "nested"),  # last, since an xarray Dataset is a mapping too
)


def handler(name: str) -> ModuleType:
    return import_module(f"arraystore.integrations.{name}")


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
