"""Sweeps that are marked as shared read each block once between them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arraystore
from arraystore.storage import caches, segments
from arraystore.storage import pool as pool_module
from arraystore.storage.blocks import Blocks
from arraystore.storage.history.access import create_repository
from arraystore.storage.refs import as_refs

BATCH, BATCHES, POINTS = 4, 200, 40


class Data:
    """Blocks of about 4 KB: four times the pool for sweeps, and a few more for point reads."""

    def __init__(self, blocks, refs, contents):
        self.blocks, self.refs, self.contents = blocks, refs, contents

    def read(self, batch, sweep):
        part = slice(batch * BATCH, (batch + 1) * BATCH)
        with self.blocks.hold(self.refs[part], sweep) as held:
            assert [held.view(i).tobytes() for i in range(BATCH)] == self.contents[part]

    def points(self):
        for batch in range(BATCHES, BATCHES + POINTS // BATCH):
            self.read(batch, None)

    def passes(self, lag, *, shared=True):
        """Two passes, the second `lag` batches behind the first."""
        first, second = begin(shared=shared), begin(shared=shared)
        for batch in range(BATCHES + lag):
            if batch < BATCHES:
                self.read(batch, first)
            if batch >= lag:
                self.read(batch - lag, second)


def begin(*, shared=True):
    sweep = caches.pool().sweep("data")
    sweep.shared = shared
    return sweep


def blocks_read(action):
    before = arraystore.io_stats()["blocks_read"]
    action()
    return arraystore.io_stats()["blocks_read"] - before


@pytest.fixture
def data(fast_folder):
    arraystore.configure(memory="1MiB")
    arraystore.clear_cache()
    rng = np.random.default_rng(0)
    repo = create_repository(fast_folder / "x.arr")
    sink = repo.sink(repo.newest())
    contents = [rng.bytes(size) for size in rng.integers(3500, 4097, BATCH * BATCHES + POINTS)]
    yield Data(Blocks(repo.files), as_refs(*map(sink.put, contents)), contents)
    sink.abort()


def test_a_pass_half_a_ring_behind_reads_nothing(data):
    lag = caches.pool().ring_bytes // 2 // (BATCH * 4096)
    assert lag > 3
    assert blocks_read(lambda: data.passes(lag)) == BATCH * BATCHES
    arraystore.clear_cache()
    assert blocks_read(lambda: data.passes(lag, shared=False)) > 1.7 * BATCH * BATCHES


def test_the_ring_spares_point_reads_and_most_of_the_stable_part(data):
    data.points()
    data.passes(2)
    pool = caches.pool()
    stable = (pool.capacity - pool.ring_bytes) // 4096 - POINTS
    for _ in range(3):
        assert blocks_read(data.points) == 0
        assert blocks_read(lambda: data.passes(2)) <= BATCH * BATCHES - stable
    assert not pool.slots["pins"].any()


def test_sharing_may_begin_and_end_during_a_pass(data):
    first = begin(shared=False)
    for batch in range(100):
        data.read(batch, first)
    first.shared, second = True, begin()
    together = lambda: [data.read(batch, each) for batch in range(100, 180) for each in (first, second)]  # noqa: E731
    assert blocks_read(together) == 80 * BATCH
    first.shared, evictions = False, arraystore.io_stats()["evictions"]
    for batch in range(180, BATCHES):
        data.read(batch, first)
    assert arraystore.io_stats()["evictions"] == evictions


def test_a_point_read_takes_a_block_out_of_the_ring(data):
    sweep = begin()
    for batch in range(BATCHES):
        data.read(batch, sweep)
        if batch == 100:
            data.read(batch, None)
    assert (blocks_read(lambda: data.read(100, None)), blocks_read(lambda: data.read(101, None))) == (
        0,
        BATCH,
    )


def test_threads_in_step_read_each_block_once(data):
    in_step = threading.Barrier(3, timeout=30)

    def scan(sweep):
        for batch in range(BATCHES):
            in_step.wait()
            data.read(batch, sweep)

    with ThreadPoolExecutor(3) as executor:
        assert blocks_read(lambda: list(executor.map(scan, [begin() for _ in range(3)]))) == BATCH * BATCHES


@pytest.mark.parametrize("outcome", ["loaded", "failed", "stuck"])
def test_a_shared_sweep_waits_for_another_threads_read_but_not_for_ever(data, monkeypatch, outcome):
    monkeypatch.setattr(pool_module, "_LOAD_SECONDS", 0.05 if outcome == "stuck" else 600)
    real, begun, finish = segments.read_blocks, threading.Event(), threading.Event()

    def slow(*arguments):
        if not begun.is_set():
            begun.set()
            assert finish.wait(30)
            if outcome == "failed":
                raise OSError
        real(*arguments)

    def both():
        with ThreadPoolExecutor(2) as executor:
            first = executor.submit(data.read, 0, begin())
            assert begun.wait(30)
            second = executor.submit(data.read, 0, begin())
            if outcome == "stuck":
                second.result(30)
            time.sleep(0.05)
            assert second.done() == (outcome == "stuck")
            finish.set()
            second.result(20)
            assert isinstance(first.exception(), OSError) == (outcome == "failed")

    monkeypatch.setattr(segments, "read_blocks", slow)
    assert blocks_read(both) == BATCH * (2 if outcome == "stuck" else 1)
    assert not caches.pool().slots["pins"].any()


def test_a_load_that_was_abandoned_is_taken_over(data):
    caches.pool().acquire(data.refs[:BATCH], None)  # as after Ctrl-C between a claim and its read
    data.read(0, begin())
    assert blocks_read(lambda: data.read(0, begin())) == 0
