"""Nothing that a store makes, in itself or in a copy, is more readable than the store."""

import os
import stat

import numpy as np
import pytest

import arraystore
from tests import internals

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
ANOTHER = 54321  # user or group


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def x(fast_path):
    x = arraystore.save(fast_path, np.ones(50))
    x.tag("old")
    x[0] = 2
    return x


def tree(folder):
    return {folder, *folder.rglob("*")} if folder.exists() else set()


def bits(paths):
    """Those that any of the paths gives to its group or to others."""
    return np.bitwise_or.reduce([0, *(path.stat().st_mode for path in paths)]) & 0o077


class Watched(internals.find("LocalFiles")):
    """Notes the bits of everything in the folder, after each step that makes something there."""

    seen = 0

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        if name not in ("create", "note", "make_folder"):
            return found

        def step(*arguments):
            result = found(*arguments)
            self.seen |= bits(tree(self.folder))
            return result

        return step


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("part", "mode", "allowed"),
    [
        (".", 0o755, 0o055),
        (".", 0o700, 0),
        (".", 0o750, 0o050),
        (".", 0o744, 0),
        ("segments", 0o700, 0),
        ("segments/*", 0o600, 0),
        ("tags/old", 0o640, 0o050),
    ],
)
def test_a_copy_is_never_more_readable_than_its_source(
    x, fast_path, fast_folder, part, mode, allowed, exists
):
    for path in [fast_path] if part == "." else fast_path.glob(part):
        path.chmod(mode)
    target = Watched(folder := fast_folder / "new" / "copy")
    target.folder = folder
    if exists:
        folder.mkdir(parents=True)
    x.copy_to(target)
    copy = arraystore.open(folder, "r+")
    copy[1] = 3
    copy.untag("old")
    assert target.seen == bits(tree(folder)) == allowed


@pytest.mark.parametrize(
    ("folder", "files", "allowed"), [(0o700, 0o644, 0), (0o750, 0o644, 0o050), (0o755, 0o600, 0)]
)
def test_later_files_are_no_more_readable_than_the_store(x, fast_path, folder, files, allowed):
    before = tree(fast_path)
    for path in filter(os.path.isfile, before):
        path.chmod(files)
    fast_path.chmod(folder)
    x[1] = 3
    x.tag("new")
    x.untag("new")
    x.compact()
    added = tree(fast_path) - before
    assert len(added) > 5 and bits(added) == allowed


@as_root
def test_a_copy_keeps_the_group_that_may_read(x, fast_path, fast_folder):
    os.chown(fast_path, -1, ANOTHER)
    fast_path.chmod(0o750)
    x.copy_to(copy := fast_folder / "copy")
    arraystore.open(copy, "r+")[1] = 3
    assert {(path.stat().st_gid, path.stat().st_mode & 0o067) for path in tree(copy)} == {(ANOTHER, 0o040)}


@as_root
def test_a_copy_that_cannot_have_the_group_is_private(x, fast_path, fast_folder, monkeypatch):
    def refuse(*_):
        raise PermissionError

    os.chown(fast_path, -1, ANOTHER)
    fast_path.chmod(0o750)
    monkeypatch.setattr(os, "chown", refuse)
    x.copy_to(copy := fast_folder / "copy")
    assert bits(tree(copy)) == 0


@as_root
@pytest.mark.parametrize("files", [0o644, 0o600])
def test_a_commit_by_root_does_not_shut_out_the_owner(x, fast_path, files):
    for path in tree(fast_path):
        os.chown(path, ANOTHER, ANOTHER)
        path.chmod(0o700 if path.is_dir() else files)
    x[1] = 3
    for status in map(os.stat, tree(fast_path)):
        assert status.st_uid == ANOTHER or status.st_mode & stat.S_IROTH
