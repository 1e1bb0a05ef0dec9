"""Kills, power loss and full disks: a sample of `python -m tools.prove.crashes`, and cases beside it."""

import errno
import os
from datetime import timedelta

import numpy as np
import pytest

import arraystore
from arraystore import StorageError, Store
from tests import internals
from tools.prove.kills import kills
from tools.prove.mounting import mounted
from tools.prove.scenarios import KINDS, scenarios
from tools.prove.simulator import PowerLoss, Simulator
from tools.prove.sweeps import Sweep
from tools.prove.syncs import UNNOTICED, find_syncs, notice

START = np.random.default_rng(0).integers(1 << 60, size=(48, 32))


@pytest.fixture
def start(layout):
    disk = Simulator()
    with Store(disk, "a") as store:
        store.save("y", np.arange(48), layout=layout)
        x = store.save("x", START, tile=(16, 32), layout=layout)
        store.tag("old")
        x[5:40] = 1
        x[[3, 44], [2, 9]] = 2
    return disk.after_power_loss()


def contents(disk):
    arraystore.clear_cache()
    with Store(disk) as store:
        store.verify()
        return {name: store[name][...].tolist() for name in store}, dict(store.attrs)


@pytest.mark.slow
@pytest.mark.parametrize("turn", range(len(KINDS)), ids=[str(kind) for kind in KINDS])
def test_a_sample_of_the_sweep(tmp_path, turn, thorough):
    """Each kind of array takes a quarter of the scenarios, or with --thorough all."""
    every = list(scenarios(KINDS[turn], tmp_path).values())
    for scenario in every if thorough else every[turn % 4 :: 4]:
        sweep = Sweep(scenario, tmp_path, seed=turn, limit=3)
        assert sweep.crashes() and sweep.double_crashes() and sweep.errors()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "kind"),
    list(zip(["spill", "compaction", "vacuum without locks", "import"], KINDS[::2], strict=True)),
    ids=str,
)
def test_real_kills(fast_folder, name, kind):
    assert kills(scenarios(kind, fast_folder)[name], fast_folder, 2) == 2


@pytest.mark.slow
def test_the_sweep_fails_without_a_sync(tmp_path):
    found = find_syncs(tmp_path)
    assert UNNOTICED.keys() < found.keys()
    for sync in (
        "sink.sync: segments",
        "tags.publish_tag: tags",
        "expiry._expire: versions",
        "log.commit: versions/*",
    ):
        assert notice(sync, found[sync], tmp_path)


def test_a_commit_outlives_an_import_that_died_before_its_last_sync(tmp_path):
    np.save(tmp_path / "m.npy", START)
    path, machine = tmp_path / "x.arr", Simulator()
    machine.make_folder("")
    machine.before("sync_folder", "", lambda: machine.crash_at(0))
    with mounted(machine, tmp_path), pytest.raises(PowerLoss):
        arraystore.import_file(tmp_path / "m.npy", path)
    with mounted(survivor := machine.after_kill(), tmp_path):
        arraystore.open(path, "r+")[0] = 7
    with mounted(survivor.after_power_loss(), tmp_path):
        assert arraystore.open(path)[:2].tolist() == [[7] * 32, START[1].tolist()]


def test_writes_are_refused_after_a_failed_sync(start):
    store, before = Store(start, "r+"), contents(start)
    start.before("sync", r"segments/.*|.*\.log", lambda: start.fail_at(0, errno.EIO))
    with pytest.raises(StorageError, match="cannot sync"):
        store["x"][0] = 7
    with pytest.raises(StorageError, match="open it again"):
        store["x"][0] = 7
    assert contents(start) == before
    Store(start, "r+")["x"][0] = 7
    assert contents(start.after_power_loss())[0]["x"][0] == [7] * 32


def test_a_failed_sync_of_a_tombstone_is_not_hidden_by_the_clean_up(start):
    def break_disk():
        start.fail_at(0, errno.EIO, lasting=True)

    start.locks = False
    start.before("remove", r"versions/0\.ok", lambda: start.before("sync", ".*", break_disk))
    with pytest.raises(StorageError, match="cannot sync"):
        Store(start, "r+").vacuum(keep=1, older_than=timedelta(0))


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


@pytest.mark.parametrize("offset", [2**31 - 100, 2**32 - 100])
def test_blocks_far_into_a_segment(path, matrix_layout, offset, monkeypatch):
    begin = internals.find("start_segment")

    def begin_with_a_hole(self, lane):
        segment = begin(self, lane)
        segment.size = os.lseek(segment.writer._fd, offset, os.SEEK_SET)
        return segment

    with monkeypatch.context() as patch:
        internals.replace(
            patch, segment_bytes=2**33, least_segment_bytes=2**33, start_segment=begin_with_a_hole
        )
        x = arraystore.save(path, START, tile=(16, 32), layout=matrix_layout)
    (segment,) = (path / "segments").iterdir()
    assert segment.stat().st_size > offset + 100
    arraystore.clear_cache()
    assert np.array_equal(x[...], START) and np.array_equal(x[[47, 0]], START[[47, 0]])
    x.verify()
    x.compact()
    x.vacuum(keep=1)
    arraystore.clear_cache()
    assert not segment.exists() and np.array_equal(x[...], START)
