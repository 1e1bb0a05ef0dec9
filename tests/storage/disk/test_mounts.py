"""Vacuum on a mount whose locks hold within each host, and telling such a mount from a local disk."""

import errno
import fcntl
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import arraystore
from arraystore import ConflictError, Store
from arraystore.storage.disk import mounts
from tools.prove.simulator import Simulator

NOW = timedelta(0)


@pytest.fixture
def clock(monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


@pytest.fixture
def here():
    disk = Simulator(local=False)
    arraystore.save(disk, np.full(50, 1.0))
    return disk


def cold(x):
    arraystore.clear_cache()
    return x[0]


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel's own table is the reference")
def test_each_mount_is_what_the_kernel_lists():
    listed = {}
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, place, kind = line.split()[:3]
        listed[place] = kind
    local = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay"}
    places = listed.keys() & {"/", "/tmp", "/dev/shm", "/proc"}
    assert {place: mounts.is_local(place) for place in places} == {p: listed[p] in local for p in places}
    assert "/proc" in places and not mounts.is_local("/proc/no such folder")


@pytest.mark.parametrize("policy", [False, True])
def test_a_reader_on_another_host_has_the_grace_period(here, clock, policy):
    x = arraystore.save(here, np.full(50, 2.0), overwrite=True, keep=1 if policy else None)
    reader = arraystore.open(here.other_host())
    clock[0] += 86400
    x[:] = 3
    assert policy or x.vacuum(keep=1).held_version == reader.version
    assert cold(reader) == 2
    clock[0] += 7300
    x.attrs["later"] = True
    assert policy or x.vacuum(keep=1).segments_removed
    with pytest.raises(arraystore.VersionExpiredError):
        cold(reader)


def test_a_reader_on_this_host_is_spared_after_the_grace_period_too(here):
    reader, x = arraystore.open(here), arraystore.open(here, "r+")
    x[:] = 2
    for dry_run in (True, False):
        held = x.vacuum(keep=1, older_than=NOW, dry_run=dry_run)
        assert (held.held_version, held.segments_removed) == (1, 0) and held.bytes_waiting
    assert cold(reader) == 1
    reader.close()
    assert x.vacuum(keep=1, older_than=NOW).segments_removed == 1


def test_a_pin_taken_after_floor_was_chosen_stops_the_sweep(here):
    x, readers = arraystore.open(here, "r+"), []
    x[:] = 2
    here.before("link", "versions/3", lambda: readers.append(arraystore.open(here, version=1)))
    for _ in range(2):
        assert x.vacuum(keep=1, older_than=NOW).held_version == 1
        assert cold(readers[0]) == 1
    readers.clear()
    assert x.vacuum(keep=1, older_than=NOW).segments_removed == 1
    x.verify()


def test_a_removed_tag_lasts_as_long_as_its_reader_on_this_host(here):
    x = arraystore.open(here, "r+")
    x.tag("old")
    x[:] = 2
    reader = arraystore.open(here, version="old")
    x.untag("old")
    x.vacuum(keep=1, older_than=NOW)
    assert cold(reader) == 1
    reader.close()
    assert x.vacuum(keep=1, older_than=NOW).segments_removed == 1


def test_a_writer_on_this_host_commits_and_one_on_another_is_told(here):
    x = arraystore.open(here, "r+")

    def overtaken(writer, value):
        with writer.transaction(buffer=1):
            writer[1:] = value
            for _ in range(2):
                x[0] = value
            x.vacuum(keep=1, older_than=NOW)

    overtaken(arraystore.open(here, "r+"), 5)
    with pytest.raises(ConflictError, match="nothing was committed"):
        overtaken(arraystore.open(here.other_host(), "r+"), 6)
    x.verify()
    assert arraystore.open(here)[:2].tolist() == [6, 5]


def test_another_host_never_takes_an_expired_number(here):
    there, x = here.other_host(), arraystore.open(here, "r+")

    def overtake():
        for value in (2, 3):
            x[0] = value
        x.vacuum(keep=1, older_than=NOW)

    there.before("link", "versions/2", overtake)
    with pytest.raises(ConflictError):
        arraystore.open(there, "r+")[1] = 9
    assert arraystore.open(here)[:2].tolist() == [3, 1]


def test_an_empty_store_that_another_host_may_have_open_stays():
    here, others = Simulator(local=False), []

    def fail(done, total):
        others.append(Store(here.other_host(), "r+"))
        raise InterruptedError

    with pytest.raises(InterruptedError):
        arraystore.save(here, np.ones(5), progress=fail)
    others[0].save("x", np.ones(5))
    assert list(Store(here)) == ["x"]


def test_pins_show_on_nfs_where_an_exclusive_lock_needs_a_file_open_for_writing(fast_path, monkeypatch):
    flock = fcntl.flock

    def as_on_nfs(fd, operation):
        reading = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if operation & fcntl.LOCK_EX and reading:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    monkeypatch.setattr(mounts, "file_system", lambda path: None)
    x = arraystore.save(fast_path, np.full(50, 1.0))
    with arraystore.open(fast_path) as reader:
        x[:] = 2
        assert x.vacuum(keep=1).versions_removed == 0
        assert x.vacuum(keep=1, older_than=NOW).held_version == 1 and cold(reader) == 1
    assert x.vacuum(keep=1, older_than=NOW).segments_removed == 1
