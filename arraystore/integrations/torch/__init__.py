"""PyTorch's datasets, over stored arrays. Users import them from `arraystore.torch`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "arraystore.torch needs the torch package; in arraystore's source folder, run: pip install '.[torch]'",
        name="torch",
    ) from None

from arraystore.integrations.torch.dataset import Dataset
from arraystore.integrations.torch.iterable import IterableDataset
from arraystore.integrations.torch.tensors import to_tensor

__all__ = ["Dataset", "IterableDataset", "to_tensor"]
