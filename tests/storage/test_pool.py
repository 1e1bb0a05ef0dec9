import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arraystore
from arraystore.runtime import budget
from arraystore.storage import caches, segments
from arraystore.storage.blocks import Blocks
from arraystore.storage.history.access import create_repository
from arraystore.storage.pool import ABSENT, Pool
from arraystore.storage.refs import REF, as_refs

PAGE = 4096


def refs_of(numbers, sizes=PAGE):
    refs = np.zeros(len(numbers), REF)
    refs["offset"], refs["size"] = numbers, sizes
    return refs


def touch(pool, numbers, *, keep=False):
    ids, _, misses = pool.acquire(refs_of(numbers), None)
    if misses is not None:
        pool.settle(ids[misses], True)
    if not keep:
        pool.release(ids)
    return ids


def resident(pool):
    return sorted(set(range(1000)) - set(pool.absent(refs_of(range(1000))).tolist()))


@pytest.fixture
def pool():
    """Room for 16 pages, so that an eviction round takes exactly one."""
    return Pool(16 * PAGE, 10_000, threading.RLock())


def test_eviction_follows_a_model_lru(pool):
    model = []
    for number in np.random.default_rng(0).integers(0, 30, 400).tolist():
        touch(pool, [number])
        model = [*(other for other in model if other != number), number][-16:]
        assert resident(pool) == sorted(model)


def test_batches_that_keep_missing_evict_more_at_once_but_still_the_oldest():
    pool, counts = Pool(96 * PAGE, 10_000, threading.RLock()), []
    for stop in range(4, 400, 4):
        touch(pool, range(stop - 4, stop))
        counts.append(len(kept := resident(pool)))
        assert kept[0] > stop - len(kept) - 4  # the pages of one batch are equally old
    assert 80 < min(counts[30:]) <= 84  # a sixth has gone, and the rest of a batch has come


def test_pinned_blocks_survive_pressure_shrinking_and_clearing(pool):
    touch(pool, range(100, 115))
    pinned = touch(pool, [0], keep=True)
    start = int(pool.slots["start"][pinned[0]])
    pool.arena[start : start + PAGE] = 7
    for number in range(1, 60):
        touch(pool, [number])
    pool.set_capacity(PAGE)
    pool.clear()
    assert resident(pool) == [0]
    assert (pool.arena[start : start + PAGE] == 7).all()
    pool.release(pinned)
    pool.clear()
    assert pool.used_bytes() == 0


def test_a_batch_larger_than_the_pool_gets_what_there_is(pool):
    ids = touch(pool, range(40), keep=True)
    assert (ids != ABSENT).sum() == 16
    assert touch(pool, [99]).tolist() == [ABSENT]
    pool.release(ids)
    touch(pool, [99])
    assert 99 in resident(pool)


def test_nobody_sees_or_waits_for_a_block_that_is_loading(pool):
    first, _, _ = pool.acquire(refs_of([1]), None)
    second, _, misses = pool.acquire(refs_of([1]), None)
    assert (second.tolist(), misses.tolist()) == ([ABSENT], [0])
    pool.settle(first, True)
    assert pool.acquire(refs_of([1]), None)[2] is None


def test_parsed_objects_are_kept_in_lru_order(pool):
    for key in "abc":
        pool.remember(key, key.upper(), 2000)
    pool.recall("a")
    pool.remember("d", "D", 2000)
    pool.remember("huge", "H", 10_000)
    assert [pool.recall(key) for key in [*"abcd", "huge"]] == ["A", None, "C", "D", None]


@pytest.fixture
def stored(fast_folder):
    """Blocks of mixed sizes, four times the pool in all: their reader, references and contents."""
    arraystore.configure(memory="1MiB")
    arraystore.clear_cache()
    rng = np.random.default_rng(0)
    repo = create_repository(fast_folder / "x.arr")
    sink = repo.sink(repo.newest())
    contents = [rng.bytes(size) for size in [900_000, 0, *(2 ** rng.uniform(0, 16, 600)).astype(int)]]
    yield Blocks(repo.files), as_refs(*map(sink.put, contents)), contents
    sink.abort()


