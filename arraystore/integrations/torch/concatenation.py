"""Batched reads through PyTorch's `ConcatDataset`, which by itself asks for one row at a time.

A DataLoader and a `Subset` call `__getitems__` where a dataset has it. This module gives that method to a
`ConcatDataset`, for those in which some part is ours.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from arraystore.integrations.torch.collate import JoinedRows


def _fetch(joined: ConcatDataset, indices: Sequence[int]) -> Sequence[object]:
    rows, ends = np.array([int(index) for index in indices], np.int64), np.array(joined.cumulative_sizes)
    if not len(rows) or rows.min() < 0 or rows.max() >= ends[-1]:
        return [joined[index] for index in indices]
    owners, parts = ends.searchsorted(rows, "right"), []
    for owner in np.unique(owners).tolist():
        part, own = (
            joined.datasets[owner],
            (rows[owners == owner] - (ends[owner - 1] if owner else 0)).tolist(),
        )
        batched = getattr(part, "__getitems__", None)
        parts.append(batched(own) if batched else [part[index] for index in own])
    return JoinedRows(parts, owners.argsort(kind="stable").argsort())


def batch_concatenations_of(ours: type) -> None:
    def holds_ours(dataset: Dataset) -> bool:
        if isinstance(dataset, ConcatDataset):
            return any(map(holds_ours, dataset.datasets))
        return holds_ours(dataset.dataset) if isinstance(dataset, Subset) else isinstance(dataset, ours)

    def method(joined: ConcatDataset) -> Callable[[Sequence[int]], Sequence[object]]:
        if type(joined).__getitem__ is not ConcatDataset.__getitem__ or not holds_ours(joined):
            raise AttributeError("__getitems__")  # a subclass's own work must not be skipped
        return _fetch.__get__(joined)

    if not hasattr(ConcatDataset, "__getitems__"):
        ConcatDataset.__getitems__ = property(method)
