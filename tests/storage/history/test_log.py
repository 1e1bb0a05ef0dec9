"""The log of small commits, and expiry around held versions, against a list of what was acknowledged."""

import errno
import itertools
import random
from contextlib import suppress

import pytest

from arraystore import CorruptionError, NotFoundError, StorageError, VersionExpiredError
from arraystore.storage.cleanup.vacuum import apply_policy, vacuum
from arraystore.storage.history import log
from arraystore.storage.history.access import create_repository, open_repository
from arraystore.storage.history.recovery import recover
from tests.storage.stores import assert_sound, commit, filled, numbers, put_value, value_of, write
from tools.prove.simulator import PowerLoss, Simulator, crashes


def logged(repo, *values, known=None):
    """Commit each value as a record, with one sync. None if the log does not take them."""
    with repo.turn():
        newest, appender = repo.appender(known or repo.newest())
        if not (appender and all(appender.add({"operation": "write"}, value) for value in values)):
            return None
        appender.commit(repo.guard)
        return newest.moved(repo.files, appender.version, appender.place)


def value(repo, version):
    stored = value_of(repo, version)
    return version.log[-1] if version.log else stored


def values(repo):
    return {version.number: value(repo, version) for version in repo.history()}


def with_log(disk, count=3):
    repo = filled(disk, 1)
    for number in range(2, count + 2):
        logged(repo, b"value %d" % number)
    return repo


def expected(last):
    return {0: None} | {number: b"value %d" % number for number in range(1, last + 1)}


def test_a_record_costs_one_sync_and_is_a_version_like_any_other():
    repo = with_log(disk := Simulator())
    start = len(disk.log)
    logged(repo, b"value 5", b"value 6")
    assert [call for call, _ in disk.log[start:]] == ["write", "sync", "write"]
    repo.tag("t", repo.pin(3))
    write(repo, b"value 7")
    other = open_repository(disk.after_power_loss())
    assert values(other) == expected(7)
    assert [value(other, other.pin(each).version) for each in (4, "t")] == [b"value 4", b"value 3"]
    assert [each.parent for each in other.history()[1:]] == [each.id for each in other.history()[:-1]]


@pytest.mark.parametrize("before", [0, 2])
def test_a_crash_leaves_whole_records_and_what_was_seen_stays(before):
    with_log(start := Simulator(), before)
    last = before + 1

    def action(disk):
        logged(open_repository(disk), b"value %d" % (last + 1), b"value %d" % (last + 2))

    for disk, finished in crashes(start, action, seeds=12):
        seen = values(repo := open_repository(disk))
        assert seen == expected(max(seen)) and last + 2 * finished <= max(seen)
        assert values(open_repository(disk.after_power_loss())) == seen
        assert_sound(repo)
        assert logged(repo, b"next").version.number == max(seen) + 1
        assert values(open_repository(disk.after_power_loss())) == seen | {max(seen) + 1: b"next"}


def test_nobody_builds_on_a_record_whose_sync_failed():
    repo = with_log(disk := Simulator(), 1)
    disk.before("sync", "versions/1.log", lambda: disk.fail_at(0, errno.EIO))
    with pytest.raises(StorageError):
        logged(repo, b"doubtful")
    other = open_repository(disk)
    assert logged(other, b"no") is None
    write(other, b"value 3")
    for seed in range(20):
        assert values(open_repository(disk.after_power_loss(seed))) == expected(3)


@pytest.mark.parametrize("harm", ["flip", "truncate", "empty", "delete", "zero"])
def test_damage_to_an_acknowledged_record_is_no_torn_end(harm):
    repo = with_log(disk := Simulator())
    idle, data = repo.newest(), disk.read("versions/1.log")
    third = data.index(b"value 3")
    disk.remove("versions/1.log")
    harmed = {"flip": data.replace(b"value 3", b"value 9"), "truncate": data[:third], "empty": b""}
    if harm != "delete":
        disk.note("versions/1.log", harmed.get(harm, bytes(len(data))))
    whole = 2 if harm in ("flip", "truncate") else 1
    with pytest.raises(CorruptionError, match=rf"(?s)1\.log is damaged.*restore\({whole}\)"):
        open_repository(disk).newest()
    source = repo.pin(whole)
    roots = source.version.roots
    assert recover(repo, source, roots, {}).version.number > 4  # no number is given out twice
    assert logged(repo, b"later", known=idle).version.number > 5
    assert_sound(repo)


@pytest.mark.parametrize("moment", ["before", "write", "sync"])
def test_a_writer_on_another_host_and_an_appender_lose_nothing(moment):
    repo = with_log(disk := Simulator(), 1)
    client = disk.other_host()
    client.local, client.location = False, "mounted.arr"
    theirs = []

    def other():
        theirs.append(write(open_repository(client), b"theirs").version.number)

    if moment == "before":
        other()
        assert logged(repo, b"ours") is None
    else:
        disk.before(moment, "versions/1.log", other)
        with pytest.raises(StorageError, match="may or may not"):
            logged(repo, b"ours")
    found = values(open_repository(disk))
    assert found[theirs[0]] == b"theirs" and list(found) == list(range(theirs[0] + 1))


def test_a_copy_made_of_hard_links_is_left_alone(tmp_path):
    repo = with_log(tmp_path / "a")
    (tmp_path / "snapshot.log").hardlink_to(tmp_path / "a/versions/1.log")
    assert logged(repo, b"x") is None


