"""Getting whole batches through PyTorch's default collate function.

It would stack a batch row by row, and it refuses sparse tensors. But it first looks up the type of a batch's
first item in `default_collate_fn_map`, which PyTorch documents as the place to extend it. So rows and ready
batches have types of their own, which otherwise act as the tensors, tuples and dicts that they are.
"""

from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from arraystore.integrations.torch.tensors import to_tensors
from arraystore.runtime.errors import InvalidError


class _Marked(torch.Tensor):
    # As for Parameter, operations give plain tensors, at no extra cost.
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        # Only plain tensors leave a worker through shared memory.
        return torch.as_tensor, (self.detach(),)

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        return self.detach().clone()


class RowTensor(_Marked):
    pass


class RowTuple(tuple):
    pass


class RowDict(dict):
    pass


class BatchTensor(_Marked):
    pass


class BatchTuple(tuple):
    pass


class BatchDict(dict):
    pass


_ROWS: tuple[type, type, type] = RowTensor, RowTuple, RowDict
_BATCHES: tuple[type, type, type] = BatchTensor, BatchTuple, BatchDict


class Rows(Sequence):
    """What `__getitems__` returns: a fetched batch, which is cut into rows only if a collate function asks."""

    def __init__(self, batch: object, count: int) -> None:
        self.batch, self.tensors, self._count = batch, to_tensors(batch), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._count)[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        row = self.row(chosen)
        # The default collate function would take a named tuple's rows one by one.
        return RowTuple(row) if hasattr(row, "_make") else row

    def row(self, index: int) -> Any:
        return _marked(to_tensors(_row(self.batch, index, self._count)), _ROWS)


class JoinedRows(Sequence):
    """The rows of several fetched batches. Row i is at `places[i]` among all of theirs, end to end."""

    def __init__(self, parts: list[Sequence], places: np.ndarray) -> None:
        self._parts, self._places = parts, places
        self._ends = np.cumsum([len(part) for part in parts])

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        place = self._places[index]
        owner = int(self._ends.searchsorted(place, "right"))
        return self._parts[owner][place - self._ends[owner] + len(self._parts[owner])]

    @property
    def tensors(self) -> object:
        """The whole batch. None unless every part has the same dense tensors, with a row for each of its rows."""
        parts, lengths = [getattr(part, "tensors", None) for part in self._parts], list(map(len, self._parts))

        def joined(alike: Sequence[Any]) -> object:
            first = alike[0]
            if all(isinstance(each, torch.Tensor) and each.layout == torch.strided for each in alike):
                if [each.shape for each in alike] == [(count, *first.shape[1:]) for count in lengths]:
                    return torch.cat(list(alike))[torch.from_numpy(self._places)]
            elif all(type(each) is tuple and len(each) == len(first) for each in alike):
                return tuple(map(joined, zip(*alike, strict=True)))
            elif all(type(each) is dict and each.keys() == first.keys() for each in alike):
                return {key: joined([each[key] for each in alike]) for key in first}
            raise LookupError

        try:
            return parts[0] if len(parts) == 1 else joined(parts)
        except LookupError:
            return None


def ready_batch(batch: object) -> object:
    """A batch as tensors, to which a `DataLoader` of default size adds no axis."""
    return _marked(to_tensors(batch), _BATCHES)


def _row(batch: Any, index: int, count: int) -> object:
    if isinstance(batch, tuple) or (isinstance(batch, list) and _lists_fields(batch, count)):
        return getattr(batch, "_make", tuple)(_row(part, index, count) for part in batch)
    if isinstance(batch, Mapping):
        return {key: _row(part, index, count) for key, part in batch.items()}
    if not isinstance(batch, list) and getattr(batch, "ndim", 0) == 0:
        return batch  # one value for the whole batch
    # SciPy finds a row of CSR quickly, but only its newest releases index COO.
    return to_tensors(batch)[index] if getattr(batch, "format", None) == "coo" else batch[index]


def _lists_fields(parts: list, count: int) -> bool:
    """A transform's list may hold a batch's arrays, as a tuple does, or else an item for each row."""
    return len(parts) != count or all(getattr(part, "shape", ())[:1] == (count,) for part in parts)


def _marked(value: object, types: tuple[type, type, type]) -> object:
    if isinstance(value, torch.Tensor):
        return torch.Tensor._make_subclass(types[0], value)
    if isinstance(value, tuple) and hasattr(value, "_make"):  # collating keeps its type and visits its fields
        return value._make(_marked(part, types) for part in value)
    if type(value) in (tuple, list):
        return types[1](value)
    return types[2](value) if type(value) is dict else value


def _plain(value: Any) -> object:
    """Tuples become lists, as they do in any `DataLoader`."""
    if isinstance(value, _Marked):
        return value.detach()
    if type(value) in (tuple, RowTuple, BatchTuple):
        return list(value)
    return dict(value) if isinstance(value, dict) else value


def _stack(rows: Sequence, *, collate_fn_map: dict) -> object:
    if rows[0].layout == torch.strided:
        return default_collate_fn_map[torch.Tensor](rows, collate_fn_map=collate_fn_map)
    stacked = torch.stack(list(rows)).coalesce()
    return stacked.to_sparse_csr() if stacked.ndim == 2 else stacked


def _collate_rows(rows: Sequence, *, collate_fn_map: dict) -> object:
    if isinstance(rows, Rows | JoinedRows) and (tensors := rows.tensors) is not None:
        return _plain(tensors)
    # Other wrappers fetch one row at a time.
    return collate([_plain(row) for row in rows], collate_fn_map=collate_fn_map | {torch.Tensor: _stack})


def _collate_batches(batches: Sequence, *, collate_fn_map: dict) -> object:
    if len(batches) > 1:
        raise InvalidError("this dataset yields whole batches; give batch_size to it, not to the DataLoader")
    return _plain(batches[0])


default_collate_fn_map.update(dict.fromkeys(_ROWS, _collate_rows) | dict.fromkeys(_BATCHES, _collate_batches))
