"""Many writers at once, on a real file system."""

import itertools
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore import ConflictError
from tests import internals
from tests.layouts import LAYOUTS

QUARTERS = [np.s_[:8, :8], np.s_[:8, 8:], np.s_[8:, :8], np.s_[8:, 8:]]


def four(how, x, work):
    """Run `work(x, i)` four times at once."""
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(4, fork) if how == "processes" else ThreadPoolExecutor(4) as pool:
        handles = [x if how != "threads" else arraystore.open(x.path, "r+") for _ in range(4)]
        return list(pool.map(work, handles, range(4)))


WAYS = pytest.mark.parametrize("how", ["processes", "threads", "threads sharing a handle"])


def write_quarter(x, i):
    for turn in range(100):
        x[QUARTERS[i]] = 1000 * i + turn + 1


@pytest.mark.sampled
@pytest.mark.slow
@WAYS
@pytest.mark.heavy("btree")
def test_disjoint_quarters_of_one_tile(fast_path, layout, how):
    x = arraystore.create(fast_path, (16, 16), int, tile=(16, 16), layout=layout)
    first = x.version
    four(how, x, write_quarter)
    x.refresh()
    assert x.version == first + 400
    before = np.zeros((16, 16), int)
    for version in range(first + 1, x.version + 1):
        after = arraystore.open(fast_path, version=version)[...]
        (changed,) = (part for part in QUARTERS if (after[part] != before[part]).any())
        assert (after[changed] % 1000 == before[changed] % 1000 + 1).all()
        before = after


def append_rows(x, i):
    return [x.append([i, n]) for n in range(50)]


@pytest.mark.sampled
@pytest.mark.slow
@WAYS
@pytest.mark.heavy("btree")
def test_appends(fast_path, layout, how):
    x = arraystore.create(fast_path, (0, 2), int, layout=layout)
    starts = four(how, x, append_rows)
    rows = arraystore.open(fast_path)[...]
    assert len(rows) == 200
    for i in range(4):
        assert rows[starts[i]].tolist() == [[i, n] for n in range(50)]


def count(x, _):
    done = 0
    while done < 15:
        try:
            with x.transaction():
                x[1] += 1
            done += 1
        except ConflictError:
            pass


@pytest.mark.slow
@WAYS
def test_increments_in_transactions_are_never_lost(fast_path, layout, how):
    x = arraystore.create(fast_path, 3, int, layout=layout)
    four(how, x, count)
    assert arraystore.open(fast_path)[...].tolist() == [0, 60, 0]


def test_a_transaction_is_its_threads_alone(fast_path, layout):
    x = arraystore.create(fast_path, 3, int, layout=layout)
    with ThreadPoolExecutor(1) as other:
        with pytest.raises(ZeroDivisionError), x.transaction():
            x[0] = 1
            assert other.submit(x.__getitem__, 0).result() == 0
            other.submit(arraystore.open(fast_path, "r+").__setitem__, 1, 2).result()
            assert x[...].tolist() == [1, 0, 0]
            raise ZeroDivisionError
        assert x[...].tolist() == [0, 0, 0]
        assert arraystore.open(fast_path)[...].tolist() == [0, 2, 0]


@pytest.mark.heavy("btree")
@pytest.mark.slow
def test_readers_see_whole_versions_beside_writes_compaction_and_vacuum(fast_path, layout):
    x = arraystore.save(fast_path, np.zeros((64, 64), int), tile=(16, 64), layout=layout, keep=1)
    stop = threading.Event()

    def until_stopped(step):
        rounds = 0
        while not stop.is_set():
            step()
            rounds += 1
        return rounds

    def read():
        with arraystore.open(fast_path) as reader:
            arraystore.clear_cache()
            assert reader[:32].sum() + reader[32:].sum() == 0

    def upkeep():
        with arraystore.open(fast_path, "r+") as keeper:
            keeper.compact()
            keeper.vacuum()
            keeper.verify()
            keeper.history()

    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(until_stopped, step) for step in (read, read, upkeep)]
        try:
            for n in range(40):
                with x.transaction():
                    x[:20, :] = n
                    x[44:, :] = -n
        finally:
            stop.set()
        assert all(other.result() for other in others)
    assert x[0, 0] == 39