@pytest.mark.parametrize("real", [False, True])
def test_an_idle_pin_holds_back_its_own_version_only(real, tmp_path):
    repo = with_log(tmp_path if real else Simulator(), 5)
    idle = repo.pin(3)
    result = vacuum(repo, keep=2)
    assert (numbers(repo), result.held_version, result.versions_removed) == ([3, 5, 6], 3, 4)
    for number in range(7, 12):
        write(repo, b"value %d" % number)
    vacuum(repo, keep=1)
    assert values(repo) == {3: b"value 3", 11: b"value 11"}
    assert value(repo, repo.pin(3).version) == b"value 3" and repo.newest(idle).version.number == 11
    for number in (2, 4, 7, 9):
        with pytest.raises(VersionExpiredError):
            repo.pin(number)
    assert repo.files.read("versions/7").startswith(b"SKIPPED")  # so the idle handle cannot commit a 7
    idle.release()
    vacuum(repo, keep=1)
    assert sorted(repo.files.names("versions")) == ["11", "11.ok", "HEAD"]


def test_numbers_can_be_skipped():
    repo = filled(disk := Simulator(), 1)
    idle = repo.newest()
    repo.commit_blank("skip", skip_to=40)
    assert write(repo, b"x").version.number == repo.newest(idle).version.number == 40
    assert numbers(open_repository(disk)) == [0, 1, 40]
    with pytest.raises(NotFoundError, match="never copied"):
        repo.pin(2)
    idle.release()
    vacuum(repo, keep=2)
    assert numbers(repo) == [1, 40]
    assert_sound(repo)


class Model:
    """Handles, slow writes, commits of both kinds and vacuums, any of which may die or be overtaken by another."""

    def __init__(self, seed):
        self.rng, self.disk, self.keep = (
            random.Random(seed),
            Simulator(),
            random.Random(seed).choice([None, 1, 3]),
        )
        create_repository(self.disk)
        self.known, self.count, self.nested = {0: None}, 0, False  # acknowledged or seen
        self.pins, self.slow = [], []

    def saw(self, repo, version):
        found = value(repo, version)
        assert self.known.setdefault(version.number, found) == found, "a version has changed"

    def committed(self, repo, pinned, new):
        assert self.known.setdefault(pinned.version.number, new) == new, "a number was given out twice"
        if pinned.version.keep:
            apply_policy(repo, pinned.version, pinned.version.keep)

    def step(self):
        rng, repo, self.count = self.rng, open_repository(self.disk), self.count + 1
        new, floor = b"%d" % self.count, max(self.known)
        newest = repo.newest(rng.choice([None, *self.pins])).share()
        assert newest.version.number >= floor, "a commit is lost"
        self.saw(repo, newest.version)
        match rng.choice(["log"] * 4 + ["write", "write", "pin", "release", "vacuum", "begin", "end"]):
            case "log" if pinned := logged(repo, new, known=rng.choice([newest, *self.pins])):
                newest.release()
                self.committed(repo, pinned, new)
            case "write":
                self.committed(repo, write(repo, new, self.keep), new)
            case "pin":
                self.pins.append(newest)
            case "release" if self.pins:
                self.pins.pop(rng.randrange(len(self.pins)))
            case "vacuum":
                del newest
                vacuum(repo, keep=rng.randint(1, 4))
            case "begin":
                self.slow.append((sink := repo.sink(newest), put_value(sink, new), new))
            case "end" if self.slow:
                sink, root, new = self.slow.pop()
                while not (pinned := commit(repo, repo.newest(), sink, {"x": root}, self.keep)):
                    pass
                self.committed(repo, pinned, new)

    def overtake(self):
        """As another process would: at a moment when the turn is free."""
        if not (self.nested or self.disk.is_locked("versions")) and self.rng.random() < 0.05:
            self.nested = True
            try:
                self.step()
            finally:
                self.nested = False

    def run(self):
        for _ in range(60):
            self.disk.on_call = self.overtake
            if self.rng.random() < 0.15:
                self.disk.crash_at(self.rng.randrange(14))
            try:
                self.step()
            except PowerLoss:
                self.pins, self.slow, seed = [], [], self.rng.randrange(-20, 40)
                self.disk = self.disk.after_kill() if seed < 0 else self.disk.after_power_loss(seed)
            self.disk.on_call = None
            self.disk.crash_at(1 << 30)
            repo = open_repository(self.disk)
            for version in [*repo.history(), *(repo.pin(pin.version.number).version for pin in self.pins)]:
                self.saw(repo, version)
            assert_sound(repo)


@pytest.mark.parametrize("seed", range(6))
def test_the_model(seed, monkeypatch):
    monkeypatch.setattr(log, "LOG_BYTES", 400)
    Model(seed).run()


def sweep(repo):
    vacuum(repo, keep=99)


def pin_each(repo):
    for number in range(repo.newest().version.number):
        with suppress(VersionExpiredError):
            repo.pin(number).release()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("has_logs", [False, True])
@pytest.mark.parametrize("held", [None, 1])
@pytest.mark.parametrize("walk", [numbers, assert_sound, sweep, pin_each], ids=lambda walk: walk.__name__)
def test_a_vacuum_at_any_step_of_a_walk_is_not_taken_for_damage(walk, held, has_logs):
    repo = filled(start := Simulator(), 1)
    for _ in range(4):
        assert not has_logs or logged(repo, b"small")
        write(repo, b"large")
    del repo
    for step in itertools.count():
        disk, calls = start.after_power_loss(0), itertools.count()
        walker, other = open_repository(disk), open_repository(disk)
        reader = held and other.pin(held)

        def interfere(disk=disk, calls=calls, other=other, step=step):
            if next(calls) == step:
                disk.on_call = None
                vacuum(other, keep=1)

        disk.on_call = interfere
        walk(walker)
        if disk.on_call:
            break
        assert not reader or value(other, reader.version) == b"value 1"
    assert step > 10
