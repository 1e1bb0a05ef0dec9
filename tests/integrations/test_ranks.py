"""Real ranks stay on one epoch, or say that they have not, and share the machine's memory."""

import multiprocessing
import os
from itertools import islice

import numpy as np
import pytest
import torch
from torch import distributed
from torch.utils.data import ChainDataset, DataLoader

from arraystore import InvalidError, Loader
from arraystore.torch import IterableDataset
from tests import internals
from tests.integrations.batches import flat, quiet
from tests.integrations.ranks import gathered, join_group, on_two_ranks, workers
from tests.loader.batches import listed

pytestmark = quiet
ROWS = np.arange(240)
OPTIONS = {"batch_size": 10, "shuffle": True, "seed": 3}


def epochs(rank, count, **options):
    loader = Loader(ROWS, rank=rank, world_size=2, **OPTIONS | options)
    return [listed(loader) for _ in range(count)]


def trained(batches):
    """Like a training loop, it communicates at every step. A refusal on either rank stops both."""
    found, batches = [], iter(batches)
    while True:
        try:
            batch, refusal = next(batches, None), None
        except InvalidError as error:
            batch, refusal = None, str(error)
        if refusals := list(filter(None, gathered(refusal))):
            raise InvalidError(refusals[0])
        if batch is None:
            return found
        found.append(batch.tolist())


def look_alone(rank, folder):
    join_group(rank, folder)
    for options, size in [
        (workers(0), 10),
        (workers(2), 10),
        (workers(2, persistent_workers=True), 60),  # the workers finish the epoch during a peek
    ]:
        loader = DataLoader(IterableDataset(ROWS, **OPTIONS | {"batch_size": size}), **options)
        for expected in epochs(rank, 2, batch_size=size):
            if rank == 0:
                next(iter(loader))
            assert trained(loader) == expected
            assert sorted(flat(flat(gathered(expected)))) == ROWS.tolist()

    for count in 0, 1:
        loader = DataLoader(IterableDataset(ROWS, **OPTIONS), **workers(count))
        assert [trained(islice(loader, 3)) for _ in range(2)] == [each[:3] for each in epochs(rank, 2)]
        assert listed(loader) == epochs(rank, 3)[2]  # a pass of all the ranks needs no communication
        assert trained(loader) == epochs(rank, 4)[3]
        for length in 3, 9, None:
            if rank == 1:
                listed(islice(loader, length))
            with pytest.raises(InvalidError, match="set_epoch"):
                trained(loader)
            loader.dataset.set_epoch(1)
            assert trained(loader) == epochs(rank, 2)[1]

    loader = Loader(ROWS, rank=rank, world_size=2, **OPTIONS)
    if rank == 0:
        listed(loader)
    distributed.barrier()
    with pytest.raises(InvalidError, match="made a pass alone"):
        trained(loader)


@pytest.mark.slow
def test_one_rank_looks_at_the_data_alone(tmp_path):
    on_two_ranks(look_alone, tmp_path)


def test_workers_behind_a_wrapper_refuse_to_go_on_after_a_peek():
    dataset = IterableDataset(ROWS, rank=0, world_size=2, **OPTIONS)
    loader = DataLoader(ChainDataset([dataset]), **workers(1))
    assert [listed(loader), listed(loader)] == epochs(0, 2)
    next(iter(loader))
    batches = iter(loader)
    with pytest.raises(InvalidError, match="set_epoch"):
        next(batches)
    batches._shutdown_workers()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_peek_inside_the_loop_moves_neither_the_saved_place_nor_the_epoch(method):
    dataset = IterableDataset(ROWS, rank=0, world_size=2, **OPTIONS)
    loader = DataLoader(dataset, **workers(1, multiprocessing_context=method))
    for taken, _ in enumerate(loader, 1):
        if taken == 5:
            next(iter(loader))
            state = dataset.state_dict(batches=taken)
    assert (state["epoch"], state["batch"]) == (0, 5)
    assert listed(dataset) == epochs(0, 2)[1]


def started_by_torch(rank, folder, alone, everyone):
    everyone.wait()
    assert internals.limits()[0] == alone // 2
    os.environ["LOCAL_WORLD_SIZE"] = "1"  # as Accelerate does when no launcher has set it
    join_group(rank, folder)
    assert internals.limits()[0] == alone // 2


def started_by_hand(rank, folder, alone):
    internals.replace(pytest.MonkeyPatch(), cores=lambda: (8, 8), container_cores=list)
    assert internals.limits() == (alone, 8) and internals.find("pool")().capacity > alone // 2
    join_group(rank, folder)
    assert internals.limits() == (alone // 2, 4) and internals.find("pool")().capacity < alone // 2
    distributed.barrier()
    distributed.destroy_process_group()


def forked_by_torch(rank, alone):
    internals.force_budget(pytest.MonkeyPatch(), None, None)  # forgets what earlier tests have configured
    assert internals.limits()[0] == alone // 3


def test_ranks_divide_the_default_budget(tmp_path):
    context, alone = multiprocessing.get_context("forkserver"), internals.find("default_memory")()
    torch.multiprocessing.start_processes(forked_by_torch, (alone,), 3, start_method="fork")
    on_two_ranks(started_by_torch, tmp_path, alone, context.Barrier(2))
    (folder := tmp_path / "by hand").mkdir()
    ranks = [context.Process(target=started_by_hand, args=(rank, folder, alone)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    assert [rank.join() or rank.exitcode for rank in ranks] == [0, 0]