class Writer:
    """A handle with an open transaction, and its model."""

    def __init__(self, path, committed, rng):
        self.x = arraystore.open(path, "r+")
        self.context = self.x.transaction(buffer=int(rng.choice([1, 50_000, 1_000_000])))
        self.context.__enter__()
        self.values, self.length = committed.copy(), len(committed)
        self.wrote, self.others_wrote = np.zeros((2, *committed.shape), bool)
        self.only_appends, self.others_resized, self.others_appended = True, False, False

    def write(self, rng):
        rows, cols = self.values.shape
        (a, b), (c, d) = np.sort(rng.integers(0, rows, 2)), np.sort(rng.integers(0, cols, 2))
        kind = rng.integers(7)
        if kind >= 5:
            new = rng.integers(1 << 40, size=(rng.integers(1, 20), cols))
            self.x.append(new)
            self.values = np.concatenate([self.values, new])
            return
        n = rng.choice([3, 30])
        points = np.divmod(rng.choice(rows * cols, n, replace=False), cols)
        key = [(a, c), np.s_[a : a + 3, c : d + 1], np.s_[a : b + 1 : 5, c], points, a][kind]
        self.x[key] = self.values[key] = rng.integers(1 << 40, size=np.shape(self.values[key]))
        mask = np.zeros(self.values.shape, bool)
        mask[key] = True
        self.wrote |= mask[: self.length]
        self.only_appends = False


@pytest.mark.heavy(seed=[1])
@pytest.mark.slow
@pytest.mark.parametrize(
    "matrix_layout, seed",
    [*itertools.product(LAYOUTS, range(2)), ("atmatrix", 0)],
    indirect=["matrix_layout"],
)
def test_interleaved_transactions_against_a_model(fast_path, matrix_layout, seed):
    rng = np.random.default_rng(seed)
    committed = rng.integers(1 << 40, size=(70, 48))
    x = arraystore.save(fast_path, committed, tile=(16, 32), layout=matrix_layout)
    writers, outcomes = [], set()
    for _ in range(300):
        choice = rng.random()
        if len(writers) < 3:
            writers.append(Writer(fast_path, committed, rng))
            writers[-1].write(rng)
        elif choice < 0.5:
            writer = writers[rng.integers(3)]
            writer.write(rng)
            # A read through the handle would count among the transaction's, and these writes are blind.
            assert_array_equal(internals.unrecorded(writer.x)[...], writer.values)
        elif choice < 0.6:
            x.compact()
            x.vacuum(keep=1)
        elif choice < 0.62:
            x.resize((len(committed) - 1, 48))
            committed = committed[:-1]
            for other in writers:
                other.others_resized = True
        else:
            writer = writers.pop(rng.integers(3))
            added = writer.values[writer.length :]
            clash = writer.others_resized or (writer.wrote & writer.others_wrote).any()
            clash = not writer.only_appends and (clash or (len(added) > 0 and writer.others_appended))
            outcomes.add(bool(clash))
            if clash:
                with pytest.raises(ConflictError):
                    writer.context.__exit__(None, None, None)
            else:
                writer.context.__exit__(None, None, None)
                cells = np.nonzero(writer.wrote)
                committed = np.concatenate([committed, added])
                committed[cells] = writer.values[cells]
                for other in writers:
                    shared = min(other.length, writer.length)
                    other.others_wrote[:shared] |= writer.wrote[:shared]
                    other.others_appended |= len(added) > 0
            writer.x.close()
            x.refresh()
            assert_array_equal(x[...], committed)
    for writer in writers:
        writer.context.__exit__(ValueError, ValueError(), None)
    assert outcomes == {True, False}
    x.verify()
