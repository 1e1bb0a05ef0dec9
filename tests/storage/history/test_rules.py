"""The rules of docs/reliability.md, each against the race that it closes."""

import errno
import os
import re

import pytest

from arraystore import CorruptionError, StorageError, VersionExpiredError
from arraystore.storage.cleanup.vacuum import vacuum
from arraystore.storage.disk.files import failure
from arraystore.storage.history.access import create_repository, open_repository
from tests.storage.stores import (
    assert_sound,
    bases,
    commit,
    current,
    filled,
    numbers,
    put_value,
    restore,
    value_of,
    write,
)
from tools.prove.simulator import PowerLoss, Simulator


@pytest.fixture
def disk():
    disk = Simulator()
    yield disk
    assert disk.hooks_left == 0, "the race was never staged"


def steps(disk, action):
    start = len(disk.log)
    action()
    return [re.sub(r"-[0-9a-f]{16}", "", f"{call} {path}") for call, path in disk.log[start:]]


def test_1_the_loser_of_a_race_to_create_opens_the_winners_store(disk):
    disk.before("rename", "versions", lambda: filled(disk, 1))
    assert current(create_repository(disk)) == b"value 1"
    assert sorted(disk.names("")) == ["segments", "versions"]


def test_2_a_pin_taken_just_too_late_does_not_count(disk):
    repo = filled(disk, 1)
    disk.before("lock", "versions/1", lambda: (write(repo, b"two").release(), vacuum(repo, keep=1)))
    assert repo.newest().version.number == 2
    disk.before("lock", "versions/2", lambda: (write(repo, b"three").release(), vacuum(repo, keep=1)))
    with pytest.raises(VersionExpiredError):
        repo.pin(2)


def test_2_readers_change_nothing(disk):
    repo = filled(disk, 2)
    assert steps(disk, lambda: (current(open_repository(disk)), repo.history(), assert_sound(repo))) == []


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_2_a_child_that_lets_go_does_not_unpin_its_parent(tmp_path):
    repo = filled(tmp_path, 2)
    pinned = repo.pin(1)
    if (pid := os.fork()) == 0:
        pinned.release()
        os._exit(0)
    os.waitpid(pid, 0)
    assert vacuum(repo, keep=1).held_version == 1
    del pinned
    assert vacuum(repo, keep=1).held_version is None


def test_2_without_locks_everything_carries_on():
    repo = filled(Simulator(locks=False), 2)
    with repo.turn():
        repo.tag("t", write(repo, b"three"))
    assert_sound(repo)
    assert vacuum(repo, keep=1).held_version == 0  # by the grace period; see ../cleanup/test_floor.py
    assert numbers(repo) == [0, 1, 2, 3]


def test_3_a_write_in_progress_keeps_its_segments(disk):
    repo = filled(disk, 1)
    base = repo.newest()
    sink = repo.sink(base)
    root = put_value(sink, b"slow")
    base.release()
    for value in (b"two", b"three"):
        write(repo, value)
    assert vacuum(repo, keep=1).held_version == 1
    commit(repo, repo.newest(), sink, {"x": root})
    vacuum(repo, keep=1)
    assert (current(repo), bases(repo)) == (b"slow", [1])


def test_4_the_order_of_a_commit(disk):
    repo = filled(disk, 1)
    assert steps(disk, lambda: write(repo, b"two"))[4:] == [
        "create versions/.tmp-1",
        "write versions/.tmp-1",
        "sync segments/1",
        "sync_folder segments",
        "sync versions/.tmp-1",
        "link versions/2",
        "remove versions/.tmp-1",
        "sync_folder versions",
        "note versions/2.ok",
        "note versions/HEAD",
    ]


def test_4_a_link_that_worked_but_reported_failure(disk, monkeypatch):
    repo, link = filled(disk, 0), disk.link

    def lying_link(source, target):
        link(source, target)
        raise failure(errno.EEXIST, "link", target)

    monkeypatch.setattr(disk, "link", lying_link)
    assert write(repo, b"once").version.number == 1
    assert current(repo) == b"once"


def test_4_a_failed_sync_ends_writing_until_reopened(disk):
    repo = filled(disk, 1)
    disk.before("sync", "segments/.*", lambda: disk.fail_at(0, errno.EIO))
    with pytest.raises(StorageError):
        write(repo, b"lost")
    for call in (lambda: write(repo, b"x"), lambda: repo.tag("t", repo.pin(1)), lambda: vacuum(repo, keep=1)):
        with pytest.raises(StorageError, match="open it again"):
            call()
    assert current(repo) == b"value 1"
    assert write(open_repository(disk), b"two").version.number == 2


