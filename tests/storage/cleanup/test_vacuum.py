import dataclasses
import time
from datetime import timedelta

import pytest

from arraystore import InvalidError
from arraystore.runtime import counters
from arraystore.storage.cleanup.vacuum import vacuum
from tests.storage.stores import assert_sound, bases, commit, filled, numbers, write


@pytest.mark.parametrize("pinned", [None, 0, 3])
def test_a_dry_run_predicts_the_result(tmp_path, pinned):
    repo = filled(tmp_path, 6)
    repo.tag("kept", repo.pin(1))
    repo.tag("gone", repo.pin(2))
    repo.untag("gone")
    reader = None if pinned is None else repo.pin(pinned)
    before, calls = repo.disk_bytes(), []
    dry = vacuum(repo, keep=2, dry_run=True)
    assert repo.disk_bytes() == before
    real = vacuum(repo, keep=2, progress=lambda *call: calls.append(call))
    assert dataclasses.replace(dry, dry_run=False) == real
    assert real.bytes_freed == before - repo.disk_bytes()
    assert real.held_version == (reader and reader.version.number)
    assert (real.versions_removed, real.segments_removed) == {None: (5, 3), 0: (4, 3), 3: (4, 1)}[pinned]
    assert len(calls) == real.segments_removed and all(done == total for done, total in calls[-1:])
    assert_sound(repo)


def test_deleting_everything_frees_everything(tmp_path):
    repo = filled(tmp_path, 3)
    (tmp_path / "segments/notes").write_text("not ours")
    commit(repo, repo.newest(), repo.sink(repo.newest()), {})
    vacuum(repo, older_than=timedelta(0))
    assert (repo.files.names("segments"), numbers(repo)) == (["notes"], [4])


def test_both_limits_must_allow_it_whatever_the_clock_did(tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "time", lambda: clock[0] * 3600.0)
    repo = filled(tmp_path, 0)
    for clock[0] in (1, 2, 9, 3, 10):
        write(repo, b"x")
    vacuum(repo, keep=5, older_than=timedelta(hours=5))
    assert numbers(repo) == [1, 2, 3, 4, 5]
    vacuum(repo, keep=1, older_than=timedelta(hours=5))
    assert numbers(repo) == [3, 4, 5]


def test_the_stored_policy(tmp_path):
    repo = filled(tmp_path, 3)
    with pytest.raises(InvalidError, match="keep="):
        vacuum(repo)
    write(repo, b"x", keep=2)
    vacuum(repo)
    assert (numbers(repo), bases(repo)) == ([3, 4], [2, 3])


@pytest.mark.parametrize(
    "limits", [{"keep": 0}, {"keep": 1.5}, {"keep": True}, {"older_than": 5}, {"older_than": timedelta(-1)}]
)
def test_bad_limits(tmp_path, limits):
    repo = filled(tmp_path, 1)
    with pytest.raises(InvalidError):
        vacuum(repo, **limits)
    assert numbers(repo) == [0, 1]


def test_childless_blocks_are_not_read(tmp_path):
    repo = filled(tmp_path, 3)
    before = counters.totals["blocks_read"]
    vacuum(repo, keep=2)
    assert counters.totals["blocks_read"] - before == 2
