"""Kills, power loss and full disks: the store opens, and shows a whole commit."""

import errno
import itertools
import signal
import subprocess
import sys

import numpy as np
import pytest

import arraystore
from arraystore import StorageError, Store
from tools.prove.simulator import Simulator, crashes

START = np.random.default_rng(0).integers(1 << 60, size=(48, 32))


@pytest.fixture
def start(layout):
    return disk_with(layout, layout)


def disk_with(matrix_layout, layout):
    disk = Simulator()
    with Store(disk, "a") as store:
        store.save("y", np.arange(48), layout=layout)
        x = store.save("x", START, tile=(16, 32), layout=matrix_layout)
        store.tag("old")
        x[5:40] = 1
        x[[3, 44], [2, 9]] = 2
    return disk.after_power_loss()


def contents(disk):
    arraystore.clear_cache()
    with Store(disk) as store:
        store.verify()
        return {name: store[name][...].tolist() for name in store}, dict(store.attrs)


def write(store):
    store["x"][10:30, 3:] = 7


def spill(store):
    with store.transaction(buffer=1):
        for row in range(0, 48, 8):
            store["x"][row : row + 4] = row
        store["y"][3] = -1
        store.attrs["done"] = True


def append(store):
    with store.transaction():
        store["x"].append(START[:20], at=48)
        store["y"].append(np.arange(20))


def rebase(store):
    with store.transaction():
        write(store)
        Store(store._session.repo.files, "r+").compact()


def vacuum(store):
    store.compact()
    store.vacuum(keep=1)


def restore_and_forget(store):
    store.restore("old")
    store.untag("old")
    store.vacuum(keep=1)


ACTIONS = {
    "write": write,
    "spill": spill,
    "append": append,
    "rebase": rebase,
    "shrink": lambda store: store["x"].resize((20, 20)),
    "compact": lambda store: store.compact(),
    "vacuum": vacuum,
    "restore": restore_and_forget,
    "policy": lambda store: store.save("x", START[::-1], overwrite=True, keep=1),
}


def old_and_new(start, action):
    done = start.after_kill()
    action(Store(done, "r+"))
    return contents(start), contents(done)


@pytest.mark.parametrize("name", ACTIONS)
@pytest.mark.heavy("btree")
def test_a_crash_at_each_step(start, name):
    action = ACTIONS[name]
    old, new = old_and_new(start, action)
    for disk, finished in crashes(start, lambda disk: action(Store(disk, "r+")), seeds=2):
        found = contents(disk)
        assert found == new or (found == old and not finished)
        store = Store(disk, "r+")
        if found == old:
            action(store)
        store.vacuum(keep=1)
        assert contents(disk) == new


def test_a_crash_while_saving_to_a_new_store(layout):
    def save(disk):
        arraystore.save(disk, START, layout=layout, overwrite=True)

    whole = {"data": START.tolist()}, {}
    for disk, finished in crashes(Simulator(), save, seeds=2):
        Store(disk, "a").close()
        assert contents(disk) == whole or (contents(disk) == ({}, {}) and not finished)
        save(disk)
        assert contents(disk) == whole


@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.parametrize("name", ["write", "spill", "append", "compact", "policy"])
@pytest.mark.heavy("btree")
def test_a_full_disk_at_each_step(start, name, lasting):
    action = ACTIONS[name]
    old, new = old_and_new(start, action)
    for step in itertools.count():
        disk = start.after_kill()
        store = Store(disk, "r+")
        disk.log.clear()
        disk.fail_at(step, lasting=lasting)
        try:
            action(store)
        except StorageError as error:
            assert error.errno == errno.ENOSPC
            sync_failed = "cannot sync" in str(error)
        else:
            assert contents(disk.after_power_loss(step)) == new
            if len(disk.log) <= step:
                break
            continue
        assert contents(disk.after_power_loss(step)) in (old, new)
        assert store["x"][...].tolist() == old[0]["x"]
        disk.heal()
        if sync_failed:
            with pytest.raises(StorageError, match="open it again"):
                action(store)
            store = Store(disk, "r+")
        else:
            assert contents(disk) == old
        if contents(disk) == old:
            action(store)
            assert contents(disk.after_power_loss(step)) == new


def test_an_at_matrix_through_crashes_and_a_full_disk():
    """Only for the actions in which a layout has most to do."""
    start = disk_with(arraystore.ATMatrix(block=8, fanout=4), "fragments")
    for name in ("write", "shrink"):
        test_a_crash_at_each_step(start, name)
    test_a_full_disk_at_each_step(start, "append", lasting=False)


def test_a_transaction_goes_on_after_a_statement_meets_a_full_disk(start):
    store, (expected, _) = Store(start, "r+"), contents(start)
    with store.transaction(buffer=1):
        store["x"][0, 0] = expected["x"][0][0] = 5
        start.fail_at(2, lasting=True)
        with pytest.raises(StorageError):
            store["x"].append(START)
        start.heal()
        store["x"][1] = expected["x"][1] = [6] * 32
    assert contents(start.after_power_loss())[0] == expected


def test_vacuum_makes_room_on_a_full_disk(start):
    store = Store(start, "r+")
    store.untag("old")
    store["x"][...] = 3
    start.capacity = start.used_bytes()
    with pytest.raises(StorageError, match="vacuum"):
        store["x"][0] = 4
    assert store.vacuum(keep=1).bytes_freed > START.nbytes // 2
    store["x"][0] = 4
    assert contents(start)[0]["x"][:2] == [[4] * 32, [3] * 32]


WRITER = """
import sys, arraystore
store = arraystore.Store(sys.argv[1], "r+")
while True:
    with store.transaction(buffer=1):
        n = len(store["log"])
        store["x"][:40] = n
        store["x"][40:] = n
        store["log"].append(n)
    print(n, flush=True)
    store.compact()
"""


@pytest.mark.heavy("btree")
def test_real_kills(tmp_path, layout):
    path = tmp_path / "x.arr"
    arraystore.create(path, (64, 64), int, name="x", layout=layout, keep=2)
    arraystore.create(path, 0, int, name="log", layout=layout)
    for commits in (1, 4, 9):
        with subprocess.Popen([sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE) as writer:
            lines = [writer.stdout.readline() for _ in range(commits)]
            writer.kill()
            acknowledged = int([*lines, *writer.stdout][-1])
        assert writer.returncode == -signal.SIGKILL
        with Store(path, "r+") as store:
            last = len(store["log"]) - 1
            assert last in (acknowledged, acknowledged + 1)
            assert store["log"][...].tolist() == list(range(last + 1))
            assert (store["x"][...] == last).all()
            assert store.vacuum(keep=1).held_version is None
            store.verify()
