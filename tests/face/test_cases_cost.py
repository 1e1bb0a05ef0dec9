"""Work whose cost has run away in other array stores. Costs are counted, never timed."""

import os
import resource
import tracemalloc

import numpy as np
import pytest

import arraystore
from tests.layouts import TREES
from tests.model import assert_bits


def spent(work):
    before = arraystore.io_stats()
    work()
    return {name: total - before[name] for name, total in arraystore.io_stats().items()}


def disk_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_a_gather_reads_each_page_once(path, layout):
    rng = np.random.default_rng(0)
    model = rng.random((1_000_000, 2))
    x = arraystore.save(path, model, layout=layout)
    arraystore.clear_cache()
    everything = spent(lambda: x[...])
    for count in (1000, 10_000, 100_000):
        rows = rng.integers(0, len(model), count)
        arraystore.clear_cache()
        cost = spent(lambda rows=rows: assert_bits(x[rows], model[rows]))
        assert cost["blocks_read"] <= everything["blocks_read"]
        # A tree looks keys up in chunks, and two chunks may share a leaf.
        assert cost["hits"] + cost["misses"] <= everything["hits"] + everything["misses"] + (layout in TREES)


def test_row_by_row_reads_each_page_once(path, layout):
    model = np.random.default_rng(0).random((1024, 1024))
    x = arraystore.save(path, model, layout=layout, tile=(64, 256))
    arraystore.clear_cache()
    everything = spent(lambda: x[...])
    arraystore.configure(memory="1MiB")
    cost = spent(lambda: [assert_bits(x[i], row) for i, row in enumerate(model)])
    assert cost["evictions"] and cost["bytes_read"] <= everything["bytes_read"] * 1.01


@pytest.mark.parametrize("buffer", [None, "200KB"])
def test_many_single_cells_in_one_transaction(path, layout, buffer):
    rng = np.random.default_rng(0)
    model = rng.random((300, 200))
    x = arraystore.save(path, model, layout=layout, tile=(64, 64))
    with x.transaction(buffer=buffer):
        for value, (i, j) in enumerate(rng.integers(0, model.shape, (10_000, 2))):
            x[i, j] = model[i, j] = value
            if value % 97 == 0:
                assert (x[i, j], x[j, j]) == (value, model[j, j])
        assert_bits(x[...], model)
    assert len(x.history()) == 2
    assert_bits(arraystore.open(path)[...], model)


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
@pytest.mark.heavy("btree")
def test_many_tiny_commits(fast_path, layout, few_descriptors):
    rng = np.random.default_rng(0)
    model = rng.random((1000, 100))
    x = arraystore.save(fast_path, model, layout=layout)
    commits = 1000 if layout in TREES else 5000  # a tree has no fragments to pile up
    for value, (i, j) in enumerate(rng.integers(0, model.shape, (commits, 2))):
        x[i, j] = model[i, j] = value
        if value % 250 == 0:
            assert x.stats().structure.get("fragments", 0) <= 12
    arraystore.clear_cache()
    assert spent(lambda: arraystore.open(fast_path)[500, 50])["blocks_read"] <= 12
    assert_bits(x[...], model)
    assert x.vacuum(keep=1).versions_removed >= commits


@pytest.mark.slow
@pytest.mark.heavy("btree", "labtree")
def test_compaction_holds_the_budget(path, layout):
    rng = np.random.default_rng(0)
    arraystore.configure(memory="4MiB")
    model = rng.random((8000, 512))
    x = arraystore.save(path, model, layout=layout)
    for value in range(200 if layout == "fragments" else 50):
        start = rng.integers(7900)
        rows = np.s_[start : start + 30] if value % 2 else rng.integers(0, 8000, 2)
        x[rows] = model[rows] = value
    tracemalloc.start()
    try:
        result = x.compact()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.bytes_written and peak < 4 << 20
    assert_bits(x[...], model)
    assert spent(x.compact)["bytes_written"] == 0
    assert x.version == result.version


@pytest.mark.heavy("btree")
@pytest.mark.slow
def test_a_commit_costs_what_it_changes(path, layout):
    if layout in TREES:
        layout = TREES[layout](capacity=8, fanout=8)  # as small as the tiles
    x = arraystore.save(path, np.arange(40_000.0).reshape(-1, 4), layout=layout, tile=(2, 4))
    stored = x.stats().stored_bytes
    for change in (
        lambda: x.__setitem__((5000, 1), 0),
        lambda: x.__setitem__(np.s_[100:102], 0),
        lambda: x.append(np.ones(4)),
        lambda: x.attrs.update(a=1),
        lambda: x.restore(x.version - 2),
    ):
        arraystore.clear_cache()
        cost = spent(change)
        assert cost["bytes_written"] + cost["bytes_read"] < stored // 10


def test_deleting_everything_frees_everything(path, layout):
    rng = np.random.default_rng(0)
    store = arraystore.Store(path, "a")
    with store.transaction():
        for name in "abc":
            store.save(name, rng.random((300, 100)), layout=layout, codec=None)
    store["a"][[1, 200], [3, 4]] = 1
    with pytest.raises(ZeroDivisionError), store.transaction(buffer=1):
        store["b"][...] = rng.random((300, 100))
        raise ZeroDivisionError
    store.tag("kept")
    store.compact()
    del store["a"], store["b"]
    store["c"].resize((0, 100))
    store.vacuum(keep=1)
    assert disk_bytes(path) > 3 * 240_000
    store.untag("kept")
    store.vacuum(keep=1)
    assert os.listdir(path / "segments") == []
    assert disk_bytes(path) < 2000


def test_compact_frees_the_dead_part_of_a_segment(path, layout):
    model = np.random.default_rng(0).random((2000, 200))
    x = arraystore.save(path, model, layout=layout, tile=(100, 200))
    x.resize((200, 200))
    x.compact()
    x.vacuum(keep=1)
    keys = 2 * x.size * (layout == "btree")
    assert disk_bytes(path) < 1.1 * (x.nbytes + keys)
    assert_bits(x[...], model[:200])
