import dataclasses
import multiprocessing
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import arraystore
from arraystore import BudgetError, CorruptionError, InvalidError, Loader, UnsupportedError
from tests import internals
from tests.loader.batches import MODES, joined, listed, loader_threads, twin_permutation


@pytest.mark.parametrize("n", [0, 3, 7, 500])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_follow_the_stored_order(fast_path, n, drop_last):
    x, y = np.arange(n * 6).reshape(n, 2, 3), np.arange(n)[::-1]
    loader = Loader(arraystore.save(fast_path, x), y, batch_size=7, drop_last=drop_last)
    starts = range(0, n - 6 if drop_last else n, 7)
    assert len(loader) == len(starts)
    got = [(xb.tolist(), yb.tolist()) for xb, yb in loader]
    assert got == [(x[i : i + 7].tolist(), y[i : i + 7].tolist()) for i in starts]


@pytest.mark.parametrize("shape", [(90,), (90, 5), (90, 3, 4)])
def test_any_rank_dense_or_sparse(fast_path, layout, shape):
    rng = np.random.default_rng(0)
    values = rng.random(shape) * (rng.random(shape) < 0.3)
    with arraystore.Store(fast_path, mode="a") as store:
        dense = store.save("dense", values, layout=layout)
        thin = store.save("thin", sparse.coo_array(values), layout=layout)
        arrays = dense, thin, sparse.coo_array(values), np.arange(90)
        for options in {}, {"shuffle": "block"}, {"shuffle": True, "echo": 2}, {"weights": np.arange(90)}:
            for a, b, c, rows in Loader(*arrays, batch_size=32, dtype=(None, "f4", None, None), **options):
                assert_array_equal(a, values[rows], strict=True)
                assert_array_equal(b.toarray(), values[rows].astype("f4"), strict=True)
                assert_array_equal(c.toarray(), values[rows], strict=True)


@pytest.mark.parametrize("mode", MODES)
def test_order_ignores_budget_threads_and_prefetch(fast_path, monkeypatch, mode):
    x = arraystore.save(fast_path, np.random.default_rng(0).random((1001, 40)), tile=(100, 40))
    expected = listed(Loader(x, batch_size=50, seed=9, **mode))
    for memory, threads, prefetch in (150_000, 2, 4), (400_000, 1, 10**30), (400_000, 2, 0):
        internals.force_budget(monkeypatch, memory, threads)
        batches = iter(Loader(x, batch_size=50, seed=9, prefetch=prefetch, **mode))
        first = next(batches)
        assert 0 < internals.reserved() <= memory
        assert listed([first, *batches]) == expected
        assert internals.reserved() == 0


def share_read(x, loader):
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    for batch, rows in loader:
        assert_array_equal(batch[:, 0], rows)
    return (arraystore.io_stats()["bytes_read"] - before) / x.nbytes


@pytest.mark.parametrize(
    ("options", "share"),
    [({}, 1), ({"echo": 2}, 1), ({"rank": 1, "world_size": 4}, 0.25), ({"indices": range(20_000)}, 0.5)],
)
def test_block_shuffle_reads_each_page_once(large, options, share):
    arraystore.configure(memory="16MB")
    loader = Loader(large, np.arange(len(large)), batch_size=256, shuffle="block", seed=0, **options)
    assert 0.99 < share_read(large, loader) / share < 1.1


@pytest.mark.slow
def test_the_pool_supplies_pages_that_blocks_share(tmp_path):
    """Each page meets three blocks."""
    values = np.random.default_rng(0).integers(1 << 30, size=(100_000, 100))
    values[:, 0] = np.arange(len(values))
    x = arraystore.save(tmp_path / "x.arr", values, codec=None, encoding="packed")
    stored = share_read(x, Loader(x, np.arange(len(x)), batch_size=256))
    arraystore.configure(memory="32MB")
    assert share_read(x, Loader(x, np.arange(len(x)), batch_size=256, shuffle="block", seed=0)) < 1.6 * stored


def test_looking_ahead_shares_pages_and_leaves_the_pool_alone(large):
    arraystore.configure(memory="16MB")
    loader = Loader(large, np.arange(len(large)), batch_size=256, shuffle=True, seed=0)
    evictions = arraystore.io_stats()["evictions"]
    assert share_read(large, loader) < 12  # a page for each row would be 40
    assert arraystore.io_stats()["evictions"] - evictions < 300


