"""Other threads and processes beside a transaction: they join it, or they do not write."""

import contextlib
import copy
import multiprocessing
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import arraystore
from arraystore import ConflictError, InvalidError, ReadOnlyError, Store, VersionExpiredError
from tests import internals


@pytest.fixture
def x(fast_path, monkeypatch):
    internals.replace(monkeypatch, transaction_wait_seconds=0.2)
    return arraystore.create(fast_path, 100, int)


def with_pool(x):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: x.__setitem__(i, 1), range(100)))


def with_dask(x):
    da.store(da.ones(100, int, chunks=10), x, lock=False)


def with_dask_reading_too(x):
    da.store(da.from_array(x, chunks=10) + 1, x)


WAYS = pytest.mark.parametrize("write", [with_pool, with_dask, with_dask_reading_too])


@WAYS
def test_joined_writes_commit_and_roll_back_together(x, write):
    with pytest.raises(KeyError), x.transaction(shared=True):
        write(x)
        assert (x.sum(), arraystore.open(x.path).sum()) == (100, 0)
        raise KeyError
    assert (x.sum(), arraystore.open(x.path).version) == (0, 1)
    with x.transaction(shared=True):
        write(x)
    assert (arraystore.open(x.path).sum(), x.version) == (100, 2)


@WAYS
def test_without_sharing_the_error_names_both_remedies(x, write):
    with pytest.raises(ConflictError, match=r"shared=True.*another handle"), x.transaction():
        write(x)
    assert arraystore.open(x.path).version == 1


@pytest.mark.parametrize("shared", [False, True])
def test_dask_writes_for_the_thread_that_called_it(x, shared):
    with x.transaction(shared=True) if shared else contextlib.nullcontext():
        assert da.from_array(x, chunks=10).sum().compute() == 0
        x[...] = 5
        x.sum()
        with_dask(x)
        x[0] = 2
    assert x.sum() == 101


def test_dask_still_conflicts_with_other_handles_and_threads(x):
    arraystore.open(x.path, "r+")[...] = 5
    with pytest.raises(ConflictError):
        da.store(da.from_array(x, chunks=100) + 1, x)
    with ThreadPoolExecutor(1) as pool:
        value = x[0]
        pool.submit(with_dask, x).result()
    with pytest.raises(ConflictError):
        x[0] = value + 1


def test_a_joined_write_ends_what_its_thread_had_read(x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(x.sum).result()
        with x.transaction(shared=True):
            pool.submit(x.__setitem__, 0, 1).result()
        pool.submit(x.__setitem__, 0, 2).result()
    assert x[0] == 2


@pytest.mark.parametrize("shared", [False, True])
def test_tasks_that_outlast_a_failure_do_not_write_after_the_rollback(x, shared):
    begun, ended = threading.Event(), threading.Event()

    def chunk(values, block_id):
        if block_id == (0,):
            begun.wait(10)
            raise KeyError
        begun.set(), ended.wait(10)
        return values

    values = da.ones(100, dtype=int, chunks=50).map_blocks(chunk, meta=np.empty(0, int))
    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(KeyError), x.transaction(shared=shared):
            da.store(values, x, scheduler=pool, chunksize=1)
        ended.set()
    assert arraystore.open(x.path).version == 1


def test_a_statement_waits_for_a_short_transaction(fast_path):
    x = arraystore.create(fast_path, 2, int)
    with ThreadPoolExecutor(1) as pool:
        with x.transaction():
            x[0] = 1
            later = pool.submit(x.__setitem__, 0, 2)
            time.sleep(0.05)
        later.result()
    assert x[0] == 2


def test_threads_may_each_have_a_transaction_and_compact(x):
    def own():
        with x.transaction():
            x[1] = 2
        x.compact()

    with x.transaction(), ThreadPoolExecutor(1) as pool:
        x[0] = 1
        pool.submit(own).result()
    assert x[:2].tolist() == [1, 2]


@pytest.mark.slow
def test_joined_threads_lose_no_update_among_themselves(x):
    def count(own):
        for _ in range(40):
            x[own] += 1
            for update in (lambda: x.__setitem__(9, x[9] + 1), lambda: x.attrs.update(n=x.attrs["n"] + 1)):
                while True:
                    with contextlib.suppress(ConflictError):
                        update()
                        break
            with x.transaction():
                x[8] += 1

    with x.transaction(shared=True), ThreadPoolExecutor(3) as pool:
        x.attrs["n"] = 0
        list(pool.map(count, range(3)))
        value = x[7]
        pool.submit(x.__setitem__, 7, 100).result()
        with pytest.raises(ConflictError):
            x[7] = value + 1
    assert (x[[0, 1, 2, 7, 8, 9]].tolist(), x.attrs["n"]) == ([40, 40, 40, 100, 120, 120], 120)


def test_every_kind_of_statement_joins(fast_path):
    store = Store(fast_path, "a")
    store.create("rows", (0, 2), int)

    def work(i):
        store.save(f"part{i}", np.full(3, i)).attrs["by"] = i
        start = store["rows"].append([i, i])
        assert store["rows"][start].tolist() == [i, i] and store[f"part{i}"].nnz == 3 * bool(i)

    with store.transaction(shared=True), ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(6)))
    assert (len(store), store.version, sorted(store["rows"][:, 0])) == (7, 2, list(range(6)))