def test_5_what_a_reader_saw_survives_a_power_loss(disk):
    repo = filled(disk, 1)
    disk.before("sync_folder", "versions", lambda: disk.crash_at(0))
    with pytest.raises(PowerLoss):
        write(repo, b"two")
    killed = disk.after_kill()
    assert current(open_repository(killed.after_power_loss())) == b"value 1"
    assert current(open_repository(killed)) == b"two"
    assert current(open_repository(killed.after_power_loss())) == b"two"


def test_5_a_lost_newest_version_is_not_a_rollback(disk):
    repo = filled(disk, 2)
    known = repo.pin(1)
    disk.remove("versions/2")
    for call in (repo.newest, lambda: repo.newest(known), lambda: vacuum(repo, keep=1)):
        with pytest.raises(CorruptionError, match="versions/2"):
            call()


def test_6_the_loser_of_a_commit_goes_on_with_its_sink(disk):
    repo = filled(disk, 1)
    sink = repo.sink(repo.newest())
    mine = put_value(sink, b"mine")
    disk.before("link", "versions/2", lambda: write(repo, b"winner"))
    assert commit(repo, repo.newest(), sink, {"y": mine}) is None
    winner = repo.newest()
    commit(repo, winner, sink, winner.version.roots | {"y": mine, "z": sink.put(b"written later")})
    survivor = open_repository(disk.after_power_loss())
    assert (current(survivor), numbers(survivor)) == (b"winner", [0, 1, 2, 3])
    assert_sound(survivor)


def test_7_tagging_holds_its_source(disk):
    repo = filled(disk, 3)
    source = repo.pin(1)
    disk.before("link", "tags/t", lambda: (source.release(), vacuum(repo, keep=1)))
    repo.tag("t", source)
    vacuum(repo, keep=1)
    assert (value_of(repo, repo.pin("t").version), numbers(repo)) == (b"value 1", [3])


@pytest.mark.parametrize("use", ["restore", "tag"])
@pytest.mark.parametrize("moment", [("names", "tags"), ("read", "tags/t"), ("names", "segments")])
def test_7_a_tag_that_is_used_and_removed_during_a_vacuum(disk, use, moment):
    repo = filled(disk, 3)
    repo.tag("t", repo.pin(1))

    def meanwhile():
        source = repo.pin("t")
        repo.untag("t")
        restore(repo, source) if use == "restore" else repo.tag("u", source)
        source.release()
        vacuum(repo, keep=1)

    disk.before(*moment, meanwhile)
    vacuum(repo, keep=1)
    assert value_of(repo, repo.pin(4 if use == "restore" else "u").version) == b"value 1"


def test_7_a_removed_tag_lasts_as_long_as_its_reader(disk):
    repo = filled(disk, 2)
    repo.tag("t", repo.pin(1))
    reader = repo.pin("t")
    repo.untag("t")
    vacuum(repo, keep=1)
    assert value_of(repo, reader.version) == b"value 1"
    reader.release()
    vacuum(repo, keep=1)
    assert (bases(repo), disk.names("retired")) == ([1], [])


def test_8_expiry_goes_oldest_first_and_around_a_pin(disk):
    repo = filled(disk, 4)
    reader = repo.pin(2)
    assert steps(disk, lambda: vacuum(repo, keep=1))[:6] == [
        step
        for n in (0, 1)
        for step in (f"remove versions/{n}.ok", "sync_folder versions", f"remove versions/{n}")
    ]
    held = vacuum(repo, keep=1)
    assert (held.held_version, held.bytes_freed, numbers(repo)) == (2, 0, [2, 4])
    reader.release()
    assert vacuum(repo, keep=1).bytes_freed == held.bytes_waiting + len(b"SKIPPED \n") + 32


def test_9_a_write_that_begins_during_the_sweep_is_spared(disk):
    repo = filled(disk, 2)
    disk.before("names", "segments", lambda: write(repo, b"three"))
    vacuum(repo, keep=1)
    assert (current(repo), bases(repo)) == (b"three", [1, 2])


@pytest.mark.parametrize("victim", ["versions/3", "tags/t", "segment", "gap"])
def test_9_anything_unreadable_stops_the_sweep(disk, victim):
    repo = filled(disk, 4)
    repo.tag("t", repo.pin(3))
    if victim == "gap":
        disk.remove("versions/3")
        disk.remove("versions/3.ok")
    else:
        segment = f"segments/{max(disk.names('segments'))}"
        disk.note(segment if victim == "segment" else victim, bytes(40))
    with pytest.raises(CorruptionError):
        vacuum(repo, keep=3)
    assert bases(repo) == [0, 1, 2, 3]
