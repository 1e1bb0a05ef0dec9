"""The iterable dataset gives a Loader's batches, whatever the workers. These are forked, which is cheap."""

import json
import os
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import arraystore
from arraystore.torch import IterableDataset
from tests import internals
from tests.integrations.batches import Pair, quiet, rows_of

pytestmark = quiet
OPTIONS = {"batch_size": 20, "shuffle": True, "seed": 5}


def loading(dataset, workers, **options):
    return DataLoader(
        dataset, num_workers=workers, multiprocessing_context="fork" if workers else None, **options
    )


def epochs(arrays, count, **options):
    loader = arraystore.Loader(*arrays, **OPTIONS | options)
    return [[batch[2].tolist() for batch in loader] for _ in range(count)]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_each_pass_is_the_next_epoch(arrays, model, workers, persistent):
    dataset, expected = IterableDataset(*arrays, **OPTIONS), epochs(arrays, 4)
    loader = loading(dataset, workers, persistent_workers=persistent)
    assert len(loader) == 11
    for epoch in (0, 1):
        torch.manual_seed(0)  # which gives both passes' workers the same seeds
        assert rows_of(loader, model) == expected[epoch]
    assert rows_of(islice(loader, 1), model) == expected[2][:1]
    dataset.set_epoch(1)
    assert rows_of(loader, model) == expected[1]
    assert rows_of(dataset, model) == expected[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": "block", "block_rows": 8, "echo": 2}], ids=["exact", "block"]
)
def test_resuming_with_other_workers(arrays, model, options):
    expected, state, found = epochs(arrays, 2, **options), None, []
    for workers, count in [(0, 1), (2, 7), (3, len(expected[0]) - 8), (0, 2), (1, None)]:
        dataset = IterableDataset(*arrays, **OPTIONS | options)
        if state:
            dataset.load_state_dict(json.loads(state))
        taken = rows_of(islice(loading(dataset, workers), count), model)
        state = json.dumps(dataset.state_dict(len(taken) if workers else None))
        found += taken
    assert found == expected[0] + expected[1]


def test_a_loaders_state_reaches_persistent_workers(arrays, model):
    source = arraystore.Loader(*arrays, **OPTIONS)
    list(islice(source, 4))
    dataset = IterableDataset(*arrays, batch_size=20, shuffle=True)
    loader = loading(dataset, 2, persistent_workers=True)
    next(iter(loader))
    with pytest.raises(arraystore.InvalidError, match=r"state_dict\(batches=n\)"):
        dataset.state_dict()
    with pytest.raises(arraystore.InvalidError, match="only 11"):
        dataset.state_dict(12)
    dataset.load_state_dict(source.state_dict())
    dataset.set_epoch(0)
    assert dataset.state_dict() == source.state_dict()
    assert rows_of(loader, model) == epochs(arrays, 1)[0][4:]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [1, None])
def test_the_dataloader_adds_no_axis(arrays, model, batch_size, workers):
    for array in arrays[:2]:
        (batch,) = loading(IterableDataset(array, batch_size=500), workers, batch_size=batch_size)
        assert batch.to_dense().tolist() == model.tolist()
        assert type(batch * 2) is torch.Tensor
        assert not workers or (batch.values() if array.sparse else batch).is_shared()


def test_errors_reach_the_loop(arrays):
    with pytest.raises(arraystore.InvalidError, match="give batch_size to it"):
        list(DataLoader(IterableDataset(*arrays, batch_size=5), batch_size=5))
    batches = iter(loading(IterableDataset(arrays[0], batch_size=5, transform=lambda _: 1 // 0), 1))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    batches._shutdown_workers()  # left to the garbage collector, PyTorch waits five seconds for them


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_named_tuple_gains_no_axis(arrays, batch_size):
    dataset = IterableDataset(*arrays[:2], batch_size=5, transform=Pair)
    batch = next(iter(DataLoader(dataset, batch_size)))
    assert batch.first.shape == batch.second.shape == (5, 6)


def test_rank_and_world_size_each_default_to_the_group(monkeypatch):
    def rows(**options):
        return next(iter(IterableDataset(np.arange(4), batch_size=4, **options))).tolist()

    internals.replace(monkeypatch, torch_group=lambda: {"rank": 1, "world_size": 2})
    assert rows() == rows(world_size=2) == rows(rank=1) == [2, 3]
    assert rows(rank=0, world_size=2) == [0, 1]
    assert rows(world_size=1) == [0, 1, 2, 3]


def test_a_copy_goes_its_own_way_and_nothing_is_left(arrays, model):
    dataset, expected = IterableDataset(*arrays, **OPTIONS), epochs(arrays, 2)
    assert rows_of(dataset, model) == expected[0]
    twin = pickle.loads(pickle.dumps(dataset))
    assert rows_of(twin, model) == rows_of(dataset, model) == expected[1]
    files = internals.ledger_file(dataset), internals.ledger_file(twin)
    del dataset, twin
    assert not any(map(os.path.exists, files))


def test_more_workers_than_batches():
    dataset = IterableDataset(np.arange(3), batch_size=2)
    assert [batch.tolist() for batch in loading(dataset, 3)] == [[0, 1], [2]]
