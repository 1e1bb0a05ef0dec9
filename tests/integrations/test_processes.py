"""Workers that are not forked, and ranks. Each new interpreter imports PyTorch, so there are few."""

import json

import numpy as np
import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler

import arraystore
from arraystore.torch import Dataset, IterableDataset
from tests import internals
from tests.integrations.batches import flat, quiet, rows_of
from tests.integrations.ranks import join_group, on_two_ranks

pytestmark = quiet
OPTIONS = {"batch_size": 50, "shuffle": True, "seed": 1}


def in_its_share_of_the_budget(*parts):
    assert internals.limits()[0] == 32 << 20
    return parts


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_start_while_the_parent_prefetches(arrays, model, method):
    count = 1 if method == "spawn" else 2  # each spawned worker takes seconds to import PyTorch
    arraystore.configure(memory=count * 32 << 20)
    parent = iter(arraystore.Loader(*arrays, **OPTIONS))
    own = [next(parent)[2].tolist()]
    workers = {"num_workers": count, "multiprocessing_context": method}
    dataset = IterableDataset(*arrays, transform=in_its_share_of_the_budget, **OPTIONS)
    loader = DataLoader(dataset, persistent_workers=True, **workers)
    first, second = rows_of(loader, model), rows_of(loader, model)
    assert first == own + [batch[2].tolist() for batch in parent] != second
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(203))
    if method != "spawn":  # the forkserver's workers unpickle the dataset just the same
        loader = DataLoader(Dataset(*arrays, transform=in_its_share_of_the_budget), 50, **workers)
        assert flat(rows_of(loader, model)) == list(range(203))
    assert np.array_equal(arrays[0][...], model)


def train(rank, folder, arrays, model):
    early = IterableDataset(*arrays, **OPTIONS)
    join_group(rank, folder)
    with pytest.raises(arraystore.InvalidError, match="after init_process_group"):
        iter(early)
    with pytest.raises(arraystore.InvalidError, match="same seed"):
        IterableDataset(*arrays, batch_size=50, shuffle=True)
    workers, mapped = {"num_workers": 2, "multiprocessing_context": "fork"}, Dataset(*arrays)
    loaders = [
        DataLoader(IterableDataset(*arrays, **OPTIONS), **workers),
        DataLoader(mapped, 50, sampler=DistributedSampler(mapped), **workers),
    ]
    found = []
    for loader in loaders:
        found.append([])
        for batch in loader:
            distributed.all_reduce(steps := torch.ones(1))  # it would hang if the ranks' counts differed
            assert steps == 2
            found[-1] += rows_of([batch], model)
    (folder / f"{rank}.json").write_text(json.dumps(found))


@pytest.mark.slow
def test_two_ranks(arrays, model, tmp_path):
    on_two_ranks(train, tmp_path, arrays, model)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for first, second in zip(*ranks, strict=True):
        assert len(first) == len(second) == 3
        assert (len(flat(first + second)), set(flat(first + second))) == (204, set(range(203)))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_evaluate_expressions(arrays, model, method):
    dense, scattered, train = arrays[0].lazy(), arrays[1].lazy(), np.arange(203) % 4 > 0
    parts = ((dense - dense.mean(0)) / dense.std(0))[train], (2 * scattered)[train], np.flatnonzero(train)
    standardized = (model - model.mean(0)) / model.std(0)
    workers = {"num_workers": 1 if method == "spawn" else 2, "multiprocessing_context": method}
    dataset = IterableDataset(*parts, **OPTIONS)
    for loader in DataLoader(dataset, **workers), DataLoader(Dataset(*parts), 50, shuffle=True, **workers):
        seen = []
        for first, second, rows in loader:
            np.testing.assert_allclose(first, standardized[rows], atol=1e-5)
            assert np.array_equal(second.to_dense(), 2 * model[rows])
            seen += rows.tolist()
        assert sorted(seen) == parts[2].tolist()
    arraystore.Loader(*parts, **OPTIONS).load_state_dict(dataset.state_dict(batches=2))
