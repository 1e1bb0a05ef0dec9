"""Datasets and tensors for PyTorch, which this module imports and `arraystore` itself does not."""

from arraystore.integrations.torch import Dataset, IterableDataset, to_tensor

__all__ = ["Dataset", "IterableDataset", "to_tensor"]
