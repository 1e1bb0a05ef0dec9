"""Ranks stay on one epoch although only some of them look at the loader. Here they have no process group."""

from itertools import islice

import numpy as np
import pytest

from arraystore import InvalidError, Loader
from tests.loader.batches import joined, listed


def make(rank=0, **options):
    return Loader(
        np.arange(400), batch_size=10, seed=1, rank=rank, **{"world_size": 2, "shuffle": True} | options
    )


def epoch(number, **options):
    loader = make(**options)
    loader.set_epoch(number)
    return listed(loader)


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_a_peek_uses_up_no_epoch(shuffle):
    curious, other = make(0, shuffle=shuffle), make(1, shuffle=shuffle)
    for number in range(3):
        iter(curious)
        next(kept := iter(curious))
        rows = []
        for step, batch in enumerate(curious, 1):
            rows += batch.tolist()
            next(iter(curious))
            assert (curious.state_dict()["epoch"], curious.state_dict()["batch"]) == (number, step)
        assert sorted(rows + joined(other)) == list(range(400))
        kept.close()


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_peek_keeps_a_restored_place(shuffle):
    loader = make(shuffle=shuffle)
    loader.load_state_dict(loader.state_dict() | {"epoch": 2, "batch": 17})
    next(iter(loader))
    assert [listed(loader), listed(loader)] == [epoch(2, shuffle=shuffle)[17:], epoch(3, shuffle=shuffle)]


@pytest.mark.parametrize("steps", [2, 5, 8, 20])
def test_epochs_of_a_fixed_number_of_steps_move_on(steps):
    loader = make()
    assert [listed(islice(loader, steps)) for _ in range(3)] == [epoch(n)[:steps] for n in range(3)]


@pytest.mark.parametrize("steps", [2, 7])
def test_a_few_batches_could_be_either_so_the_epoch_must_be_given(steps):
    loader = make()
    listed(islice(loader, steps))
    for _ in range(2):  # trying again does not settle it
        with pytest.raises(InvalidError, match="set_epoch"):
            listed(loader)
    for number in 0, 1:
        loader.set_epoch(number)
        assert listed(islice(loader, steps)) == epoch(number)[:steps]
    for harmless in make(shuffle=False), make(world_size=1):
        listed(islice(harmless, steps))
        assert len(listed(harmless)) == len(harmless) and harmless.epoch == 2


def test_passes_that_would_repeat_their_batches_are_refused():
    loader = make()
    with pytest.raises(InvalidError, match="keep one iterator"):
        for _ in range(10):
            next(iter(loader))
    loader = make()
    with pytest.raises(InvalidError, match="began together"):
        list(zip(loader, loader, strict=True))


def test_a_running_pass_does_not_undo_set_epoch():
    loader = make()
    batches = iter(loader)
    loader.set_epoch(5)
    assert [listed(batches), listed(loader)] == [epoch(0), epoch(5)]
