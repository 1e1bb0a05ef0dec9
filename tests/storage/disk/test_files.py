"""One suite for every `Files`, then what only a real disk or only the simulator can show."""

import errno
import os
import resource

import google_crc32c
import numpy as np
import pytest

from arraystore import InvalidError, StorageError, UnsupportedError
from arraystore.storage.disk.files import MissingError, SyncGuard, TakenError, write_synced
from arraystore.storage.disk.local import LocalFiles, files_at
from arraystore.storage.history.versions import PROBE
from arraystore.storage.refs import REF
from tools.prove.simulator import PowerLoss, Simulator


def _empty(request, tmp_path):
    if request.param == "s3":
        return files_at(request.getfixturevalue("s3_path"))
    files = LocalFiles(tmp_path / "a" / "b") if request.param == "local" else Simulator()
    files.make_folder("")
    return files


@pytest.fixture(params=["local", "simulator", "s3"])
def files(request, tmp_path):
    return _empty(request, tmp_path)


@pytest.fixture(params=["local", "simulator"])
def disk(request, tmp_path):
    """Those that have folders and locks."""
    return _empty(request, tmp_path)


def put(files, path, data):
    write_synced(files, path, data, SyncGuard(files.location))


def ranges(starts, lengths):
    refs = np.zeros(len(starts), REF)
    refs["offset"], refs["length"] = starts, lengths
    return refs


def test_writes_are_readable_at_once(files):
    writer = files.create("f")
    writer.write(b"ab")
    writer.write(np.frombuffer(b"cd", np.uint8))
    assert (files.read("f"), files.size("f")) == (b"abcd", 4)
    writer.sync()
    assert (files.read("f"), files.sizes("")["f"], set(files.names("")) - {PROBE}) == (b"abcd", 4, {"f"})
    assert files.free_bytes() > 0


def test_missing_paths(files):
    assert not files.exists("no")
    assert files.names("no") == []
    files.remove("no")
    for call in (
        files.read,
        files.size,
        files.open,
        *(() if files.remote else (files.sync_folder, files.create)),
    ):
        with pytest.raises(MissingError, match="no") as caught:
            call("no/file")
        assert caught.value.errno == errno.ENOENT


def test_create_and_link_never_replace(files):
    put(files, "a", b"1")
    put(files, "b", b"2")
    with pytest.raises(TakenError):
        put(files, "a", b"3")
    with pytest.raises(TakenError):
        files.link("b", "a")
    files.link("b", "c")
    files.remove("b")
    assert (files.read("a"), files.read("c")) == (b"1", b"2")


def test_rename_does_not_replace_a_folder_in_use(disk):
    for folder in ("a", "b"):
        disk.make_folder(folder)
        put(disk, f"{folder}/f", folder.encode())
    with pytest.raises(TakenError):
        disk.rename("a", "b")
    disk.rename("a", "c")
    assert disk.read("c/f") == b"a"
    disk.remove("c/f")
    disk.remove("c")
    assert disk.names("") == ["b"]


def test_note_writes_in_place(files):
    files.note("hint", b"11")
    files.note("hint", b"22")
    files.note("empty", b"")
    assert (files.read("hint"), files.read("empty")) == (b"22", b"")


@pytest.mark.parametrize("packed", [False, True])
def test_ranges_in_any_order(files, packed):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 9, 3000)  # more neighbours than one preadv takes
    starts = np.cumsum(lengths) - lengths
    data = rng.bytes(int(lengths.sum()))
    put(files, "f", data)
    chosen = np.arange(3000) if packed else np.append(rng.permutation(3000), [2999, 2998])
    refs = ranges(starts[chosen], lengths[chosen])
    offsets = starts if packed else np.arange(len(refs)) * 10
    buffer = np.full(31000, 255, np.uint8)
    expected = bytearray(buffer)
    for start, length, to in zip(starts[chosen], lengths[chosen], offsets, strict=True):
        expected[to : to + length] = data[start : start + length]
    refs["checksum"] = [
        google_crc32c.value(data[at : at + n]) for at, n in refs[["offset", "length"]].tolist()
    ]
    files.advise("f", refs)
    assert files.read_ranges("f", refs, buffer, offsets) == -1
    assert buffer.tobytes() == expected
    for wrong in (2500, int(np.flatnonzero(refs["length"] == 0)[0])):
        refs["checksum"][wrong] ^= 1
        assert files.read_ranges("f", refs, buffer, offsets) == wrong


