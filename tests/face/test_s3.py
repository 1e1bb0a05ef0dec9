"""Arrays in a bucket, and stores that are copied or lie on media that refuse writes."""

import errno
import fcntl
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from scipy import sparse

import arraystore
from tests import internals
from tests.cli.command import succeed

NOW = timedelta(0)


def values(*shape):
    return np.random.default_rng(0).random(shape)


def reopened(location, **options):
    arraystore.clear_cache()
    return arraystore.open(location, **options)


def test_update_compact_vacuum_verify(s3_path, matrix_layout):
    expected = values(40, 30)
    x = arraystore.save(s3_path, expected, layout=matrix_layout)
    x.tag("first")
    with x.transaction():
        x[3:9, 4] = expected[3:9, 4] = 7
        x[[1, 30], [2, 20]] = expected[[1, 30], [2, 20]] = -1
    x.compact()
    assert x.vacuum(keep=1, older_than=NOW).versions_removed >= 2
    assert np.array_equal(reopened(s3_path)[:], expected)
    assert np.array_equal(reopened(s3_path, version="first")[:], values(40, 30))
    assert x.verify().tags == 1


def test_sparse_arrays_operators_and_out(s3_path):
    matrix = sparse.random_array((300, 40), density=0.1, format="csr", rng=0)
    arraystore.save(s3_path, matrix)
    x, target = reopened(s3_path), replace(s3_path, url=s3_path.url + "2")
    assert (x[5:200] != matrix[5:200]).nnz == 0
    arraystore.ops.matmul(x, values(40, 3), out=target)
    np.testing.assert_allclose(reopened(target)[:], matrix @ values(40, 3))


@pytest.mark.slow
def test_a_large_write_stays_in_the_budget_and_reads_itself(s3_path, proxy):
    arraystore.configure(memory="32MB")
    expected, peak = values(3000, 500), []
    proxy.rule("PUT .*/segments/", lambda: peak.append(internals.reserved()), times=1000)
    store = arraystore.Store(proxy.to(s3_path), "a")
    with store.transaction():
        x = store.save("x", expected, tile=(50, 500))
        assert np.array_equal(x[::7], expected[::7])
        assert arraystore.Store(s3_path).version == 0
    assert len(peak) > 10 and max(peak) < 16e6
    arraystore.configure(memory="1GB")
    proxy.reset()
    np.testing.assert_allclose(x.sum(axis=0), expected.sum(axis=0))
    assert len(proxy.log) < 2 * len(peak) + 60  # the tiles' headers, and then whole segments


def test_an_abandoned_transaction_leaves_nothing(s3_path):
    arraystore.configure(memory="32MB")
    store = arraystore.Store(s3_path, "a")
    with pytest.raises(KeyError), store.transaction():
        store.save("x", values(600, 500), tile=(50, 500))
        raise KeyError
    assert (list(store), internals.files_at(s3_path).names("segments")) == ([], [])


def test_conflicts_and_rebasing(s3_path):
    x = arraystore.save(s3_path, np.zeros(10))
    other = arraystore.open(s3_path, "r+")
    with x.transaction():
        x[0] = 1
        other[1] = 2
        other.vacuum(keep=2, older_than=NOW)  # its version changes nothing, so it meets nothing
    with pytest.raises(arraystore.ConflictError, match="same cells"), x.transaction():
        x[2] = 3
        other[2] = 4
    with pytest.raises(arraystore.ConflictError, match="vacuum"), x.transaction():
        x[3] = 5
        other[4] = 6
        other.vacuum(keep=1, older_than=NOW)
    assert reopened(s3_path)[:5].tolist() == [1, 2, 4, 0, 6]


def test_a_reader_past_its_grace_is_told_so(s3_path):
    arraystore.save(s3_path, values(50))
    reader, pickled = reopened(s3_path), pickle.dumps(arraystore.open(s3_path))
    arraystore.save(s3_path, np.ones(50), overwrite=True).vacuum(keep=1, older_than=NOW)
    arraystore.clear_cache()  # of the page that the overwrite compared
    for late in (lambda: reader[:], lambda: pickle.loads(pickled)[:]):
        with pytest.raises(arraystore.VersionExpiredError):
            late()
    reader.refresh()
    assert reader[0] == 1


def test_a_keep_policy_waits_for_the_grace_period(s3_path, monkeypatch):
    x = arraystore.save(s3_path, values(50), keep=1)
    x[:] = 1
    assert len(x.history()) == 2
    internals.replace(monkeypatch, vacuum_grace=NOW)
    x[:] = 2
    assert [(each.version, each.operation) for each in x.history()][1:] == [(4, "vacuum")]
    assert (len(internals.files_at(s3_path).names("segments")), reopened(s3_path)[0]) == (1, 2)


def test_damage_names_the_object(s3_path):
    x = arraystore.save(s3_path, values(5000))
    files = internals.files_at(s3_path)
    (name,) = files.names("segments")
    data = files.read(f"segments/{name}")
    for damaged in (bytes([data[0] ^ 1]) + data[1:], data[:100]):
        files.note(f"segments/{name}", damaged)
        for read in (x.verify, lambda: reopened(s3_path)[:]):
            with pytest.raises(arraystore.CorruptionError, match=name):
                read()


def _append(x, worker):
    arraystore.clear_cache()
    for step in range(3):
        x.append([10 * worker + step])


@pytest.mark.slow
def test_forked_writers_lose_nothing(s3_path):
    x = arraystore.save(s3_path, [-1])  # obstore is running by the time of the fork
    workers = [multiprocessing.get_context("fork").Process(target=_append, args=(x, i)) for i in range(3)]
    for worker in workers:
        worker.start()
    _append(x, 3)
    for worker in workers:
        worker.join(120)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert sorted(reopened(s3_path)[:]) == [-1, *(10 * i + step for i in range(4) for step in range(3))]


