"""The map-style dataset."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.utils.data import ConcatDataset, DataLoader, Subset

import arraystore
from arraystore.torch import Dataset
from tests import internals
from tests.integrations.batches import Pair, flat, quiet, rows_of

pytestmark = quiet
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.mark.parametrize("workers", [{}, FORKED], ids=["alone", "forked"])
def test_a_default_dataloader(arrays, model, workers):
    dataset = Dataset(*arrays)
    arrays[0][:] = -1  # in a later version
    batches = rows_of(DataLoader(dataset, 50, shuffle=True, **workers), model)
    assert [len(batch) for batch in batches] == [50, 50, 50, 50, 3]
    assert sorted(flat(batches)) == list(range(203)) != flat(batches)


def test_a_batch_is_one_read_and_no_copy(arrays):
    seen = []
    dataset = Dataset(arrays[0], dtype="d", transform=lambda rows: seen.append(rows) or rows)
    batch = next(iter(DataLoader(Subset(dataset, range(7, 200)), 64)))
    assert (len(seen), batch.data_ptr(), batch.dtype) == (1, seen[0].ctypes.data, torch.float64)
    assert batch[:, 0].tolist() == list(range(8, 72))


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: ConcatDataset([dataset])])
def test_whole_batches_and_single_rows_collate_alike(arrays, model, wrap):
    def first(*sources, **options):
        return next(iter(DataLoader(wrap(Dataset(*sources, **options)), 4)))

    assert rows_of([first(*arrays)], model) == [[0, 1, 2, 3]]
    assert first(arrays[0]).tolist() == first(arrays[1]).to_dense().tolist() == model[:4].tolist()
    assert first(arrays[1]).layout == torch.sparse_csr
    assert first(arrays[2]).tolist() == [0, 1, 2, 3]
    named = first(arrays[0], np.array(["a"] * 203), transform=lambda x, text: {"x": x, "text": text.tolist()})
    assert (named["x"].tolist(), named["text"]) == (model[:4].tolist(), ["a"] * 4)
    cube = model.reshape(-1, 2, 3)
    assert first(sparse.coo_array(cube)).to_dense().tolist() == cube[:4].tolist()


def test_custom_collate_functions_and_subclasses_see_rows(arrays, model):
    rows = next(iter(DataLoader(Dataset(*arrays), 3, collate_fn=list)))
    assert [(a.tolist(), b.to_dense().tolist(), int(i)) for a, b, i in rows] == [
        (model[i].tolist(), model[i].tolist(), i) for i in range(3)
    ]

    class Negated(Dataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert next(iter(DataLoader(Negated(arrays[0]), 3))).tolist() == (-model[:3]).tolist()


def test_rows_follow_the_structure_that_a_transform_returns(arrays, model):
    def dataset(transform):
        return Dataset(arrays[0], arrays[2], transform=transform)

    values, number = dataset(lambda x, y: [x, y])[5]
    assert (values.tolist(), number) == (model[5].tolist(), 5)
    assert dataset(Pair)[5].second == 5
    assert next(iter(DataLoader(dataset(Pair), 3))).second.tolist() == [0, 1, 2]
    mixed = dataset(lambda x, y: (None, 0.5, "all", [f"row {each}" for each in y]))
    assert mixed[5] == (None, 0.5, "all", "row 5")
    assert next(iter(DataLoader(mixed, 2))) == [None, 0.5, "all", ["row 0", "row 1"]]


def test_indexing(arrays, model):
    dataset = Dataset(arrays[0])
    for key in (3, -1, np.int32(4), torch.tensor(5), slice(3, 20, 4), [5, -2, 5], torch.tensor([1, 0])):
        assert dataset[key].tolist() == model[key].tolist()
    assert len(list(dataset)) == len(dataset) == 203
    with pytest.raises(IndexError, match="row -204"):
        dataset[[0, -204]]
    with pytest.raises(arraystore.InvalidError, match="row numbers"):
        dataset[[0.5]]
    with pytest.raises(arraystore.InvalidError, match="same number of rows"):
        Dataset(arrays[0], np.zeros(5))


@pytest.mark.parametrize(("given", "memory"), [(None, 32 << 20), (5 << 20, 5 << 20)])
def test_workers_share_the_budget_unless_given_their_own(arrays, given, memory):
    dataset = Dataset(arrays[0], transform=lambda _: np.array([internals.limits()]))
    arraystore.configure(memory=64 << 20, threads=4)
    loader = DataLoader(
        dataset, sampler=[0, 1], worker_init_fn=lambda _: arraystore.configure(memory=given), **FORKED
    )
    assert [batch.tolist() for batch in loader] == [[[memory, 2]]] * 2
    assert internals.limits()[0] == 64 << 20
