import collections
import multiprocessing
import pickle
import threading

import _arraystore_kernels as kernels
import numpy as np
import pytest

from arraystore.errors import BudgetError, CorruptionError, InvalidError, UnsupportedError
from arraystore.loader import Loader
from arraystore.loader.order import permutation
from arraystore.storage import budget


class Snapshot:
    def __init__(self, data):
        self.data, self.shape, self.dtype, self.calls = data, data.shape, data.dtype, []

    def rows(self, indices):
        assert indices.dtype == np.int64
        self.calls.append(len(indices))
        if (self.data[indices] < 0).any():
            raise CorruptionError("damaged")
        return self.data[indices]


class Stored:
    def __init__(self, data):
        self.snapshot = Snapshot(data)

    def _snapshot(self):
        return self.snapshot


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "_state", budget._State(1 << 20, 2))


def joined(batches):
    return np.concatenate(list(batches)).tolist()


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("arraystore-loader")]


def twin_permutation(seed, epoch, n):
    a, b, c, d = np.random.SeedSequence(seed, spawn_key=(epoch,)).generate_state(4, np.uint64).tolist()
    word, order, left = 2**64, list(range(n)), n
    while left > 1:
        five = b * 5 % word
        pick, low = divmod((five << 7 | five >> 57) * 9 % word * left, word)
        a, b, c, d = a ^ d ^ b, b ^ c ^ a, c ^ a ^ (b << 17) % word, d ^ b
        d = (d << 45 | d >> 19) % word
        if low >= word % left:
            left -= 1
            order[left], order[pick] = order[pick], order[left]
    return order


@pytest.mark.parametrize("n", [0, 1, 2, 1000])
def test_kernels_match_their_twin(n):
    wide = np.empty(n, np.uint64)
    kernels.permutation64(np.random.SeedSequence(5, spawn_key=(3,)).generate_state(4, np.uint64), wide)
    assert permutation(5, 3, n).tolist() == wide.tolist() == twin_permutation(5, 3, n)


def test_order_is_pinned():
    loader = Loader(np.arange(10), batch_size=4, shuffle=True, seed=0)
    assert [joined(loader), joined(loader)] == [
        [3, 5, 1, 2, 4, 6, 7, 0, 8, 9],
        [7, 5, 8, 4, 2, 6, 0, 1, 9, 3],
    ]


def test_every_order_is_equally_likely():
    counts = collections.Counter(tuple(permutation(1, epoch, 4)) for epoch in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 49.7  # chi-squared, p = 0.001


def test_sorted_classes_are_mixed():
    loader = Loader(np.arange(1000).repeat(32), batch_size=16, shuffle=True, seed=0)
    assert np.mean([len(set(batch)) for batch in loader]) > 15.85


@pytest.mark.parametrize("n", [0, 3, 7, 5000])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_follow_the_stored_order(n, drop_last):
    x, y = np.arange(n * 6).reshape(n, 2, 3), np.arange(n)[::-1]
    loader = Loader(Stored(x), y, batch_size=7, drop_last=drop_last)
    starts = range(0, n - 6 if drop_last else n, 7)
    assert len(loader) == len(starts)
    got = [(xb.tolist(), yb.tolist()) for xb, yb in loader]
    assert got == [(x[i : i + 7].tolist(), y[i : i + 7].tolist()) for i in starts]


@pytest.mark.parametrize("prefetch", [0, 1, 4, 10**6])
@pytest.mark.parametrize("memory", [23_000, 60_000, 1 << 30])
def test_order_ignores_budget_and_prefetch(prefetch, memory):
    budget._state.memory = memory
    loader = Loader(Stored(np.arange(5000)), batch_size=64, shuffle=True, seed=9, prefetch=prefetch)
    batches = iter(loader)
    first = next(batches)
    assert 20_000 < budget._state.reserved <= memory
    assert joined([first, *batches]) == twin_permutation(9, 0, 5000)
    assert budget._state.reserved == 0


def test_epochs_versions_and_pickles():
    x = Stored(np.arange(100))
    loader = Loader(x, batch_size=8, shuffle=True)
    first, x.snapshot = x.snapshot, Snapshot(np.zeros(5))
    assert joined(loader) == twin_permutation(loader.seed, 0, 100)
    assert first.calls == [100]
    loader.set_epoch(7)
    copy = pickle.loads(pickle.dumps(loader))
    assert joined(loader) == joined(copy) == twin_permutation(loader.seed, 7, 100)
    assert joined(loader) == twin_permutation(loader.seed, 8, 100)


def test_worker_error_reaches_the_caller():
    data = np.arange(20_000)
    data[15_000] = -1
    with pytest.raises(CorruptionError, match="damaged"):
        joined(Loader(Stored(data), batch_size=10))
    assert not loader_threads() and budget._state.reserved == 0


def test_leaving_early_stops_the_threads():
    x = Stored(np.arange(100_000))
    for _ in Loader(x, batch_size=10):
        assert loader_threads()
        break
    assert not loader_threads() and budget._state.reserved == 0
    assert sum(x.snapshot.calls) < 10_000


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_while_prefetching():
    loader = Loader(Stored(np.arange(20_000)), batch_size=10)
    batches = iter(loader)
    next(batches)

    def check():
        assert joined(loader) == list(range(20_000))
        assert joined(batches) == list(range(10, 20_000))

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    check()
    child.join(60)
    assert child.exitcode == 0


def test_refusals():
    x = np.arange(4)
    for arrays in [(), (x, x[:3]), (np.array(1),), (Stored(np.array(1)),)]:
        with pytest.raises(InvalidError):
            Loader(*arrays, batch_size=2)
    bad = {
        "batch_size": [0, 1.5, True],
        "shuffle": ["block"],
        "seed": [-1],
        "prefetch": [-1],
        "drop_last": [1],
    }
    for name, values in bad.items():
        for value in values:
            with pytest.raises(InvalidError, match=name):
                Loader(x, **{"batch_size": 2, name: value})
    with pytest.raises(UnsupportedError, match="list"):
        Loader([x, x], batch_size=2)
    with pytest.raises(BudgetError, match="shuffled order"):
        joined(Loader(np.zeros(10**6, bool), batch_size=2, shuffle=True))
