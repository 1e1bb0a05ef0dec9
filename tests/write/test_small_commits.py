"""Small commits go through a log, and are versions like any other."""

import gc
import itertools
import multiprocessing
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import arraystore
from arraystore import ConflictError, CorruptionError, Store, VersionExpiredError
from tests.format import reader
from tools.prove.simulator import Simulator


def files_in(path):
    return [file for file in path.rglob("*") if file.is_file()]


def dense(values):
    return values.toarray() if sparse.issparse(values) else values


def change(rng, x, model):
    """One small commit of any kind. Returns the model."""
    value, row = rng.integers(1, 90), rng.integers(len(model))
    rows = rng.integers(0, 3, (rng.integers(1, 4), *model.shape[1:])).astype(model.dtype)
    cell = tuple(int(rng.integers(length)) for length in model.shape)
    match rng.integers(6):
        case 0:
            x[cell] = model[cell] = value % 3 * value
        case 1:
            x[row] = model[row] = rows[0]
        case 2:
            x[[row, -1]] = model[[row, -1]] = value
        case 3:
            x.attrs[f"key {value % 3}"] = int(value)
        case 4:
            with x.transaction():
                x.append(rows)
                model = np.concatenate([model, rows])
                x[-1] = model[-1] = value
                x[cell] = model[cell] = 0
                x.attrs.pop("key 0", None)
        case _:
            assert x.append(rows) == len(model)
            model = np.concatenate([model, rows])
    return model


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((40, 5), "f8", {}),
        ((30,), "i1", {"fill_value": 7}),
        ((9, 3, 4), "c8", {"order": "column", "tile": (4, 2, 2)}),
        ((40, 5), "f4", {"sparse": True}),
    ],
)
def test_every_version_is_what_numpy_says(fast_path, shape, dtype, options):
    rng = np.random.default_rng(0)
    model = rng.integers(0, 3, shape).astype(dtype)
    x, known = arraystore.save(fast_path, model, **options), {}
    for step in range(40):
        model = change(rng, x, model)
        known[x.version] = model.copy(), dict(x.attrs)
        if step % 3 == 0:
            assert_array_equal(dense(x[...]), model)
            assert_array_equal(dense(x[[len(model) - 1, 0]]), model[[-1, 0]])
            assert x.sum() == model.sum() and x.nnz == np.count_nonzero(model != x.fill_value)
        if step == 10:
            x.tag("early")
            known["early"] = known[x.version]
        if step == 25:
            Store(fast_path, "r+").save("other", np.ones(3))
    assert len(list((fast_path / "versions").glob("*.log"))) >= 2
    arraystore.clear_cache()
    folder = reader.Folder(fast_path)
    independent = folder.versions() | folder.tags()
    for version, (values, attrs) in known.items():
        old = arraystore.open(fast_path, version=version, name="data")
        assert_array_equal(dense(old[...]), values)
        assert_array_equal(reader.read_dense(folder, independent[version], "data"), values)
        assert dict(old.attrs) == attrs == independent[version]["body"]["arrays"]["data"]["attrs"]
    x.copy_to(copy := fast_path.with_name("copy"))
    x.restore("early")
    x.compact()
    x.vacuum(keep=1)
    arraystore.clear_cache()
    for store, version, values in [
        (copy, None, model),
        *((each, "early", known["early"][0]) for each in (copy, fast_path)),
    ]:
        with Store(store, version=version) as found:
            found.verify()
            assert_array_equal(dense(found["data"][...]), values)
    assert_array_equal(dense(x[...]), known["early"][0])


def test_many_appends_take_few_files_and_bytes(fast_path):
    rows = np.random.default_rng(0).random((2000, 8))
    x = arraystore.create(fast_path, (0, 8), "f8")
    for row in rows:
        x.append(row)
    assert (
        len(files_in(fast_path)) < 30
        and sum(file.stat().st_size for file in files_in(fast_path)) < 500 * 2000
    )
    assert_array_equal(arraystore.open(fast_path)[...], rows)
    assert_array_equal(arraystore.open(fast_path, version=1234)[...], rows[:1233])
    assert [each.version for each in x.history()] == list(range(1, 2002)) and x.stats().structure[
        "fragments"
    ] < 5