@pytest.mark.slow
def test_a_pickle_opens_in_a_new_process_even_at_its_exit(s3_path):
    x = arraystore.save(s3_path, [1, 2, 3])
    script = (
        "import atexit, pickle, sys; x = pickle.load(sys.stdin.buffer); atexit.register(x.append, [x.sum()])"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(x), check=True)
    assert reopened(s3_path)[:].tolist() == [1, 2, 3, 6]


@pytest.mark.slow
def test_a_process_may_first_use_a_bucket_at_its_exit(s3_path):
    x = arraystore.save(s3_path, [1, 2, 3])
    script = """
import arraystore, atexit, pickle, sys
atexit.register(lambda: pickle.load(sys.stdin.buffer).append([4]))
"""
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(x), check=True)
    assert reopened(s3_path)[:].tolist() == [1, 2, 3, 4]


def test_converting_stages_in_a_local_folder(s3_url, path):
    arraystore.save(path, values(60, 50))
    succeed("convert", path, s3_url)
    succeed("convert", s3_url, "--order", "column", "--memory", "16MB")
    assert reopened(s3_url).order == "column"
    assert np.array_equal(reopened(s3_url)[:], values(60, 50))


def test_files_copied_between_disk_and_bucket_are_a_store(s3_path, path, tmp_path):
    x = arraystore.save(path, values(50))
    x[0] = 1
    x.vacuum(keep=1)
    files = internals.files_at(s3_path)
    for file in filter(os.path.isfile, path.rglob("*")):
        files.note(str(file.relative_to(path)), file.read_bytes())
    y = arraystore.open(s3_path, "r+")
    y[1] = 2
    y.vacuum(keep=1, older_than=NOW)
    for folder in ("versions", "segments"):
        (tmp_path / "back" / folder).mkdir(parents=True)
        for name in files.names(folder):
            (tmp_path / "back" / folder / name).write_bytes(files.read(f"{folder}/{name}"))
    z = reopened(tmp_path / "back", mode="r+")
    z.verify()
    z[2] = 3
    z.vacuum(keep=1)
    assert z[:4].tolist() == [1, 2, 3, values(50)[3]] and len(z.history()) == 1


def _read_as_a_stranger(copy):
    """Root may write anywhere, so it becomes a user who may not."""
    if os.geteuid() == 0:
        os.setuid(65534)
    with pytest.raises(PermissionError):
        (copy / "versions" / "new").touch()
    x = reopened(copy, mode="r+")
    assert (x[0], reopened(copy, version="t")[0], len(x.history()), x.verify().tags) == (7, 0, 2, 1)
    with pytest.raises(arraystore.StorageError) as caught:
        x[0] = 8
    assert caught.value.errno == errno.EACCES


@pytest.mark.parametrize("medium", ["permissions", "mount"])
def test_an_idle_copy_opens_where_nothing_can_be_written(fast_folder, path, medium, monkeypatch):
    x = arraystore.save(path, np.arange(5))
    x.tag("t")
    x[0] = 7
    x.verify()  # everything is imported while it may still be read
    copy = fast_folder / "copy.arr"
    subprocess.run(["cp", "-r", path, copy], check=True)
    shutil.rmtree(path)
    (copy / "versions/1.ok").unlink()  # so that the reader wants to sync the folder
    with open(copy / "versions/1.log", "r+b") as log:  # and the log, whose header is then torn
        log.write(bytes(12))
    if medium == "mount":  # as on a squashfs or a DVD, which may have neither syncs nor locks

        def refuse(code):
            def call(*arguments):
                raise OSError(code, os.strerror(code))

            return call

        monkeypatch.setattr(os, "fsync", refuse(errno.EROFS))
        monkeypatch.setattr(os, "fdatasync", refuse(errno.EROFS), raising=False)
        monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOLCK))
    subprocess.run(["chmod", "-R", "a=rX", fast_folder], check=True)
    reader = multiprocessing.get_context("fork").Process(target=_read_as_a_stranger, args=(copy,))
    reader.start()
    reader.join()
    subprocess.run(["chmod", "-R", "u+w", fast_folder], check=True)
    assert reader.exitcode == 0


def test_statistics_come_in_one_request(s3_path, proxy):
    values = np.random.default_rng(0).random((24 * 2048, 8)).cumsum(0)
    arraystore.save(s3_path, values, tile=(2048, 8))
    arraystore.clear_cache()
    y = arraystore.open(proxy.to(s3_path))
    proxy.reset()
    np.testing.assert_array_equal(y.max(0), values[-1])
    assert len(proxy.log) <= 3  # after the root and its one node
    np.testing.assert_array_equal(y[y.lazy()[:, 0] < values[100, 0]], values[:100])
    assert len(proxy.log) <= 5


@pytest.mark.parametrize("codec", [None, "lz4"])
def test_whole_tiles_come_with_their_headers(s3_path, proxy, codec):
    values = np.random.default_rng(0).integers(0, 99, (12 * 512, 64)).astype(float)
    x = arraystore.save(s3_path, values, tile=(512, 64), encoding="plain", codec=codec)

    def requests(read):
        arraystore.clear_cache()
        y = arraystore.open(proxy.to(s3_path))
        proxy.reset()
        np.testing.assert_array_equal(read(y), read(values))
        return len(proxy.log)

    assert requests(lambda y: y[:]) <= 3 and requests(lambda y: y.sum(axis=0)) <= 3
    assert requests(lambda y: y[700:5000]) <= 6
    x[600:1100, 3:] = values[600:1100, 3:] = -1  # guesses are now wrong in places
    x.compact()
    requests(lambda y: y[:])
    requests(lambda y: y[700:5000])