@pytest.mark.parametrize("threads", [1, 4])
def test_mixed_sizes_sweeps_and_reservations_never_mix_blocks_up(stored, threads):
    blocks, refs, contents = stored

    def work(seed):
        rng = np.random.default_rng(seed)
        for step in range(400 // threads):
            chosen = rng.integers(0, len(refs), rng.integers(1, 40))
            with blocks.hold(refs[chosen], caches.pool().sweep(seed) if step % 5 == 0 else None) as held:
                if step % 7 == 0:
                    budget.reserve(int(rng.integers(1 << 20))).release()
                if step % 31 == 0:
                    arraystore.clear_cache()
                assert [held.view(i).tobytes() for i in range(len(chosen))] == [contents[i] for i in chosen]

    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(work, range(threads)))
    assert not caches.pool().slots["pins"].any()
    assert arraystore.io_stats()["pool_bytes"] <= 3 << 18


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_load_leaves_no_pin_and_no_block(stored, monkeypatch, error):
    blocks, refs, contents = stored
    with blocks.hold(refs[2:4]):
        pass

    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(segments, "read_blocks", fail)
        for _ in range(300):  # more failures than the pool has slots
            with pytest.raises(error):
                blocks.hold(refs[2:8])
    assert not caches.pool().slots["pins"].any()
    assert np.array_equal(caches.pool().absent(refs[2:8]), range(2, 6))
    with blocks.hold(refs[2:8]) as held:
        assert [held.view(i).tobytes() for i in range(6)] == contents[2:8]
    assert not len(caches.pool().absent(refs[2:8]))


def traffic(action):
    before = arraystore.io_stats()
    action()
    return {name: total - before[name] for name, total in arraystore.io_stats().items()}


def test_io_stats_count_exactly(stored):
    blocks, refs, contents = stored

    def read():
        with blocks.hold(refs[2:12]):
            pass

    size, nothing = sum(map(len, contents[2:12])), dict.fromkeys(arraystore.io_stats(), 0)
    first = traffic(read)
    assert size <= first["pool_bytes"] <= size + 10 * 512
    assert first | {"pool_bytes": 0} == nothing | {"bytes_read": size, "blocks_read": 10, "misses": 10}
    assert traffic(read) == nothing | {"hits": 10}
    arraystore.clear_cache()
    assert traffic(read) == first


def test_the_pool_yields_to_a_reservation_and_grows_back(stored):
    blocks, refs, _ = stored

    def fill():
        for start in range(2, len(refs), 10):
            with blocks.hold(refs[start : start + 10]):
                pass
        return arraystore.io_stats()["pool_bytes"]

    assert fill() > 500_000
    with budget.reserve(600_000, 600_000):
        assert arraystore.io_stats()["pool_bytes"] <= 2**20 - 600_000
        assert 0 < fill() <= 2**20 - 600_000
    assert fill() > 500_000


def product(x):
    x @ np.ones(x.shape[1], "f")


def slices(x):
    for start in range(0, len(x), 2000):
        x[start : start + 2000]


def saved(path, layout, megabytes):
    """An array whose pages take so many megabytes, and exactly how many bytes that is."""
    rows = (
        megabytes * 4000 * (2 if layout == "btree" else 3) // 3
    )  # a B+-tree keeps a 2-byte key for each cell
    x = arraystore.save(path, np.random.default_rng(0).random((rows, 64), "f"), layout=layout, codec=None)
    stored = x.stats().encoded_bytes if layout == "btree" else x.nbytes
    arraystore.configure(memory="16MB", threads=2)
    arraystore.clear_cache()
    return x, stored


@pytest.mark.parametrize("scan", [product, slices])
@pytest.mark.parametrize("megabytes", [9, 24])
def test_repeated_scans_hit_a_stable_part_and_spare_point_reads(fast_path, layout, scan, megabytes):
    x, stored = saved(fast_path, layout, megabytes)

    def points():
        for row in range(0, len(x), len(x) // 30):
            x[row]

    points()
    scan(x)
    assert traffic(points)["blocks_read"] == 0
    scan(x)
    for _ in range(2):
        assert traffic(lambda: scan(x))["bytes_read"] < stored - 2_500_000
    assert traffic(points)["blocks_read"] == 0


@pytest.mark.slow
def test_a_new_scan_takes_the_pool_over_from_an_old_one(fast_folder, layout):
    (old, _), (new, stored) = (saved(fast_folder / name, layout, 16) for name in ("old.arr", "new.arr"))
    for x in (old, old, new):
        product(x)
    assert traffic(lambda: product(new))["bytes_read"] < stored - 2_500_000


def test_row_by_row_reads_fetch_each_page_once(fast_path, layout):
    x, stored = saved(fast_path, layout, 2)
    arraystore.configure(memory="1MiB")
    counted = traffic(lambda: [x[row] for row in range(0, len(x), 8)])
    assert stored <= counted["bytes_read"] < stored * 1.01
    assert counted["evictions"] > 0


def test_pins_that_are_never_released_go_with_their_holder():
    pool = Pool(1 << 20, 0, threading.RLock())
    kept, _, _ = pool.acquire(refs_of([1]), None)
    pool.settle(kept, True)
    pool.acquire(refs_of([1, 2]), None)  # as after Ctrl-C: one is ready, and the other is still loading
    pool.clear()
    assert pool.absent(refs_of([1, 2])).tolist() == [1]
    pool.release(kept)
    pool.clear()
    assert pool.used_bytes() == 0
