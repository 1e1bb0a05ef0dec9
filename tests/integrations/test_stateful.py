"""torchdata's StatefulDataLoader resumes at the very next batch."""

import copy

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from arraystore import InvalidError, Loader
from arraystore.torch import Dataset, IterableDataset
from tests.integrations.batches import quiet
from tests.integrations.ranks import workers
from tests.loader.batches import listed

pytestmark = [quiet, pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")]
ROWS = np.arange(67)
OPTIONS = {"batch_size": 5, "shuffle": True, "seed": 3}


class Wrapper(torch.utils.data.IterableDataset):
    """Begins its pass only when the first batch is asked for."""

    def __init__(self, dataset):
        self.dataset, self.state_dict, self.load_state_dict = (
            dataset,
            dataset.state_dict,
            dataset.load_state_dict,
        )

    def __iter__(self):
        yield from self.dataset


def run(loader, passes):
    """The batches of each pass, and the state before it, after each batch, and after its end."""
    batches, states = [], {(0, 0): copy.deepcopy(loader.state_dict())}
    for epoch in range(passes):
        batches.append([])
        for batch in loader:
            batches[-1].append(batch.tolist())
            states[epoch, len(batches[-1])] = copy.deepcopy(loader.state_dict())
        states[epoch + 1, 0] = copy.deepcopy(loader.state_dict())
    return batches, states


@pytest.mark.parametrize(
    ("loading", "options"),
    [
        (workers(0), {}),
        (workers(0), {"rank": 1, "world_size": 2}),
        (workers(1, batch_size=None), {"shuffle": False}),
        (workers(2), {"rank": 0, "world_size": 2}),
        (workers(3, persistent_workers=True), {"shuffle": "block", "block_rows": 2}),
        (workers(2, persistent_workers=True, snapshot_every_n_steps=3), {"rank": 1, "world_size": 2}),
    ],
)
def test_resuming(loading, options):
    def make(state=None):
        loader = StatefulDataLoader(IterableDataset(ROWS, **OPTIONS | options), **loading)
        loader.load_state_dict(state or {})
        return loader

    plain = Loader(ROWS, **OPTIONS | options)
    expected, last = [listed(plain) for _ in range(3)], len(plain)
    batches, states = run(make(), 2)
    assert batches == expected[:2]
    for epoch, taken in (0, 0), (0, last), (1, 0), (1, last - 1):
        loader = make(states[epoch, taken])
        assert [listed(loader), listed(loader)] == [expected[epoch][taken:], expected[epoch + 1]]
    batches, later = run(make(states[1, 1]), 1)
    assert batches == [expected[1][1:]]
    assert listed(make(later[0, 3])) == expected[1][4:]  # a resumed run's own state


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 2])
def test_a_wrapper_that_passes_the_state_on_and_a_drawn_seed(count):
    def make():
        return StatefulDataLoader(
            Wrapper(IterableDataset(ROWS, batch_size=5, shuffle=True)), **workers(count)
        )

    batches, states = run(make(), 3)
    for taken in 1, 7:
        loader = make()
        loader.load_state_dict(states[1, taken])
        assert [listed(loader), listed(loader)] == [batches[1][taken:], batches[2]]


def test_a_map_style_dataset():
    def make():
        return StatefulDataLoader(Dataset(ROWS), 5, shuffle=True, **workers(2))

    (batches,), states = run(make(), 1)
    loader = make()
    loader.load_state_dict(states[0, 5])
    assert listed(loader) == batches[5:]


def test_a_workers_part_of_a_state_is_refused_elsewhere():
    dataset = IterableDataset(ROWS, **OPTIONS)
    state = run(StatefulDataLoader(dataset, **workers(2)), 1)[1][0, 5]
    with pytest.raises(InvalidError, match="one worker's part"):
        dataset.load_state_dict(state["_snapshot"]["_worker_snapshots"]["worker_1"]["dataset_state"])
    loader = StatefulDataLoader(dataset, **workers(1))
    loader.load_state_dict(state)
    with pytest.raises(InvalidError, match="saved with as many") as caught:
        iter(loader)
    # Left to the garbage collector, the iterator that failed to start would wait five seconds for its worker.
    owners = (entry.locals.get("self") for entry in caught.traceback)
    next(each for each in owners if hasattr(each, "_shutdown_workers"))._shutdown_workers()
