"""Reading an array's axis names, labels and categories.

Axis names lie in an attribute. An axis's labels are an owned array, except that a short list of texts for the columns
lies in an attribute too. The categories of all columns are one text array, beside one that has the column of each.
"""

from typing import cast

import numpy as np

from arraystore.model.conventions import column_names, dimension_keys
from arraystore.model.owned import CATEGORIES, CODED, labels_role
from arraystore.read.snapshot import Snapshot

Dims = tuple[str | None, ...]


def dims_of(snapshot: Snapshot) -> Dims:
    attrs, rank = snapshot.attrs, len(snapshot.shape)
    return tuple(cast(list, attrs[keys[0]])) if (keys := dimension_keys(attrs, rank)) else (None,) * rank


def labels_of(snapshot: Snapshot, axis: int) -> Snapshot | np.ndarray | None:
    if axis == 1 and (names := column_names(snapshot.attrs, snapshot.shape)):
        are_numbers = set(map(type, names)) in ({int}, {float})
        found = np.array(names) if are_numbers else None
        return np.array(list(map(str, names)), "T") if found is None or found.dtype == object else found
    return snapshot.owned.get(labels_role(axis))


def categories_of(snapshot: Snapshot) -> dict[int, np.ndarray]:
    """By the column's index. Each column's first entry only marks it as coded, since it may have no texts yet."""
    if CODED not in snapshot.owned:
        return {}
    texts, columns = snapshot.owned[CATEGORIES][...], snapshot.owned[CODED][...]
    order = columns.argsort(kind="stable")
    found, starts = np.unique(columns[order], return_index=True)
    return {int(c): texts[places[1:]] for c, places in zip(found, np.split(order, starts[1:]), strict=True)}
