"""Vacuum without locks, against the races that FLOOR closes: on a disk that has no locks, and in a bucket."""

import time
from datetime import timedelta

import pytest

import arraystore
from arraystore import ConflictError, CorruptionError, StorageError, VersionExpiredError
from arraystore.storage.cleanup.vacuum import vacuum
from arraystore.storage.disk.files import write_synced
from arraystore.storage.history.access import open_repository
from arraystore.storage.history.tags import list_retired
from arraystore.storage.history.versions import encode_version, temporary_path
from tests.storage.stores import (
    assert_sound,
    bases,
    commit,
    current,
    file_of,
    filled,
    numbers,
    put_value,
    value_of,
    write,
)
from tools.prove.simulator import PowerLoss, Simulator


@pytest.fixture(params=["simulator", "s3"])
def place(request):
    return Simulator(locks=False) if request.param == "simulator" else request.getfixturevalue("s3_path")


def sweep(repo, keep=1, **options):
    return vacuum(repo, keep=keep, older_than=timedelta(0), **options)


def restore(repo, source):
    parent = repo.newest()
    options = {"body": {}, "operation": "restore", "keep": None, "sources": [source]}
    return repo.commit(parent, repo.sink(parent), roots=source.version.roots, **options)


def test_versions_become_tombstones_and_their_segments_go(place):
    repo = filled(place, 3)
    planned = sweep(repo, 2, dry_run=True)
    assert numbers(repo) == [0, 1, 2, 3]
    done = sweep(repo, 2)
    assert (done.versions_removed, done.segments_removed, done.bytes_freed) == (2, 1, planned.bytes_freed)
    assert (numbers(repo), bases(repo), current(repo)) == ([2, 3, 4], [1, 2], b"value 3")
    with pytest.raises(VersionExpiredError, match=r"version 1 .* removed by vacuum"):
        repo.pin(1)
    assert sweep(repo, 2).versions_removed == 0  # its own version does not push another out
    assert write(repo, b"next").version.floor == 2
    assert_sound(repo)


def test_grace_counts_from_when_a_version_was_superseded(monkeypatch):
    now = [1e9]
    monkeypatch.setattr(time, "time", lambda: now[0])
    repo = filled(Simulator(locks=False), 1)
    reader = repo.newest()
    now[0] += 86400
    write(repo, b"two")
    result = vacuum(repo, keep=1)
    assert (result.versions_removed, result.held_version) == (1, 1) and result.bytes_waiting > 0
    assert value_of(repo, reader.version) == b"value 1"
    now[0] += 3601
    assert vacuum(repo, keep=1).segments_removed == 1
    with pytest.raises(VersionExpiredError):
        reader.check()


def test_a_write_from_below_floor_conflicts(place):
    repo = filled(place, 1)
    base = repo.newest()
    sink = repo.sink(base)
    roots = {"x": put_value(sink, b"slow")}
    sink.sync()
    write(repo, b"two")
    sweep(repo)
    for parent in (base, repo.newest()):  # meets a tombstone; meets FLOOR
        with pytest.raises(ConflictError, match="vacuum removed version 1"):
            commit(repo, parent, sink, roots)
    assert current(repo) == b"two"
    assert_sound(repo)


def test_a_number_is_not_taken_twice_when_vacuum_slips_in_before_the_link():
    disk = Simulator(locks=False)
    repo = filled(disk, 1)
    base = repo.newest()
    sink = repo.sink(base)
    disk.before("link", "versions/2", lambda: (write(repo, b"two"), write(repo, b"three"), sweep(repo)))
    with pytest.raises(ConflictError):
        commit(repo, base, sink, {"x": put_value(sink, b"slow")})
    assert current(repo) == b"three"


def test_tags_keep_blocks_and_restores_check_their_source(place):
    repo = filled(place, 2)
    first = repo.pin(1)
    repo.tag("t", first)
    tagged = repo.pin("t")
    sweep(repo)
    with pytest.raises(ConflictError):
        restore(repo, first)
    with pytest.raises(ConflictError):
        repo.tag("late", first)
    assert value_of(repo, restore(repo, tagged).version) == b"value 1"
    write(repo, b"other")
    repo.untag("t")
    vacuum(repo, keep=1)
    assert value_of(repo, tagged.version) == b"value 1"  # a removed tag has its grace period too
    with pytest.raises(ConflictError, match="removed tag"):
        restore(repo, tagged)
    sweep(repo)
    assert (list_retired(repo.files), repo.tags()) == ([], {})
    assert not repo.files.exists(file_of(tagged.version.roots["x"]))