def test_sparse_rows_are_logged_as_their_entries(fast_path):
    rows = sparse.random_array((60, 10**6), density=2e-5, format="csr", rng=0)
    rows = sparse.vstack([rows, sparse.csr_array((1, 10**6))], format="csr")
    x = arraystore.create(fast_path, (0, 10**6), sparse=True)
    for row in range(61):
        x.append(rows[[row]])
    assert len(files_in(fast_path)) < 10 and (x[...] != rows).nnz == 0 and x.nnz == rows.nnz


def test_a_logged_version_gives_the_same_bits_after_its_log_is_folded(fast_path):
    rng = np.random.default_rng(0)
    x = arraystore.save(fast_path, rng.standard_normal((3000, 4)))
    for _ in range(30):
        x.append(rng.standard_normal((20, 4)))
        x[int(rng.integers(3000)), 1] = rng.random()
    number, bits, pickled = x.version, x.sum(0).tobytes(), pickle.dumps(x)
    x.tag("t")
    x.compact()
    arraystore.clear_cache()
    again = [pickle.loads(pickled), *(arraystore.open(fast_path, version=each) for each in (number, "t"))]
    assert [each.sum(0).tobytes() for each in again] == [bits] * 3


def test_threads_that_commit_together_share_a_sync():
    disk = Simulator()
    arraystore.create(disk, (0, 2), "i8").append(np.zeros(2, int))
    handles, syncing, queued = (
        [arraystore.open(disk, "r+") for _ in range(6)],
        threading.Event(),
        threading.Event(),
    )
    disk.before("sync", r"versions/1\.log", lambda: (syncing.set(), queued.wait(30)))
    start = len(disk.log)
    with ThreadPoolExecutor(6) as pool:
        results = [pool.submit(handles[0].append, np.full(2, 1))]
        syncing.wait(30)
        results += [pool.submit(x.append, np.full(2, n)) for n, x in enumerate(handles[1:], 2)]
        threading.Timer(0.3, queued.set).start()
    places = [each.result() for each in results]
    assert [call for call, _ in disk.log[start:]].count("sync") < 6
    assert sorted(x.version for x in handles) == list(range(3, 9))
    assert arraystore.open(disk.after_power_loss())[places, 0].tolist() == [1, 2, 3, 4, 5, 6]


def _append_and_count(path, who):
    with Store(path, "r+") as store:
        for number in range(150):
            store["rows"].append(np.array([who, number]))
            while number % 10 == 0:
                try:
                    store["count"][0] += 1
                    break
                except ConflictError:
                    pass


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("keep", [None, 2])
def test_processes_and_threads_lose_no_commit(fast_path, keep):
    with Store(fast_path, "a") as store:
        store.create("rows", (0, 2), "i8"), store.create("count", (1,), "i8")
        store.keep = keep
    kinds = [multiprocessing.get_context("fork").Process] * 2 + [threading.Thread] * 2
    workers = [kind(target=_append_and_count, args=(fast_path, who)) for who, kind in enumerate(kinds)]
    [each.start() for each in workers], [each.join() for each in workers]
    with Store(fast_path) as store:
        rows = store["rows"][...]
        assert [rows[rows[:, 0] == who, 1].tolist() for who in range(4)] == [list(range(150))] * 4
        assert store["count"][0] == 60
        store.verify()


@pytest.mark.parametrize("size", [1, 9000])
def test_an_idle_handle_holds_back_its_own_version_only(fast_path, size):
    x = arraystore.save(fast_path, np.zeros(9000), keep=5)
    x[0] = 1
    idle, sizes = arraystore.open(fast_path, "r+"), []
    assert idle[0] == 1
    for step in range(1200 if size == 1 else 30):
        x[step % 7 if size == 1 else ...] = step
        sizes.append(len(files_in(fast_path)))
    assert max(sizes) < 30
    assert [each.version for each in x.history()] == [2, *range(x.version - 4, x.version + 1)]
    arraystore.clear_cache()
    assert idle[:2].tolist() == arraystore.open(fast_path, version=2)[:2].tolist() == [1, 0]
    for number in (1, 3, x.version - 5):
        with pytest.raises(VersionExpiredError):
            arraystore.open(fast_path, version=number)
    with pytest.raises(ConflictError):  # what the expired versions wrote is unknown
        idle[0] = 2
    idle[0] = 2
    assert idle.version == x.version + 1 and x.verify().versions <= 6


