"""Where the public operators meet stored arrays. This room lies below `Array`, so it knows them by their methods."""

from typing import Any, NamedTuple

import numpy as np

from arraystore.read.origin import Descent, Lineage
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import UnsupportedError

_UNRELATED = Descent()
_ON_CLUSTER = ("mmchain", "gram", "group_sums", "mttkrp", "linreg_cg", "pca", "kmeans", "cp_als")


def is_stored(value: Any) -> bool:
    return isinstance(value, Snapshot) or hasattr(value, "_save_like")


def view(x: Any, operator: str, client: Any = None) -> Snapshot:
    """A stored array as this thread sees it now, on a Dask client if one is given."""
    if not is_stored(x):
        raise UnsupportedError(
            f"{operator} takes a stored array, not {type(x).__name__}; store it with arraystore.save first"
        )
    snapshot = x if isinstance(x, Snapshot) else (x if client is None else x.on(client))._view()
    if snapshot.cluster and operator not in _ON_CLUSTER:
        raise not_on_cluster(operator)
    return snapshot


def not_on_cluster(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} cannot run on a Dask client; use the array without on(), or its to_dask(). "
        f"What can: x @ v, u @ x, reductions, {', '.join(_ON_CLUSTER)}"
    )


def dense_rows(x: Snapshot | np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
    """Rows of labels or targets as a NumPy array, however they are stored."""
    if isinstance(x, np.ndarray) or not x.schema.sparse:
        return x[rows]
    return x.read([range(x.shape[0])[rows] if isinstance(rows, slice) else rows, *map(range, x.shape[1:])])


class Inputs(NamedTuple):
    """What an operator's result is made from. `handle` is any one of its stored operands."""

    handle: Any
    lineage: Lineage

    @staticmethod
    def of(handle: Any, *operands: Any, descent: Descent = _UNRELATED) -> "Inputs":
        return Inputs(handle, Lineage([x for x in operands if isinstance(x, Snapshot)], lambda _: descent))


def save(inputs: Inputs, out: Any, data: Any, options: dict[str, Any]) -> Any:
    """`arraystore.save(out, data, **options)`, reached through a stored array."""
    return inputs.handle._save_like(out, data, options, inputs.lineage)
