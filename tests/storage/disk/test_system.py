"""Answers that a local disk never gives, but NFS, FAT, macOS or a failing disk do."""

import errno
import os

import numpy as np
import pytest

import arraystore
from arraystore import ExistsError, StorageError
from arraystore.formats.binary import raw


def failing(code):
    def call(*arguments):
        raise OSError(code, os.strerror(code))

    return call


def test_a_link_that_nfs_made_but_reports_as_taken(path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *names: (link(*names), link(*names)))  # a request sent twice
    x = arraystore.save(path, [1, 2])
    x.tag("t")
    with pytest.raises(ExistsError):
        x.tag("t")
    x.copy_to(path.with_name("copy"))
    assert arraystore.open(path.with_name("copy"), version="t")[:].tolist() == [1, 2]


@pytest.mark.parametrize("code", [errno.EPERM, errno.EMLINK, errno.ENOTSUP])
def test_a_file_system_without_hard_links_is_named(path, monkeypatch, code):
    x = arraystore.save(path, [1, 2])
    monkeypatch.setattr(os, "link", failing(code))
    with pytest.raises(StorageError, match="hard links"):
        x.resize((3,))
    assert arraystore.open(path)[:].tolist() == [1, 2]


def test_a_disk_that_turns_read_only_acknowledges_nothing_but_can_be_read(path, monkeypatch):
    x, link = arraystore.save(path, [1, 2]), os.link

    def link_and_shut_down(*names):
        link(*names)
        monkeypatch.setattr("arraystore.storage.disk.local._sync", failing(errno.EROFS))

    monkeypatch.setattr(os, "link", link_and_shut_down)
    with pytest.raises(StorageError, match="sync"):
        x.resize((3,))
    assert arraystore.open(path)[1] == 2
    monkeypatch.undo()


def test_tags_on_a_file_system_that_ignores_case(path, monkeypatch):
    x, link = arraystore.save(path, [1, 2]), os.link
    x.tag("best")
    monkeypatch.setattr(os, "link", lambda source, target: link(source, target.replace("Best", "best")))
    with pytest.raises(ExistsError, match=r"'best'.*ignores case"):
        x.tag("Best")


def test_no_read_asks_for_the_2_gib_that_macos_refuses(monkeypatch):
    asked = []
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: asked.append(len(buffers[0])) or asked[-1])
    raw.pread_into(0, "file", 0, np.empty(1 << 31, np.uint8).data)  # never touched, so it takes no memory
    assert sum(asked) == 1 << 31 > max(asked)


def test_every_byte_of_a_large_write_is_synced_before_its_version_is_linked(path, monkeypatch):
    x, synced, link, seen = arraystore.create(path, (0, 1000), "f8"), {}, os.link, []

    def sync(fd):
        status = os.fstat(fd)
        synced[status.st_ino] = status.st_size

    def checked_link(*names):
        files = [each.stat() for each in (path / "segments").iterdir()]
        seen.extend(synced.get(each.st_ino) == each.st_size for each in files if each.st_size > 1 << 20)
        link(*names)

    monkeypatch.setattr("arraystore.storage.disk.local._sync", sync)
    monkeypatch.setattr(os, "link", checked_link)
    x.append(np.random.default_rng(0).random((3000, 1000)))
    assert len(seen) > 3
    assert all(seen)


def test_a_sync_that_fails_in_the_background_fails_the_commit(path, monkeypatch):
    x, failures = arraystore.create(path, (0, 1000), "f8"), [OSError(errno.EIO, "lost")]

    def sync(fd):
        if os.fstat(fd).st_size > 1 << 20 and failures:  # as Linux does, it says so once
            raise failures.pop()

    monkeypatch.setattr("arraystore.storage.disk.local._sync", sync)
    with pytest.raises(StorageError, match="sync"):
        x.append(np.random.default_rng(0).random((3000, 1000)))
    assert arraystore.open(path).shape == (0, 1000)
