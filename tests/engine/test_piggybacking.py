"""Scans that run at the same time share their reads, and their results do not change."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arraystore
from arraystore import ops
from tests import internals

V = np.arange(64.0)
CALLS = [
    lambda x, **options: x.sum(0, **options),
    lambda x, **options: x.max(1, **options),
    lambda x, **options: ops.mmchain(x, V, **options),
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    values = np.random.default_rng(0).random((120_000, 64))
    path = tmp_path_factory.mktemp("convoy") / "x.arr"
    return arraystore.save(path, values, tile=(1000, 64), encoding="plain", codec=None)


@pytest.fixture
def x(stored, monkeypatch):
    internals.replace(monkeypatch, piece_bytes=1 << 19)
    with arraystore.open(stored.path) as x:
        yield x


def passes(x, work):
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    return work(), (arraystore.io_stats()["bytes_read"] - before) / x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["40MB", "400MB"])
def test_threads_share_their_reads_to_the_bit(x, memory):
    arraystore.configure(memory=memory, threads=1)
    expected, begun = [call(x).tobytes() for call in CALLS], threading.Barrier(len(CALLS))

    def run(call):
        waiting = [begun.wait]
        return call(x, progress=lambda *_: waiting and waiting.pop()(30)).tobytes()

    def together():
        with ThreadPoolExecutor(len(CALLS)) as threads:
            return list(threads.map(run, CALLS))

    tries = (
        passes(x, together) for _ in range(3)
    )  # a scan does not wait long for a thread that the system starves
    assert any((found == expected or pytest.fail("the bits differ")) and read < 1.3 for found, read in tries)


def test_a_stalled_scan_does_not_hold_up_another(x):
    arraystore.configure(memory="40MB", threads=1)
    stalled, released = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(x.sum, progress=lambda *_: (stalled.set(), released.wait(60)))
        stalled.wait(60)
        began, total = time.monotonic(), x.sum()
        waited = time.monotonic() - began
        released.set()
        assert slow.result() == total
    assert waited < 30


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["16MB", "40MB"])
def test_the_folds_of_one_pass_share_their_reads(stored, memory):
    x = arraystore.open(stored.path)
    arraystore.configure(memory=memory, threads=2)
    lazy = x.lazy()
    folds = lazy.sum(0), lazy @ V, lazy.T @ (lazy @ V), (lazy - V).var(0)
    assert passes(x, lambda: arraystore.compute(*folds[:3]))[1] < 1.1
    assert passes(x, lambda: arraystore.compute(*folds))[1] < 1.1
    assert passes(x, lazy[lazy[:, 0] > 0.5].sum(0).compute)[1] < 1.3
