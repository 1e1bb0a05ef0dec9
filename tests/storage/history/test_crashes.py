"""Kills, power losses and errors at every step of every operation."""

import errno
import re

import pytest

from arraystore import CorruptionError, StorageError, StoreNotFoundError
from arraystore.storage import sink
from arraystore.storage.cleanup.vacuum import vacuum
from arraystore.storage.history.access import create_repository, open_repository
from tests.storage.stores import assert_sound, bases, current, filled, numbers, value_of, write
from tools.prove.simulator import Simulator, crashes


def start_with(versions, skip=None):
    disk = Simulator()
    if versions is not None:
        filled(disk, versions)
    disk.skips_sync = None if skip is None else re.compile(skip).fullmatch
    return disk


def assert_recovers(disk):
    """A later write is durable, and a vacuum then leaves no trace of the accident."""
    disk.skips_sync = None
    repo = create_repository(disk)
    assert_sound(repo)
    for name in repo.tags():
        repo.untag(name)
    number = write(repo, b"again").version.number
    assert current(open_repository(disk.after_power_loss())) == b"again"
    vacuum(repo, keep=1)
    assert bases(repo) == [number - 1]
    assert set(disk.names("versions")) == {str(number), f"{number}.ok", "HEAD"}
    assert disk.names("tags") == disk.names("retired") == []
    assert set(disk.names("")) <= {"segments", "versions", "tags", "retired"}


def sweep_create(skip=None):
    for disk, finished in crashes(start_with(None, skip), create_repository, seeds=8):
        if finished:
            assert numbers(open_repository(disk)) == [0]
        assert_recovers(disk)


def sweep_commit(skip=None):
    seen = set()
    for disk, finished in crashes(start_with(1, skip), lambda d: write(open_repository(d), b"new"), seeds=8):
        seen.add(value := current(open_repository(disk)))
        assert value == b"new" or not finished
        assert_recovers(disk)
    assert seen == {b"value 1", b"new"}


def sweep_tag(skip=None):
    def tag(disk):
        repo = open_repository(disk)
        repo.tag("t", repo.pin(1))

    for disk, finished in crashes(start_with(2, skip), tag, seeds=8):
        repo = open_repository(disk)
        assert repo.tags() == {"t": 1} or (not finished and not repo.tags())
        assert_recovers(disk)


def sweep_vacuum(skip=None):
    start = start_with(4, skip)
    repo = open_repository(start)
    repo.tag("kept", repo.pin(1))
    repo.tag("gone", repo.pin(2))

    def clean(disk):
        repo = open_repository(disk)
        repo.untag("gone")
        vacuum(repo, keep=1)

    for disk, finished in crashes(start, clean, seeds=8):
        repo = open_repository(disk)
        assert numbers(repo) == list(range(numbers(repo)[0], 5))
        assert set(repo.tags()) == {"kept"} or (not finished and set(repo.tags()) == {"kept", "gone"})
        for version in [*repo.history(), *(repo.pin(name).version for name in repo.tags())]:
            assert value_of(repo, version) == (b"value %d" % version.number if version.number else None)
        assert_recovers(disk)


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [sweep_create, sweep_commit, sweep_tag, sweep_vacuum])
def test_a_crash_at_any_step(sweep):
    sweep()


def test_a_crash_in_a_commit_of_several_segments(monkeypatch):
    monkeypatch.setattr(sink, "SEGMENT_BYTES", 4)
    for disk, finished in crashes(start_with(1), lambda d: write(open_repository(d), b"new")):
        assert current(open_repository(disk)) in ([b"new"] if finished else [b"value 1", b"new"])


@pytest.mark.parametrize(
    ("sweep", "skipped"),
    [
        (sweep_create, r"\.create-\w+/0"),
        (sweep_create, r"\.create-\w+"),
        (sweep_create, ""),
        (sweep_commit, "segments/.*"),
        (sweep_commit, "segments"),
        (sweep_commit, "versions/.*"),
        (sweep_commit, "versions"),
        (sweep_tag, "tags/.*"),
        (sweep_tag, "tags"),
        (sweep_vacuum, "versions"),
    ],
)
def test_the_sweeps_notice_a_missing_sync(sweep, skipped):
    with pytest.raises((AssertionError, CorruptionError, StoreNotFoundError, FileExistsError)):
        sweep(skipped)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
@pytest.mark.parametrize("lasting", [False, True])
def test_an_error_at_any_step_of_a_commit(code, lasting):
    start = start_with(1)
    trial = start.after_kill()
    write(open_repository(trial), b"new")
    calls = [call for call, _ in trial.log]
    for step, call in enumerate(calls):
        disk = start.after_kill()
        repo = open_repository(disk)
        disk.fail_at(step, code, lasting=lasting)
        try:
            write(repo, b"new")
            allowed = [b"new"]
            assert call in ("note", "remove")
        except StorageError as error:
            allowed = [b"value 1"] if step <= calls.index("link") else [b"value 1", b"new"]
            assert error.errno == code and call != "note"
        disk.heal()
        assert current(open_repository(disk.after_power_loss(step))) in allowed
        assert current(repo) in allowed
        if allowed == [b"value 1"] and code == errno.ENOSPC:
            assert bases(repo) == [0]
        if not lasting and not call.startswith("sync"):
            write(repo, b"the same repository goes on")
        assert_recovers(disk)


def test_an_error_at_any_step_of_a_create():
    trial = Simulator()
    create_repository(trial)
    for step, (call, _) in enumerate(trial.log):
        disk = Simulator()
        disk.fail_at(step)
        if call != "note":
            with pytest.raises(StorageError):
                create_repository(disk)
            assert_recovers(disk)


def test_vacuum_makes_room_on_a_full_disk():
    disk = start_with(5)
    disk.capacity = disk.used_bytes()
    repo = open_repository(disk)
    with pytest.raises(StorageError, match="vacuum"):
        write(repo, b"no room")
    vacuum(repo, keep=1)
    write(repo, b"room")
    assert current(repo) == b"room"
