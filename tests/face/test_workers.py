"""Handles in other processes, and the versions that handles keep from vacuum."""

import gc
import multiprocessing
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore import InvalidError, Loader, Store, VersionExpiredError

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

VALUES = np.arange(4000 * 64).reshape(4000, 64)


@pytest.fixture
def x(tmp_path, layout):
    return arraystore.save(tmp_path / "x.arr", VALUES, tile=(500, 64), layout=layout)


def _answer(pipe, work, arguments):
    try:
        pipe.send(work(*arguments))
    except Exception as error:
        pipe.send(error)


def in_children(method, work, *calls):
    """What `work` returns or raises for each tuple of arguments. Under fork they are inherited, not pickled."""
    context = multiprocessing.get_context(method)
    pipes = [context.Pipe(duplex=False) for _ in calls]
    children = [
        context.Process(target=_answer, args=(pipe[1], work, call))
        for pipe, call in zip(pipes, calls, strict=True)
    ]
    for child in children:
        child.start()
    try:
        assert all(pipe[0].poll(60) for pipe in pipes), "a child hangs"
        return [pipe[0].recv() for pipe in pipes]
    finally:
        for child in children:
            child.kill()
            child.join()


def share_of_epoch(x, loader, worker):
    rows = np.concatenate(list(loader)[worker::2])
    x[worker, 0] = -1
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.heavy("btree", "labtree")
def test_workers_beside_a_parent_that_prefetches(x, method):
    assert x[7, 0] == VALUES[7, 0]
    arraystore.clear_cache()
    running = iter(Loader(x, batch_size=100, shuffle=True, seed=1))
    first = next(running)
    loader = Loader(x, batch_size=100, shuffle=True, seed=0)
    for parts in (
        in_children(method, share_of_epoch, (x, loader, 0), (x, loader, 1)),
        [first, *running],
    ):
        rows = np.concatenate(parts)
        assert_array_equal(rows[rows[:, 0].argsort()], VALUES)
    x[2, 0] = -1
    assert x[:4, 0].tolist() == [-1, -1, -1, VALUES[3, 0]]


@pytest.mark.slow
def test_forks_while_other_threads_read_and_write(x):
    stop = threading.Event()

    def busy():
        while not stop.is_set():
            x[0, 0] = 5
            arraystore.clear_cache()
            x[::3]

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(busy)
        try:
            for n in range(10):
                assert in_children("fork", lambda n: x.append(x[1] + n), (n,)) == [4000 + n]
        finally:
            stop.set()
        running.result()


def test_a_child_cannot_continue_its_parents_transaction(x):
    context = x.transaction(buffer=1)
    with context:
        x[:1000] = 1
        attempts = [
            lambda: x.__setitem__((0, 0), 2),
            lambda: x.append(VALUES[0]),
            lambda: context.__exit__(None, None, None),
        ]
        for error in in_children("fork", lambda attempt: attempt(), *zip(attempts)):
            assert isinstance(error, InvalidError) and "parent's transaction" in str(error)
        in_children("fork", context.__exit__, (ValueError, ValueError(), None))
        assert in_children("fork", lambda: arraystore.open(x.path)[0, 1], ()) == [VALUES[0, 1]]
    arraystore.clear_cache()
    assert (x[:1000] == 1).all()


def test_a_child_is_free_of_the_transactions_of_other_threads(x):
    def read_on_new_threads():
        barrier = threading.Barrier(8)
        with ThreadPoolExecutor(8) as pool:  # one of them is given the identity of the parent's thread
            return set(pool.map(lambda _: (barrier.wait(), x[0, 1])[1], range(8)))

    context = x.transaction()
    with ThreadPoolExecutor(1) as other:
        other.submit(context.__enter__).result()
        assert in_children("fork", read_on_new_threads, ()) == [{1}]
        other.submit(context.__exit__, None, None, None).result()


def test_a_pickle_keeps_its_version_and_mode(x):
    writable, reading = pickle.dumps(x), pickle.dumps(arraystore.open(x.path))
    x[0] = -1
    assert pickle.loads(writable)[0, 0] == pickle.loads(reading)[0, 0] == 0
    with pytest.raises(arraystore.ReadOnlyError):
        pickle.loads(reading)[0] = 1
    pickle.loads(writable)[1] = -2
    assert arraystore.open(x.path)[:2, 0].tolist() == [-1, -2]