def test_an_open_transaction_keeps_the_versions_that_it_must_examine(fast_path):
    x = arraystore.save(fast_path, np.zeros((9, 2000)), keep=1)
    other = arraystore.open(fast_path, "r+")
    with x.transaction():
        x[0, 0] += 1
        for row in range(1, 9):
            other[row] = row
    assert x[:, 0].tolist() == [1, *range(1, 9)]


def test_a_policy_does_not_walk_a_large_store_at_each_commit(fast_path):
    with Store(fast_path, "a") as store:
        with store.transaction():
            for number in range(700):
                store.save(f"a{number}", np.arange(2.0) + number)
        store.keep, reads = 2, []
        for step in range(30):
            before = arraystore.io_stats()["blocks_read"]
            store["a0"].resize((step + 3,))
            reads.append(arraystore.io_stats()["blocks_read"] - before)
        assert sum(count > 300 for count in reads) in (1, 2) and len(store.history()) == 2


def test_a_small_write_replaces_damage_as_a_large_one_does(fast_path):
    x = arraystore.save(fast_path, np.arange(6.0))
    x[1] = 9
    (segment,) = (fast_path / "segments").iterdir()
    segment.write_bytes(bytes(segment.stat().st_size))
    arraystore.clear_cache()
    x = arraystore.open(fast_path, "r+")
    with pytest.raises(CorruptionError) as found:
        x.verify()
    for key in found.value.regions["data"]:
        x[key] = 4
    del found
    x.vacuum(keep=1)
    assert x.verify().versions == 1 and x[...].tolist() == [4] * 6


def test_reading_between_commits_keeps_no_replayed_blocks_or_files(fast_path):
    x = arraystore.save(fast_path, np.zeros(50))
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    for step in range(100):
        x[step % 50] += 1
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= before + 1 and x[...].tolist() == [2] * 50
    assert sum(type(each).__name__ == "MemorySegment" for each in gc.get_objects()) < 12


def at_each_call(start, work, intrusion):
    """Run `work` on a handle once for each call that it makes to the disk, with the `intrusion` before that call."""
    for wanted in itertools.count():
        disk, calls = Simulator(), itertools.count()
        start(disk)
        x, other = arraystore.open(disk, "r+"), arraystore.open(disk, "r+")
        disk.on_call = lambda: next(calls) == wanted and intrusion(other)  # noqa: B023
        work(x)
        disk.on_call = None
        if next(calls) <= wanted:
            return
        yield arraystore.open(disk.after_power_loss())


@pytest.mark.parametrize(("ours", "theirs"), [(1, 1), (1, 5000), (5000, 1)])
def test_a_signal_handler_may_commit_in_the_midst_of_a_commit(ours, theirs):
    def start(disk):
        arraystore.create(disk, (0,), "i8").append([0])

    for x in at_each_call(
        start, lambda x: x.append(np.full(ours, 1)), lambda x: x.append(np.full(theirs, 2))
    ):
        assert np.bincount(x[...]).tolist() == [1, ours, theirs] and len(x.history()) >= 4


def test_a_statement_survives_whatever_expires_as_it_begins():
    def start(disk):
        arraystore.save(disk, np.zeros(3, int), keep=1)

    for x in at_each_call(
        start, lambda x: x.append([1]), lambda x: [x.append(np.zeros(5000, int)) for _ in "ab"]
    ):
        assert np.bincount(x[...]).tolist() == [10003, 1]


def test_a_small_statement_is_not_laid_over_an_array_that_was_replaced_meanwhile(fast_path):
    class Late:
        def __array__(self, dtype=None, copy=None):
            if len(other) == 3:
                arraystore.save(fast_path, np.zeros(5), overwrite=True), other.refresh()
            return np.ones(())

    x, other = arraystore.save(fast_path, np.zeros(3)), arraystore.open(fast_path)
    x[...] = Late()
    assert x[...].tolist() == [1] * 5