def test_ranges_past_the_end(files):
    put(files, "f", b"abcd")
    buffer, offsets = np.zeros(8, np.uint8), np.zeros(1, np.int64)
    for start in (2, 4, 2**63 + 1):
        assert files.read_ranges("f", ranges([start], [3]), buffer, offsets) is None
    files.advise("no", ranges([0], [1]))
    with pytest.raises(MissingError):
        files.read_ranges("no", ranges([0], [1]), buffer, offsets)


@pytest.mark.parametrize("path", ["f", ""])
def test_locks(disk, path):
    put(disk, "f", b"")
    one, two, three = (disk.open(path) for _ in range(3))
    assert one.lock(exclusive=False) and two.lock(exclusive=False)
    one.close()
    assert not three.lock(exclusive=True)
    del two
    assert three.lock(exclusive=True)
    assert not disk.open(path).lock(exclusive=False)
    three.unlock()
    assert disk.open(path).lock(exclusive=True)


def test_a_handle_outlives_its_name(files):
    put(files, "f", b"old")
    handle = files.open("f")
    assert handle.is_at("f")
    files.remove("f")
    assert not handle.is_at("f")
    put(files, "f", b"new")
    assert not handle.is_at("f")
    assert handle.read() == b"old"


def test_locations(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "alias").symlink_to("real")
    monkeypatch.chdir(tmp_path)
    assert files_at("alias").location == files_at(b"real").location == str((tmp_path / "real").resolve())
    simulator = Simulator()
    assert files_at(simulator) is simulator
    with pytest.raises(InvalidError):
        files_at("")
    for location in (None, 3, "gs://bucket/x"):
        with pytest.raises(UnsupportedError):
            files_at(location)


def test_short_writes_are_continued(tmp_path, monkeypatch):
    write = os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda fd, data: write(fd, data[:3]))
        put(LocalFiles(tmp_path), "f", b"0123456789")
    assert (tmp_path / "f").read_bytes() == b"0123456789"


def test_a_real_write_error_keeps_its_errno(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"cannot write .*big") as caught:
            put(LocalFiles(tmp_path), "big", bytes(6 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG


def test_offsets_past_4_gib(tmp_path):
    with open(tmp_path / "f", "wb") as file:
        file.seek(2**32 + 5)
        file.write(b"far")
    buffer = np.zeros(3, np.uint8)
    LocalFiles(tmp_path).read_ranges("f", ranges([2**32 + 5], [3]), buffer, np.zeros(1, np.int64))
    assert buffer.tobytes() == b"far"


def test_the_simulator_loses_only_what_was_not_synced():
    disk = Simulator()
    disk.make_folder("")
    writer = disk.create("f")
    writer.write(b"safe")
    writer.sync()
    disk.sync_folder("")
    writer.write(b"risk")
    put(disk, "unnamed", b"x")
    survivors = [disk.after_power_loss(seed) for seed in range(40)]
    contents = {survivor.read("f") for survivor in survivors}
    assert all(data.startswith(b"safe") for data in contents)
    assert {b"safe", b"saferi", b"saferisk", b"safe\0\0\0\0"} < contents
    assert {survivor.exists("unnamed") for survivor in survivors} == {False, True}
    disk.crash_at(0)
    for call in (disk.remove, disk.read):
        with pytest.raises(PowerLoss):
            call("f")
