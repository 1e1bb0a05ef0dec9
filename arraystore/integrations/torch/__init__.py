"""PyTorch's datasets, over stored arrays. Users import them from `arraystore.torch`."""

from arraystore.runtime.exports import optional_import

with optional_import("arraystore.torch needs the torch package", "torch", "torch"):
    import torch  # noqa: F401

from arraystore.integrations.torch.dataset import Dataset
from arraystore.integrations.torch.iterable import IterableDataset
from arraystore.integrations.torch.tensors import to_tensor

__all__ = ["Dataset", "IterableDataset", "to_tensor"]
