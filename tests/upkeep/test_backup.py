import errno
import shutil
import threading
import tracemalloc
from itertools import count

import numpy as np
import pytest

import arraystore
from tests import internals

DATA = np.random.default_rng(0).random((3000, 20))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def target(fast_folder):
    return fast_folder / "copy.arr"


def test_a_copy_stands_alone_with_its_tags(fast_folder, target, matrix_layout):
    source, data = fast_folder / "source.arr", DATA[:600].copy()
    with arraystore.Store(source, mode="a") as store:
        x = store.save("X", data, layout=matrix_layout, codec="zstd", attrs={"unit": "m"})
        store.tag("first")
        store.save("gone", DATA)
        del store["gone"]
        store.save("S", np.eye(50), sparse=True)
        store.create("empty", (0, 3))
        store.attrs["note"] = 1
        x[5, 5] = data[5, 5] = -1
        calls = []
        result = x.copy_to(target, progress=lambda *call: calls.append(call))
        assert (result.version, result.tags) == (store.version, {"first": 1})
        assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]
        # Shared blocks stay shared, and dead ones stay behind.
        assert result.bytes_written == pytest.approx(calls[-1][1], rel=0.02)
        assert result.bytes_written < store.stats().disk_bytes - DATA.nbytes / 2
    shutil.rmtree(source)
    with arraystore.Store(target, mode="r+") as copy:
        assert [(each.version, each.tags) for each in copy.history()] == [
            (1, ("first",)),
            (result.version, ()),
        ]
        assert copy.history()[-1].operation == "copy"
        assert (copy.attrs["note"], copy["X"].attrs["unit"], copy["empty"].shape) == (1, "m", (0, 3))
        np.testing.assert_array_equal(copy["X"][...], data)
        np.testing.assert_array_equal(copy["S"][...].toarray(), np.eye(50))
        copy.restore("first")
        copy.vacuum(keep=1)
        np.testing.assert_array_equal(copy["X"][...], DATA[:600])
        copy.verify()


def test_an_older_version_leaves_later_tags_behind(fast_path, target):
    with arraystore.save(fast_path, np.ones(3)) as x:
        x.tag("a")
        x[0] = 2
        x.tag("b")
        x[0] = 3
        x.vacuum(keep=1)
        assert x.copy_to(target.with_name("bare"), tags=False).tags == {}
    assert arraystore.open(fast_path, version="a").copy_to(target).tags == {"a": 1}
    assert arraystore.open(target)[0] == 1


def test_an_empty_store(fast_path, target):
    arraystore.Store(fast_path, mode="a").copy_to(target)
    assert arraystore.save(target, np.ones(2)).verify().versions == 2


def test_sharing_beyond_the_budget_costs_only_space(fast_path, target, monkeypatch):
    with arraystore.save(fast_path, DATA, tile=(100, 20)) as x:
        x.tag("old")
        x[:100] = 0
        shared = x.copy_to(target.with_name("shared")).bytes_written
        internals.replace(monkeypatch, copy_shared_block_bytes=1 << 60)
        assert x.copy_to(target).bytes_written > 1.5 * shared
    np.testing.assert_array_equal(arraystore.open(target, version="old")[...], DATA)


def test_nothing_is_overwritten(fast_path, fast_folder):
    x = arraystore.save(fast_path, np.ones(3))
    arraystore.save(fast_folder / "other", np.zeros(3))
    (fast_folder / "file").write_text("mine")
    before = contents(fast_folder)
    for taken in (fast_path, fast_folder, fast_folder / "other", fast_folder / "file"):
        with pytest.raises(arraystore.ExistsError, match="never overwrites"):
            x.copy_to(taken)
    with pytest.raises(arraystore.InvalidError, match="inside the store"):
        x.copy_to(fast_path / "tags" / "copy")
    with x.transaction(), pytest.raises(arraystore.InvalidError, match="transaction"):
        x.copy_to(fast_folder / "new")
    assert contents(fast_folder) == before


def test_a_copy_under_way_is_not_a_store_and_keeps_its_place(fast_path, target):
    x, seen = arraystore.save(fast_path, np.ones(3)), []

    def look(done, total):
        with pytest.raises(arraystore.StoreNotFoundError, match="unfinished copy"):
            arraystore.open(target)
        with pytest.raises(arraystore.ExistsError, match="unfinished copy"):
            x.copy_to(target)
        with pytest.raises(arraystore.ExistsError):
            arraystore.save(target, np.zeros(1))
        seen.append(done)

    x.copy_to(target, progress=look)
    assert seen and arraystore.open(target)[0] == 1