def test_a_pickle_of_a_version_that_is_gone_or_different_raises(x):
    x.tag("t")
    path, tagged = x.path, pickle.dumps(arraystore.open(x.path, version="t"))
    pickles = [pickle.dumps(each) for each in (x, Store(path), Loader(x, batch_size=9))]
    x[0] = -1
    x.vacuum(keep=1)
    assert pickle.loads(tagged)[0, 0] == 0
    x.untag("t")
    for change in (
        lambda: None,
        lambda: x.tag("t"),
        lambda: shutil.rmtree(path),
        lambda: arraystore.save(path, VALUES).tag("t"),
    ):
        change()
        for data in (tagged, *pickles):
            handle = pickle.loads(data)  # raising here would kill a Pool's worker, and hang its task
            with pytest.raises(VersionExpiredError):
                list(handle)


def test_uncommitted_writes_cannot_be_pickled(x):
    store = Store(x.path, "r+")
    for write in (lambda: store["data"].append(VALUES[0]), lambda: store.attrs.update(k=1)):
        with store.transaction():
            write()
            with pytest.raises(InvalidError, match="uncommitted"):
                pickle.dumps(store)


def conflict(x):
    with suppress(arraystore.ConflictError), x.transaction():
        x[0] = 1
        arraystore.open(x.path, "r+")[0] = 2


def bad_rows(x):
    with suppress(ValueError, TypeError):
        x.append(VALUES + 0.5)


def failing_source(x):
    class Source:
        shape, dtype = VALUES.shape, VALUES.dtype

        def __getitem__(self, key):
            raise ZeroDivisionError

    with suppress(ZeroDivisionError):
        x[...] = Source()


def damage(x, read):
    file = max(Path(x.path, "segments").iterdir(), key=lambda each: each.stat().st_size)
    data = file.read_bytes()
    file.write_bytes(bytes(len(data) // 2) + data[len(data) // 2 :])
    arraystore.clear_cache()
    with suppress(arraystore.CorruptionError):
        read()
        pytest.fail("the damage went unnoticed")
    file.write_bytes(data)


USES = {
    "reads": lambda x: (x[...], x[3, 3], x[[5, 1]], x @ np.ones(64), x.T @ np.ones(4000), dict(x.attrs)),
    "writes": lambda x: (x.__setitem__(0, 1), x.append(VALUES[:9]), x.resize((90, 9)), x.restore(1)),
    "upkeep": lambda x: (x.__setitem__(0, 1), x.compact(), x.stats(), x.verify(), x.history()),
    "epoch": lambda x: list(Loader(x, batch_size=100, shuffle=True)),
    "unfinished epoch": lambda x: next(iter(Loader(x, batch_size=100))),
    "conflict": conflict,
    "bad rows": bad_rows,
    "failing source": failing_source,
    "failed verify": lambda x: damage(x, x.verify),
    "failed read": lambda x: damage(x, lambda: x[...]),
    "failed product": lambda x: damage(x, lambda: x @ np.ones(64)),
    "failed epoch": lambda x: damage(x, lambda: list(Loader(x, batch_size=100))),
}


@pytest.mark.sampled
@pytest.mark.parametrize("use", USES)
def test_old_versions_are_let_go_without_the_cycle_collector(x, use):
    gc.disable()
    try:
        USES[use](x)
        x.attrs["k"] = 1
        assert x.vacuum(keep=1).held_version is None
    finally:
        gc.enable()


def test_a_reader_or_a_loader_keeps_its_version(x):
    reader, loader = arraystore.open(x.path), Loader(x, batch_size=4000)
    x[...] = 0
    assert x.vacuum(keep=1).held_version == reader.version
    reader.close()
    assert x.vacuum(keep=1).bytes_waiting > 0
    arraystore.clear_cache()
    assert_array_equal(*loader, VALUES)
    del loader
    assert x.vacuum(keep=1).bytes_freed > 0


def test_a_childs_exit_does_not_release_the_parents_version(x):
    reader = arraystore.open(x.path)
    in_children("fork", reader.close, ())
    x[...] = 0
    assert x.vacuum(keep=1).held_version == reader.version


def test_a_policy_is_applied_by_every_kind_of_commit(tmp_path, layout):
    x = arraystore.save(tmp_path / "x.arr", VALUES, layout=layout, keep=1)
    for commit in (lambda: x.__setitem__(0, 1), x.compact, lambda: x.restore(x.version)):
        commit()
        x.refresh()
        assert len(x.history()) == 1