def test_savepoints_inside_a_shared_transaction(x):
    def failing():
        with contextlib.suppress(KeyError), x.transaction():
            x[1] = 5
            raise KeyError

    with x.transaction(shared=True), ThreadPoolExecutor(1) as pool:
        x[0] = 7
        pool.submit(failing).result()
        with contextlib.suppress(KeyError), x.transaction():
            with_pool(x)
            raise KeyError
        assert x.sum() == pool.submit(x.sum).result() == 7
    with x.transaction(), pytest.raises(InvalidError, match="outer"), x.transaction(shared=True):
        pass


def test_a_joined_threads_read_conflicts_with_another_writer(x):
    with pytest.raises(ConflictError), x.transaction(shared=True), ThreadPoolExecutor(1) as pool:
        x[0] = pool.submit(x.__getitem__, 50).result() + 1
        arraystore.open(x.path, "r+")[50] = 9


def test_a_statement_may_wait_for_other_threads_reads(x):
    with x.transaction(shared=True):
        x[:] = 1
        x[:] = da.from_array(x, chunks=10) * 3
    assert x.sum() == 300


def test_the_commit_waits_for_a_statement_under_way(x):
    begun = threading.Event()

    def slow():
        with x.transaction():
            begun.set()
            time.sleep(0.1)
            x[0] = 1

    with ThreadPoolExecutor(1) as pool, x.transaction(shared=True):
        pool.submit(slow)
        begun.wait()
    assert (arraystore.open(x.path)[0], x.version) == (1, 2)


def test_an_expression_of_uncommitted_writes_outlives_a_commit_but_not_a_rollback(fast_path):
    x = arraystore.create(fast_path, 500_000, keep=1)
    with x.transaction(buffer="1MB"):
        x[:] = 1
        committed = x + 1
    with contextlib.suppress(KeyError), x.transaction(buffer="1MB"):
        x[:] = 5
        undone = x + 1
        raise KeyError
    x[:] = 0
    assert committed.sum().compute() == 1_000_000
    with pytest.raises(InvalidError, match="rolled back"):
        undone.sum().compute()


def test_a_handle_pickled_in_a_transaction_reads_but_does_not_write(x):
    with x.transaction():
        sent = pickle.loads(pickle.dumps(x))
    assert sent.sum() == 0
    with pytest.raises(ReadOnlyError, match="survive a rollback"):
        sent[0] = 1


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: xr.DataArray(x).copy(deep=True), lambda x: xr.DataArray(x).load()]
)
def test_editing_a_copy_never_reaches_the_store(x, copied):
    other = copied(x)
    for key in (0, slice(2, 5), [1, 3]):
        with pytest.raises(ReadOnlyError, match=r"x\[\.\.\.\]"):
            other[key] = -1
    assert_array_equal(np.asarray(other), np.zeros(100))
    assert arraystore.open(x.path).version == 1


def test_a_pool_task_whose_version_has_expired_raises(fast_path):
    x = arraystore.save(fast_path, np.zeros(4), keep=1)
    late = pickle.dumps(x)
    x[0] = 1
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(VersionExpiredError):
        pool.apply_async(np.sum, (Pickled(late),)).get(60)


class Pickled:
    """Unpickles as what was pickled earlier."""

    def __init__(self, data):
        self.data = data

    def __reduce__(self):
        return pickle.loads, (self.data,)