def test_damage_is_not_copied(fast_folder, target):
    x = arraystore.save(fast_folder / "x.arr", DATA)
    x[...]  # the pool now has sound pages, which must not hide the damage
    (segment,) = (fast_folder / "x.arr" / "segments").iterdir()
    content = bytearray(segment.read_bytes())
    content[len(content) // 2] ^= 1
    segment.write_bytes(content)
    with pytest.raises(arraystore.CorruptionError, match=segment.name):
        x.copy_to(target)
    assert not target.exists()


class Failing(internals.find("LocalFiles")):
    """Fails one step, and at every step checks what a kill would leave."""

    def __init__(self, path, step):
        super().__init__(path)
        self.left = step

    def __getattribute__(self, name):
        if name in ("create", "link", "rename", "make_folder", "sync_folder"):
            assert_whole_or_nothing(self.location)
            self.left -= 1
            if self.left == -1:
                raise internals.find("disk_failure")(errno.ENOSPC, name, self.location)
        return super().__getattribute__(name)


def assert_whole_or_nothing(path):
    try:
        x = arraystore.open(path)
    except arraystore.StoreNotFoundError:
        return False
    assert x.verify().tags == 1 and x[0] == 2
    return True


def test_a_failure_at_any_step_leaves_a_whole_store_or_nothing(fast_path, fast_folder):
    x = arraystore.save(fast_path, np.ones(3))
    x.tag("old")
    x[0] = 2
    for step in count():
        target = fast_folder / str(step)
        try:
            x.copy_to(Failing(target, step))
        except arraystore.StorageError:
            assert assert_whole_or_nothing(target) or not target.exists() or not list(target.iterdir())
        else:
            break
    assert step > 8 and assert_whole_or_nothing(target)


@pytest.mark.slow
def test_writers_compaction_and_vacuum_in_the_middle_of_a_copy(fast_path, target):
    with arraystore.save(fast_path, DATA, tile=(100, 20)) as x:
        x.tag("old")
        x[...] = -DATA
        x.vacuum(keep=1)

    def disturb(done, total):
        with arraystore.open(fast_path, mode="r+") as other:
            if other.tags:
                other.untag("old")
            other[...] = done
            other[3, 3] = 0
            other.compact()
            other.vacuum(keep=1)

    arraystore.open(fast_path).copy_to(target, progress=disturb)
    arraystore.clear_cache()
    np.testing.assert_array_equal(arraystore.open(target)[...], -DATA)
    np.testing.assert_array_equal(arraystore.open(target, version="old")[...], DATA)


def test_copies_beside_a_running_writer_are_whole_commits(fast_path, fast_folder):
    store, stop = arraystore.Store(fast_path, mode="a"), threading.Event()
    a, b = store.save("a", np.zeros(2000), keep=1), store.save("b", np.zeros(2000))

    def write():
        for i in count():
            with store.transaction():
                a[i % 7 :: 7], b[i % 7 :: 7] = i, -i
            store.compact()
            if stop.is_set():
                return

    writer = threading.Thread(target=write)
    writer.start()
    try:
        versions = set()
        for i in count():
            versions.add(arraystore.Store(fast_path).copy_to(fast_folder / str(i)).version)
            with arraystore.Store(fast_folder / str(i)) as copy:
                copy.verify()
                np.testing.assert_array_equal(copy["a"][...], -copy["b"][...])
            if len(versions) == 5 or not writer.is_alive():
                break
    finally:
        stop.set()
        writer.join()
    assert len(versions) == 5


@pytest.mark.slow
def test_a_copy_stays_within_the_budget(path, tmp_path):
    x = arraystore.save(path, np.random.default_rng(0).random((2500, 1000)), encoding="plain", codec=None)
    arraystore.configure(memory="2MB")
    tracemalloc.start()
    try:
        written = x.copy_to(tmp_path / "copy").bytes_written
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert written >= 20_000_000 and peak < 2_000_000


def test_history_lists_a_tagged_version_after_vacuum(fast_path):
    x = arraystore.save(fast_path, np.ones(3))
    x.tag("paper")
    x[0] = x[1] = 2
    before = x.history()
    x.vacuum(keep=1)
    assert x.history() == [before[0], before[-1]] and before[0].tags == ("paper",)
    with pytest.raises(arraystore.VersionExpiredError, match="ask for version 'paper'"):
        arraystore.open(fast_path, version=before[0].version)
    x.untag("paper")
    assert x.history() == before[-1:]