def test_a_copy_made_of_hard_links_outlives_the_first_record(fast_path):
    x = arraystore.save(fast_path, np.zeros(2))
    shutil.copytree(fast_path, copy := fast_path.with_name("copy"), copy_function=os.link)
    x[0] = 1
    assert arraystore.open(copy)[...].tolist() == [0, 0]


def test_a_handle_follows_a_store_that_a_copy_has_replaced(fast_path):
    x = arraystore.save(fast_path, np.zeros(2))
    shutil.copytree(fast_path, copy := fast_path.with_name("copy"))
    x.resize((3,))
    shutil.rmtree(fast_path), copy.rename(fast_path)
    arraystore.open(fast_path, "r+").resize((5,))
    x.append([1])
    assert x[...].tolist() == [0, 0, 0, 0, 0, 1]


def test_appends_go_on_after_a_recovery_that_carries_a_long_log(fast_path):
    x, rows = arraystore.create(fast_path, (0, 3000), "i8"), np.arange(32)[:, None] + np.arange(3000)
    good = [(x.append(row), x.version) for row in rows[:16]][-1][1]
    x.resize((1, 3000))
    (fast_path / f"versions/{x.version}").write_bytes(b"damaged")
    Store(fast_path, "r+", version=good).restore(good)
    for row in rows[16:]:
        x.append(row)
    assert_array_equal(arraystore.open(fast_path)[...], rows)


@pytest.mark.parametrize("lost", ["leaf", "attributes"])
def test_damage_beneath_a_record_spares_the_other_arrays_and_can_be_restored(fast_path, lost):
    with Store(fast_path, "a") as store:
        with store.transaction():
            for number in range(60):
                store.save(f"a{number:02}", np.arange(3))
        good, before = store.version, set(files_in(fast_path / "segments"))
        with store.transaction():
            store["a00"].resize((4,))
            store["a00"].attrs["long"] = store.attrs["long"] = "x" * 2000
        (segment,) = set(files_in(fast_path / "segments")) - before
        store["a00"].attrs["late"] = store.attrs["late"] = 1
    sound = segment.read_bytes()
    segment.write_bytes(
        bytes(len(sound)) if lost == "leaf" else sound.replace(b'{"attrs":{"long"', bytes(16))
    )
    arraystore.clear_cache()
    store = Store(fast_path, "r+")
    assert store["a50"][...].tolist() == [0, 1, 2]
    for use in (lambda: store["a00"].attrs["late"], lambda: store.attrs["late"], store.verify):
        with pytest.raises(CorruptionError):
            use()
    store.restore(good)
    assert store["a00"][...].tolist() == [0, 1, 2] and not store.attrs
    segment.write_bytes(sound)


def test_a_shortcut_casts_to_the_dtype_that_the_array_has_now(fast_path):
    x, y = arraystore.save(fast_path, np.zeros(1, "i1")), arraystore.open(fast_path, "r+")
    arraystore.save(fast_path, np.zeros(1), overwrite=True)
    x.append(np.array([0.5]))
    y[0] = 300
    assert y[...].tolist() == [300, 0.5]


def test_an_attribute_that_is_set_again_goes_last_as_in_a_dict(fast_path):
    x = arraystore.save(fast_path, np.zeros(1), attrs={"a": 1, "b": 2})
    with x.transaction():
        x.attrs["a"] = x.attrs.pop("a")
    assert list(arraystore.open(fast_path).attrs) == ["b", "a"]


@pytest.mark.parametrize("key", [-1, (slice(None), 0)])
def test_an_appended_row_without_entries_changes_what_a_transaction_has_read(fast_path, key):
    x, other = arraystore.save(fast_path, np.ones((2, 3)), sparse=True), arraystore.open(fast_path, "r+")
    with pytest.raises(ConflictError), x.transaction():
        x.attrs["least"] = float(x[key].min())
        other.append(np.zeros(3))