def test_a_tag_being_made_is_marked_or_fails():
    disk = Simulator(locks=False)
    repo = filled(disk, 2)
    disk.before("link", "tags/t", lambda: sweep(repo))
    repo.tag("t", repo.pin(1))
    assert value_of(repo, repo.pin("t").version) == b"value 1"
    disk.before("link", "tags/u", lambda: (write(repo, b"next"), sweep(repo)))
    with pytest.raises(ConflictError):
        repo.tag("u", repo.pin(2))
    assert list(repo.tags()) == ["t"]
    assert_sound(repo)


def test_a_tag_that_vacuum_overtakes_in_a_bucket_is_withdrawn(s3_path, proxy):
    repo = filled(s3_path, 2)
    slow = open_repository(proxy.to(s3_path))

    def overtake():
        write(repo, b"next")
        sweep(repo)

    proxy.rule("PUT .*/tags/t$", overtake)
    with pytest.raises(ConflictError):
        slow.tag("t", slow.pin(1))
    assert repo.tags() == {}


@pytest.mark.parametrize("untag", [False, True])
def test_vacuum_withdraws_an_overtaken_tag_whose_maker_died(s3_path, proxy, untag):
    repo = filled(s3_path, 2)
    slow = open_repository(proxy.to(s3_path))

    def overtake():
        write(repo, b"next")
        sweep(repo)
        proxy.rule("", 403, 99)  # nothing after this put reaches the server

    proxy.rule("PUT .*/tags/t$", overtake)
    with pytest.raises(StorageError):
        slow.tag("t", slow.pin(1))
    arraystore.clear_cache()
    vacuum(repo, keep=1, dry_run=True)
    assert repo.tags() == {"t": 1}
    if untag:
        repo.untag("t")
    vacuum(repo, keep=1)
    assert (repo.tags(), list_retired(repo.files), current(repo)) == ({}, [], b"next")
    assert_sound(repo)


def test_only_a_tag_that_was_never_made_may_lose_a_segment_unreported(place):
    repo = filled(place, 3)
    first, second = repo.pin(1).version, repo.pin(2)
    repo.tag("kept", second)
    sweep(repo)
    litter = temporary_path("tags", repo.newest().version.number)  # its maker died before checking FLOOR
    write_synced(repo.files, litter, encode_version(first, "t"), repo.guard)
    sweep(repo)
    assert not repo.files.exists(litter)
    repo.files.remove(file_of(second.version.roots["x"]))
    arraystore.clear_cache()
    with pytest.raises(CorruptionError):
        sweep(repo)
    assert repo.tags() == {"kept": 2}


def test_a_restore_that_passed_its_check_survives_untag_and_vacuum():
    disk = Simulator(locks=False)
    repo = filled(disk, 2)
    repo.tag("t", repo.pin(1))
    sweep(repo)
    disk.before("link", "versions/4", lambda: (repo.untag("t"), sweep(repo)))
    assert restore(repo, repo.pin("t")) is None  # vacuum had to take the number before it deleted
    assert_sound(repo)


def test_one_vacuum_overtakes_another():
    disk = Simulator(locks=False)
    repo = filled(disk, 4)
    disk.before("rename", "versions/1", lambda: (write(repo, b"five"), sweep(repo)))
    sweep(repo, 3)
    assert current(repo) == b"five"
    assert_sound(repo)


def test_damage_stops_it_before_any_segment_goes(place):
    repo = filled(place, 2)
    repo.files.remove(file_of(repo.newest().version.roots["x"]))
    with pytest.raises(CorruptionError):
        sweep(repo)
    assert bases(repo) == [0]


@pytest.mark.slow
def test_power_loss_at_every_step():
    start = Simulator(locks=False)
    repo = filled(start, 3)
    repo.tag("t", repo.pin(1))
    for step in range(1000):
        disk = start.after_power_loss(0)
        disk.crash_at(step)
        try:
            sweep(open_repository(disk))
            break
        except PowerLoss:
            pass
        for seed in range(3):
            repo = open_repository(disk.after_power_loss(seed))
            assert (current(repo), value_of(repo, repo.pin("t").version)) == (b"value 3", b"value 1")
            assert_sound(repo)
            sweep(repo)
            assert bases(repo) == [0, 2]
    assert step > 10


def test_tombstones_go_once_there_are_locks():
    disk = Simulator(locks=False)
    repo = filled(disk, 3)
    sweep(repo)
    disk.locks = True
    assert_sound(repo)
    assert vacuum(repo, keep=100).bytes_freed == 3 * 41
    assert (numbers(repo), current(repo)) == ([3, 4], b"value 3")
