"""The map-style dataset, for PyTorch's own samplers."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.utils.data
from numpy.typing import ArrayLike

from arraystore.integrations.torch.allowance import Allowance
from arraystore.integrations.torch.collate import Rows
from arraystore.integrations.torch.concatenation import batch_concatenations_of
from arraystore.integrations.torch.devices import Device, moved
from arraystore.loader import Loader
from arraystore.loader.arguments import BatchDTypes, Lengths, Transform
from arraystore.model.values import Shaped
from arraystore.runtime.errors import InvalidError


class Dataset(torch.utils.data.Dataset):
    """Rows of stored, NumPy or SciPy arrays, or expressions, of one length, as tensors. Several give tuples.

    A DataLoader reads each batch in one call. The dataset stays on the versions that the arrays have now.
    `transform` and `dtype` are those of `Loader`: they act on whole NumPy or SciPy batches. So are `window`,
    `stride` and `pad`. A transform's `rng` is seeded from PyTorch's generator. With `device`, batches are copied there.
    """

    def __init__(
        self,
        *arrays: Shaped,
        transform: Transform | None = None,
        dtype: BatchDTypes = None,
        window: Lengths | None = None,
        stride: Lengths | None = None,
        pad: object = None,
        device: Device = None,
    ) -> None:
        self._feed = Loader(
            *arrays, batch_size=1, transform=transform, dtype=dtype, window=window, stride=stride, pad=pad
        )._feed
        self._device = None if device is None else torch.device(device)
        self._allowance = Allowance()
        self._unchecked = 0  # rows to fetch before the next `Feed.check`, which reads whole operands

    def __len__(self) -> int:
        return self._feed.sources[0].shape[0]

    def __getitem__(self, index: Any) -> Any:
        """A row; or a batch, given a slice or a vector of row numbers."""
        if isinstance(index, slice):
            return self._fetch(np.arange(*index.indices(len(self)))).tensors
        return self._fetch(index).tensors if np.ndim(index) else self._fetch([operator.index(index)]).row(0)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[object]:
        if type(self).__getitem__ is not Dataset.__getitem__:  # a subclass's own work must not be skipped
            return [self[index] for index in indices]
        return self._fetch(indices)

    def _fetch(self, indices: ArrayLike) -> Rows:
        self._allowance.take()
        rows, length = np.asarray(indices), len(self)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise InvalidError(
                f"a batch needs a vector of row numbers, not {rows.dtype} of shape {rows.shape}"
            )
        for index in (int(rows.min()), int(rows.max())) if rows.size else ():
            if not -length <= index < length:
                raise IndexError(f"row {index} is out of bounds for a dataset of {length:,} rows")
        rows = rows.astype(np.int64)
        rows[rows < 0] += length
        if self._unchecked <= 0:
            self._feed.check()
            self._unchecked = length
        self._unchecked -= len(rows)
        batch = self._feed.finish([source.rows(rows) for source in self._feed.sources], _generator)
        return Rows(batch if self._device is None else moved(batch, self._device), len(rows))


def _generator() -> np.random.Generator:
    return np.random.default_rng(torch.randint(1 << 62, (2,)).tolist())


batch_concatenations_of(Dataset)
