import multiprocessing
import os
import shutil
import struct
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext

import google_crc32c
import pytest

from arraystore.runtime.errors import (
    CorruptionError,
    ExistsError,
    InvalidError,
    NotFoundError,
    StoreNotFoundError,
    UnsupportedError,
    VersionExpiredError,
)
from arraystore.storage.cleanup.vacuum import vacuum
from arraystore.storage.history.access import create_repository, open_repository
from tests.storage.stores import assert_sound, commit, current, filled, numbers, put_value, value_of, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.arr"


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def test_a_version_keeps_its_fields(path):
    repo = create_repository(path / "with" / "parents")
    first = repo.newest()
    assert (first.version.number, first.version.roots, first.version.body) == (0, {}, {})
    sink = repo.sink(first)
    roots, body = {"é/\n": sink.put(b"12345")}, {"a": [2**70, None, "é"]}
    second = repo.commit(first, sink, roots=roots, body=body, operation="save", keep=3).version
    assert open_repository(repo.location).history() == [first.version, second]
    assert (second.parent, second.store_id) == (first.version.id, first.version.store_id)
    assert (second.roots, second.body, second.keep, second.written) == (roots, body, 3, 5)
    assert write(repo, b"ab").version.written == 5 + 2 + 2 + 80
    assert repo.disk_bytes() == sum(len(data) for data in contents(path).values() if data)


def test_create_opens_a_store_that_is_there(path):
    filled(path, 1)
    assert current(create_repository(path)) == b"value 1"


@pytest.mark.parametrize("file", ["", "notes", "segments/notes", "segments", "versions/notes", "versions/1"])
def test_foreign_files_are_refused_and_untouched(tmp_path, path, file):
    (path / file).parent.mkdir(parents=True, exist_ok=True)
    (path / file).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ExistsError, match="not a store"):
        create_repository(path)
    assert contents(tmp_path) == before


def test_no_store(path):
    with pytest.raises(StoreNotFoundError):
        open_repository(path)
    assert not path.exists()
    filled(path, 1)
    shutil.rmtree(path / "versions")
    for call in (open_repository, create_repository):
        with pytest.raises(CorruptionError, match="versions"):
            call(path)


def test_a_copy_without_empty_folders_or_hints_works(path):
    create_repository(path)
    (path / "segments").rmdir()
    (path / "versions/HEAD").unlink()
    (path / "versions/0.ok").unlink()
    repo = open_repository(path)
    write(repo, b"x")
    assert current(repo) == b"x"


@pytest.mark.parametrize("head", [b"", b"0", b"2", b"7", b"99", b"-1", b"\xff" * 30])
def test_head_is_only_a_hint(path, head):
    vacuum(filled(path, 12), keep=11)
    (path / "versions/HEAD").write_bytes(head)
    assert open_repository(path).newest().version.number == 12


def test_newest_follows_commits_and_replacement(path):
    repo = filled(path, 1)
    known = repo.newest()
    assert repo.newest(known) is known
    write(repo, b"two")
    assert repo.newest(known).version.number == 2

    known = repo.newest()
    sink = repo.sink(known)
    roots = {"x": put_value(sink, b"lost")}
    shutil.rmtree(path)
    with pytest.raises(StoreNotFoundError):
        repo.newest(known)
    filled(path, 2)
    assert repo.newest(known).version.store_id != known.version.store_id
    for parent in (known, repo.newest()):
        with pytest.raises(VersionExpiredError):
            commit(repo, parent, sink, roots)
    with pytest.raises(VersionExpiredError):
        repo.tag("old", known)
    assert current(repo) == b"value 2"


def test_pinning_by_number(path):
    repo = filled(path, 3)
    vacuum(repo, keep=2)
    assert value_of(repo, repo.pin(2).version) == b"value 2"
    with pytest.raises(VersionExpiredError):
        repo.pin(1)
    for never in (4, -1, "nothing", "../versions/2"):
        with pytest.raises(NotFoundError):
            repo.pin(never)


def test_a_newer_format_is_refused(path):
    filled(path, 1)
    covered = struct.pack("<I", 3) + b"anything"
    (path / "versions/1").write_bytes(b"ARRSTORE" + struct.pack("<I", google_crc32c.value(covered)) + covered)
    with pytest.raises(UnsupportedError, match="upgrade"):
        open_repository(path).newest()


def test_tags(path):
    repo = filled(path, 2)
    repo.tag("v1.0", repo.pin(1))
    with pytest.raises(ExistsError):
        repo.tag("v1.0", repo.pin(2))
    for name in ("", "7", ".", "..", "a/b", "-x", "a\n", "x" * 129, 7):
        with pytest.raises(InvalidError):
            repo.tag(name, repo.pin(1))
    assert repo.tags() == {"v1.0": 1}
    assert os.listdir(path / "tags") == ["v1.0"]
    pinned = repo.pin("v1.0")
    assert (pinned.tag, pinned.version) == ("v1.0", repo.pin(1).version)
    with pytest.raises(InvalidError):
        repo.sink(pinned)
    repo.untag("v1.0")
    assert repo.tags() == {}
    for name in ("v1.0", "../versions/2"):
        with pytest.raises(NotFoundError):
            repo.untag(name)


def test_a_turn_excludes_others_and_ends_with_its_block(path):
    repo = filled(path, 0)
    with pytest.raises(KeyError), repo.turn():
        assert not repo.files.open("versions").lock(exclusive=True)
        raise KeyError
    assert repo.files.open("versions").lock(exclusive=True)


def test_no_descriptor_is_left_open(path):
    before = len(os.listdir("/dev/fd"))
    repo = filled(path, 20)
    repo.tag("t", repo.newest())
    vacuum(repo, keep=1)
    assert_sound(repo)
    assert len(os.listdir("/dev/fd")) <= before


def add_roots(path, worker):
    repo = create_repository(path)
    for step in range(20):
        sink = repo.sink(repo.newest())
        root, pinned = put_value(sink, b"%d %d" % (worker, step)), None
        while pinned is None:
            with repo.turn() if worker % 2 else nullcontext():
                parent = repo.newest()
                pinned = commit(repo, parent, sink, parent.version.roots | {f"{worker} {step}": root})
        if step % 4 == worker:
            repo.tag(f"t{worker}", pinned)
            del parent, pinned
            vacuum(repo, keep=1)
            assert_sound(repo)
            assert numbers(repo)
            repo.untag(f"t{worker}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["processes", "threads"])
def test_racing_creates_commits_tags_and_vacuums_lose_nothing(path, kind):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(4, spawn) if kind == "processes" else ThreadPoolExecutor(4) as workers:
        list(workers.map(add_roots, [path] * 4, range(4)))
    repo = open_repository(path)
    newest = repo.newest().version
    assert newest.number == 80
    assert set(newest.roots) == {f"{worker} {step}" for worker in range(4) for step in range(20)}
    assert_sound(repo)
