"""Under Accelerate's `prepare`, the ranks see every row once. One pair of processes runs all the cases."""

import json
import os
from itertools import islice

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import arraystore
from arraystore import InvalidError, Loader
from arraystore.torch import Dataset, IterableDataset
from tests.integrations.batches import flat, quiet
from tests.integrations.ranks import gathered, join_group, on_two_ranks, workers
from tests.loader.batches import joined, listed

pytestmark = quiet
OPTIONS = {"batch_size": 10, "shuffle": True, "seed": 3}
MODES = {}, {"split_batches": True}, {"dispatch_batches": False}


class Wrapper(torch.utils.data.IterableDataset):
    """Yields single rows, and passes on nothing else."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        for batch in self.batches:
            yield from batch


def accelerator(**mode):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**mode))


def prepare(dataset, mode, **options):
    return accelerator(**mode).prepare(DataLoader(dataset, **options))


def check_epochs(loader, mode, rows, count=2):
    orders = []
    for _ in range(count):
        steps = [accelerator(**mode).gather_for_metrics(batch).tolist() for batch in loader]
        assert len(steps) == len(loader) and sorted(flat(steps)) == list(range(rows))
        orders.append(tuple(flat(steps)))
    assert len(set(orders)) == count


def check_resuming(x, mode, count):
    def make(state=None):
        dataset = IterableDataset(x, **OPTIONS)
        if state:
            dataset.load_state_dict(json.loads(state))
        return dataset, prepare(dataset, mode, **workers(count))

    dataset, loader = make()
    expected = [listed(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert listed(islice(loader, 3)) == expected[1][:3]
    with pytest.raises(InvalidError, match="batches=n"):
        dataset.state_dict()
    state, other = gathered(json.dumps(dataset.state_dict(batches=3)))
    assert state == other
    dataset, loader = make(state)
    assert [listed(loader), listed(loader)] == [expected[1][3:], expected[2]]
    if mode.get("dispatch_batches", True):
        with pytest.raises(InvalidError, match="as the saved run did"):
            iter(make(state)[0])


def check_refusals(rank, x):
    for options, mode, loading, remedy in [
        ({"batch_size": 7}, MODES[1], {}, "multiple of 2"),
        ({"echo": 2}, {}, {}, "drop_last"),
        ({"uneven": "exact"}, {}, {}, "gather_for_metrics"),
        ({"rank": rank, "world_size": 3}, {}, {}, "omit it"),
        ({"seed": None, "world_size": 1}, MODES[2], {}, "same seed"),
        ({}, MODES[2], {"batch_size": None}, "omit that argument"),
        ({}, {"use_stateful_dataloader": True}, {}, "out of prepare"),
    ]:
        with pytest.raises(InvalidError, match=remedy):
            list(prepare(IterableDataset(x, **OPTIONS | options), mode, **loading))
    with pytest.raises(InvalidError, match="give it rank and world_size"):
        accelerator().prepare(Loader(x, **OPTIONS))
    share = accelerator().prepare(Loader(x, rank=rank, world_size=2, **OPTIONS))
    assert sorted(flat(gathered(joined(share)))) == list(range(len(x)))
    with pytest.raises(InvalidError, match="omit rank and world_size"):
        list(prepare(Wrapper(share), MODES[2], batch_size=5))


def run(rank, folder, x, early):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    join_group(rank, folder)
    assert accelerator().num_processes == 2
    rows = len(x)
    for mode, dataset in zip(MODES, early, strict=True):
        check_epochs(prepare(dataset, mode), mode, rows)
        assert dataset.state_dict(batches=0)["epoch"] == 1
        for place in {"rank": rank, "world_size": 2}, {"world_size": 1}:
            check_epochs(prepare(IterableDataset(x, **OPTIONS | place), mode), mode, rows)
        check_epochs(prepare(Dataset(x), mode, batch_size=10, shuffle=True), mode, rows)
        wrapped = prepare(Wrapper(IterableDataset(x, **OPTIONS)), mode, batch_size=2)
        assert sorted(flat(gathered(joined(wrapped)))) == list(range(rows))
        check_resuming(x, mode, 0)
    for mode in MODES[0], MODES[2]:
        for options in workers(2), workers(1, persistent_workers=True, multiprocessing_context="forkserver"):
            check_epochs(prepare(IterableDataset(x, **OPTIONS), mode, **options), mode, rows)
        check_resuming(x, mode, 1)
    check_epochs(prepare(Dataset(x), {}, batch_size=10, shuffle=True, **workers(2)), {}, rows)
    for odd in 1, 75, 87:  # Accelerate pads the last step, and gather_for_metrics takes that off
        check_epochs(prepare(IterableDataset(np.arange(odd), **OPTIONS), {}, batch_size=None), {}, odd, 1)
    for count in 0, 1:
        loader = prepare(IterableDataset(x, **OPTIONS), MODES[2], **workers(count))
        if rank == 0:
            next(iter(loader))
        check_epochs(loader, MODES[2], rows)
    check_refusals(rank, x)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("mode", [MODES[0], MODES[2]])
def test_one_process_resumes_through_a_stateful_dataloader(mode):
    def make():
        return prepare(IterableDataset(np.arange(50), **OPTIONS), mode | {"use_stateful_dataloader": True})

    loader = make()
    batches, states = zip(*[(b.tolist(), loader.state_dict()) for _ in range(3) for b in loader], strict=True)
    for taken in 2, 5, 7:
        loader = make()
        loader.load_state_dict(states[taken - 1])
        assert listed(loader) + listed(loader) == list(batches[taken : taken // 5 * 5 + 10])


@pytest.mark.slow
def test_two_ranks(fast_path, tmp_path):
    x = arraystore.save(fast_path, np.arange(108))
    on_two_ranks(run, tmp_path, x, [IterableDataset(x, **OPTIONS) for _ in MODES])  # made before the ranks
