"""Tensors on the memory of NumPy and SciPy arrays."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import arraystore
from arraystore.torch import Dataset, IterableDataset, to_tensor
from tests.integrations.batches import quiet, rows_of

pytestmark = quiet
NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "uint16", "int64", "float16", "float32", "complex64", *NARROW]
)
def test_dense_tensors_share_memory(name):
    array = np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, name, name))
    for view in (array, array.T, array[1:, ::2]):
        tensor = to_tensor(view)
        assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, name), view.ctypes.data)
        assert tensor.tolist() == view.tolist()


def test_what_cannot_be_shared_is_copied():
    array = np.arange(6.0)
    for view in (array[::-1], array.astype(">f8"), np.broadcast_to(array, (2, 6))):
        assert to_tensor(view).tolist() == view.tolist()
        assert to_tensor(view).data_ptr() != view.ctypes.data
    unsorted = sparse.csr_array(([1.0, 2, 4], [2, 0, 2], [0, 3]), shape=(1, 3))
    assert to_tensor(unsorted).values().tolist() == [2, 5]
    assert unsorted.indices.tolist() == [2, 0, 2]


def test_csr_tensors_share_memory_and_keep_torchs_invariants(arrays, model):
    batch = arrays[1][[9, 2, 9]]
    tensor = to_tensor(batch)
    parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
    assert [part.data_ptr() for part in parts] == [
        a.ctypes.data for a in (batch.indptr, batch.indices, batch.data)
    ]
    torch.sparse_csr_tensor(*parts, tensor.shape, check_invariants=True)
    assert (tensor @ torch.ones(6)).tolist() == model[[9, 2, 9]].sum(axis=1).tolist()


def test_what_torch_cannot_hold_is_refused(arrays):
    with pytest.raises(arraystore.UnsupportedError, match="no dtype for datetime64"):
        to_tensor(np.zeros(2, "M8[s]"))
    with pytest.raises(arraystore.UnsupportedError, match="index a stored array first"):
        to_tensor(arrays[0])


def test_narrow_floats_come_through_a_worker(fast_path):
    model = np.arange(8).reshape(4, 2)
    stored = [
        arraystore.save(fast_path, model.astype(getattr(ml_dtypes, name)), name=name) for name in NARROW
    ]
    (batch,) = DataLoader(Dataset(*stored), batch_size=4, num_workers=1, multiprocessing_context="fork")
    assert [(part.dtype, part.tolist()) for part in batch] == [
        (getattr(torch, n), model.tolist()) for n in NARROW
    ]


def test_pinning_reaches_every_tensor(arrays, model, monkeypatch):
    """Real pinning needs a GPU. This runs PyTorch's walk over a batch, and finds its kernel for CSR."""
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::_pin_memory", "SparseCsrCPU")
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(self.layout) or self.clone())
    iterable = IterableDataset(*arrays, batch_size=3)
    for loader in (DataLoader(Dataset(*arrays), 3), DataLoader(iterable), DataLoader(iterable, None)):
        assert rows_of([pin_memory(next(iter(loader)))], model) == [[0, 1, 2]]
    assert pinned == [torch.strided, torch.sparse_csr, torch.strided] * 3


def test_torch_is_an_extra():
    script = """
import sys, arraystore
assert "torch" not in sys.modules
sys.modules["torch"] = None
import arraystore.torch
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("run: pip install '.[torch]'\n")