@pytest.mark.parametrize("background", [True, False])
def test_a_slow_consumer_takes_several_gathers_at_once(monkeypatch, background):
    """A consumer that has had to fetch for itself gets them one by one."""
    lengths = []

    def inline(work, items, *_, **__):
        for item in items:
            lengths.append(len(item))
            yield work(item)

    internals.replace(
        monkeypatch,
        loader_prefetched=inline,
        loader_in_background=lambda: background,
        loader_span_bytes=4 * 10 * 800,
    )
    x = np.arange(100_000).reshape(1000, 100)
    got = [batch[:, 0] // 100 for batch in Loader(x, batch_size=10, shuffle=True, seed=0)]
    assert joined(got) == twin_permutation(0, 0, 1000)
    assert lengths == ([4, 6, 8, 10, 12, 14, 16, 16, 14] if background else [4] * 25)


def test_any_prefetch_will_do():
    assert joined(Loader(np.arange(9), batch_size=2, prefetch=10**30)) == list(range(9))


def test_echoing_reads_each_row_once(fast_path, fetched):
    x = arraystore.save(fast_path, np.arange(5000))
    assert len(joined(Loader(x, batch_size=10, shuffle=True, echo=4))) == 20_000
    assert sorted(fetched) == list(range(5000))


def test_transform_and_dtype_run_in_the_background():
    def transform(xb, yb):
        xb += 0.5  # an echo must not see this
        return {"x": xb, "y": yb, "thread": threading.current_thread()}

    x = np.arange(100, dtype=np.uint8)
    for batch in Loader(x, x, batch_size=8, dtype="float32", transform=transform, echo=2):
        assert (batch["x"].dtype, batch["y"].dtype) == (np.float32, np.uint8)
        assert_array_equal(batch["x"], batch["y"] + 0.5)
        assert batch["thread"] is not threading.current_thread()


def test_epochs_versions_and_pickles(fast_path):
    x = arraystore.save(fast_path, np.arange(100))
    loader = Loader(x, batch_size=8, shuffle=True, transform=np.abs)
    x[...] = 0
    assert joined(loader) == twin_permutation(loader.seed, 0, 100)
    loader.set_epoch(7)
    copy = pickle.loads(pickle.dumps(loader))
    assert joined(loader) == joined(copy) == twin_permutation(loader.seed, 7, 100)
    assert joined(loader) == twin_permutation(loader.seed, 8, 100)


@pytest.mark.parametrize("transform", [None, np.abs])
def test_a_failed_read_reaches_the_caller_after_the_batches_before_it(large, monkeypatch, transform):
    rows, failed, seen = internals.find("loader_rows"), [], []

    def failing(self, indices):
        if 15_000 in indices:
            failed.append(indices[0])
            raise CorruptionError("damaged")
        return rows(self, indices)

    internals.replace(monkeypatch, loader_rows=failing)
    with pytest.raises(CorruptionError, match="damaged"):
        seen.extend(len(batch) for batch in Loader(large, batch_size=100, transform=transform))
    assert [sum(seen)] == failed
    assert not loader_threads() and internals.reserved() == 0


@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration])
@pytest.mark.parametrize("prefetch", [0, 4])
def test_a_failed_transform_reaches_the_caller(error, prefetch):
    def transform(batch):
        raise error

    with pytest.raises((ZeroDivisionError, RuntimeError)):
        list(Loader(np.arange(999), batch_size=10, transform=transform, prefetch=prefetch))
    assert not loader_threads() and internals.reserved() == 0


@pytest.mark.parametrize("transform", [None, np.abs])
def test_leaving_early_stops_the_threads(large, fetched, transform):
    for _ in Loader(large, batch_size=10, transform=transform):
        assert loader_threads()
        break
    assert not loader_threads() and internals.reserved() == 0
    assert len(fetched) < 10_000


def test_stats_tell_waiting_from_working(monkeypatch):
    clock = [0.0]

    def load(batch):
        clock[0] += 1
        return batch

    internals.replace(monkeypatch, loader_clock=lambda: clock[0])
    loader = Loader(np.arange(50), batch_size=10, transform=load, prefetch=0)
    assert loader.stats().wait_fraction == 0
    for _ in range(2):
        for _ in loader:
            clock[0] += 3
        assert dataclasses.astuple(loader.stats()) == (5, 5, 20)
    assert loader.stats().wait_fraction == 0.25


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("transform", [None, np.abs])
def test_fork_while_prefetching(transform):
    arraystore.configure(memory="16MB")
    loader = Loader(np.arange(90_000), batch_size=500, transform=transform)
    batches = iter(loader)
    next(batches)

    def check():
        assert joined(loader) == list(range(90_000))
        assert joined(batches) == list(range(500, 90_000))

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    check()
    child.join(60)
    assert child.exitcode == 0


def test_refusals():
    x = np.arange(4)
    for arrays in [(), (x, x[:3]), (np.array(1),)]:
        with pytest.raises(InvalidError):
            Loader(*arrays, batch_size=2)
    bad = {
        "batch_size": [0, 1.5, True],
        "shuffle": ["blocks", 1, None],
        "seed": [-1],
        "prefetch": [-1],
        "drop_last": [1],
        "indices": [[4], [-5], [0.5], [True], [[0]], [[0], []], 2],
        "weights": [[1], [0] * 4, [1, 1, 1, -1], [1, 1, 1, np.nan], list("abcd")],
        "dtype": [("f4", "f4")],
        "echo": [0],
        "rank": [-1, 1],
        "world_size": [0],
        "uneven": ["even"],
        "block_rows": [2],
    }
    for name, values in bad.items():
        for value in values:
            with pytest.raises(InvalidError, match=name):
                Loader(x, **{"batch_size": 2, name: value})
    for options in {"shuffle": True}, {"shuffle": "block"}, {"weights": x}:
        with pytest.raises(InvalidError, match="same seed"):
            Loader(x, batch_size=2, world_size=2, **options)
    with pytest.raises(InvalidError, match="weights"):
        Loader(x, batch_size=2, shuffle="block", weights=x)
    for array, options in [
        ([x, x], {}),
        (np.ma.masked_less(x, 2), {}),
        (x, {"transform": 3}),
        (x * 1j, {"dtype": "f4"}),
        (sparse.eye_array(3), {"dtype": "f2"}),
    ]:
        with pytest.raises(UnsupportedError):
            Loader(array, batch_size=2, **options)


def test_only_the_exact_shuffle_needs_room_for_every_row():
    arraystore.configure(memory="16MB")
    rows = np.broadcast_to(np.int8(1), (30_000_000,))
    with pytest.raises(BudgetError, match=r'order of 30,000,000.*shuffle="block".*needs 120'):
        next(iter(Loader(rows, batch_size=2, shuffle=True)))
    for shuffle in False, "block":
        assert next(iter(Loader(rows, batch_size=999, shuffle=shuffle))).sum() == 999
