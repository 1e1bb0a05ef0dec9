"""PyTorch's wrappers keep batched reads; `device=`; and resuming a dataset among other ranks."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import arraystore
from arraystore import InvalidError
from arraystore.torch import Dataset, IterableDataset

VALUES = np.arange(240, dtype="f4").reshape(60, 4)


def test_concatenations_and_subsets_read_whole_batches(fast_path):
    x, sizes = arraystore.save(fast_path, VALUES), []

    def ours(shift):
        return Dataset(x, torch.arange(60), transform=lambda a, b: (sizes.append(len(a)), (a + shift, b))[1])

    def plain(shift):
        return TensorDataset(torch.tensor(VALUES + shift), torch.arange(60))

    def batches(make, other):
        inner = ConcatDataset([make(0), Subset(make(1000), range(5, 50))])
        whole = Subset(ConcatDataset([inner, other(2000)]), torch.arange(160))
        return list(
            DataLoader(whole, batch_size=80, shuffle=True, generator=torch.Generator().manual_seed(0))
        )

    for other in ours, plain:
        sizes.clear()
        torch.testing.assert_close(batches(ours, other), batches(plain, plain))
        assert len(sizes) <= 6
    assert not hasattr(ConcatDataset([plain(0)]), "__getitems__")
    thin = ConcatDataset([Dataset(sparse.csr_array(VALUES))] * 2)
    (batch,) = DataLoader(thin, batch_size=120)
    assert np.array_equal(batch.to_dense(), np.vstack([VALUES] * 2))


def test_a_dataset_seeds_a_transform_from_pytorch():
    def draws():
        torch.manual_seed(0)
        dataset = Dataset(VALUES, window=2, transform=lambda b, *, rng: rng.random(len(b)))
        return torch.cat(list(DataLoader(dataset, batch_size=7))).tolist()

    assert draws() == draws() and len(set(draws())) == 30


def test_batches_go_to_the_device():
    iterable = IterableDataset(VALUES, VALUES[:, 0], batch_size=8, device="meta")
    for loader in (
        DataLoader(iterable),
        DataLoader(Dataset(VALUES, VALUES[:, 0], device="meta"), batch_size=8),
    ):
        a, b = next(iter(loader))
        assert (a.is_meta, b.is_meta, a.shape) == (True, True, (8, 4))
    with pytest.raises(InvalidError, match="num_workers=0"):
        next(iter(DataLoader(iterable, num_workers=1)))


def test_a_copy_to_an_accelerator_overlaps_the_step_before(monkeypatch):
    log = []

    class Stream:
        def __init__(self, name):
            self.name = name

        def __enter__(self):
            log.append("on the copying stream")

        def __exit__(self, *error):
            pass

        def record_event(self):
            return sum(each == "copy" for each in log)

        def wait_event(self, event):
            log.append(f"wait for {event}")

    monkeypatch.setattr(torch, "Stream", Stream)
    monkeypatch.setattr(torch.accelerator, "current_stream", Stream)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: (log.append("pin"), self)[1])
    monkeypatch.setattr(
        torch.Tensor, "to", lambda self, device, non_blocking: (log.append("copy" * non_blocking), self)[1]
    )
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: log.append("keep"))
    dataset = IterableDataset(VALUES, batch_size=30, device="cuda")
    for batch in dataset:
        log.append(f"step {dataset.state_dict()['batch']} from {batch[0, 0]:.0f}")
    copy = ["on the copying stream", "pin", "copy"]
    assert log == [
        *copy,
        *copy,
        "wait for 1",
        "keep",
        "step 1 from 0",
        "wait for 2",
        "keep",
        "step 2 from 120",
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_goes_on_among_other_ranks(workers):
    def make(rank, ranks):
        options = {"shuffle": True, "seed": 0, "uneven": "exact", "rank": rank, "world_size": ranks}
        return IterableDataset(np.arange(100), batch_size=4, **options)

    seen = []
    for rank in range(3):
        batches = iter(dataset := make(rank, 3))
        seen += [row for _ in range(2) for row in next(batches).tolist()]
    state = dataset.state_dict()
    for rank in range(2):
        (dataset := make(rank, 2)).load_state_dict(state)
        dataset.set_epoch(0)
        seen += torch.cat(list(DataLoader(dataset, num_workers=workers))).tolist()
    assert sorted(seen) == list(range(100))
    with pytest.raises(InvalidError, match="first pass"):
        dataset.load_state_dict(state)
