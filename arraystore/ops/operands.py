"""Where the public operators meet stored arrays. This room lies below `Array`, so it knows them by their methods."""

from typing import Any

import numpy as np

from arraystore.engine.snapshot import Snapshot
from arraystore.errors import UnsupportedError


def is_stored(value: Any) -> bool:
    return isinstance(value, Snapshot) or hasattr(value, "_save_like")


def view(x: Any, operator: str) -> Snapshot:
    """A stored array as this thread sees it now."""
    if not is_stored(x):
        raise UnsupportedError(
            f"{operator} takes a stored array, not {type(x).__name__}; store it with arraystore.save first"
        )
    return x if isinstance(x, Snapshot) else x._view()


def dense_rows(x: Snapshot | np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
    """Rows of labels or targets as a NumPy array, however they are stored."""
    if isinstance(x, np.ndarray) or not x.schema.sparse:
        return x[rows]
    return x.read([range(x.shape[0])[rows] if isinstance(rows, slice) else rows, *map(range, x.shape[1:])])


def save(like: Any, out: Any, data: Any, options: dict[str, Any]) -> Any:
    """`arraystore.save(out, data, **options)`, reached through any stored array."""
    return like._save_like(out, data, options)
