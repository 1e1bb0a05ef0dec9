"""Ctrl-C at any moment of an everyday call reaches the caller, and leaves nothing pinned, locked or reserved."""

import subprocess
import sys

import pytest

from tests.paths import ROOT

PROGRAM = """
import gc, random, signal, sys, time
import numpy as np
import arraystore
from tests import internals

arraystore.configure(threads=1)
path, rng = sys.argv[1], random.Random(0)
with arraystore.Store(path, "a") as store:
    store.save("dense", np.random.default_rng(0).random((40, 30)))
    store.save("tree", np.ones((40, 30)), layout="btree")
    store.save("sparse", np.eye(30), sparse=True)

def opened(name="dense"):
    return arraystore.open(path, "r+", name=name)

def transact():
    with (x := opened("tree")).transaction():
        x[1, 1] += 1

def drop():  # nearly all of its time goes to finalizers
    dropped.clear()

CALLS = {
    "open": opened,
    "drop": drop,
    "read": lambda: (arraystore.clear_cache(), opened()[[1, 30]]),
    "write": lambda: opened().__setitem__(3, 1),
    "sparse write": lambda: opened("sparse").__setitem__(3, np.ones(30)),
    "transaction": transact,
    "product": lambda: opened() @ np.ones(30),
    "expression": lambda: (opened() * np.ones(30) + 1).sum().compute(),
    "cells": lambda: next(opened("sparse").cells(order="column")),
}

def interrupted(call, delay):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        call()
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            pass
        for _ in range(5000):  # the signal may still be on its way
            time.sleep(0.001)
    except KeyboardInterrupt:
        return True
    return False

signal.signal(signal.SIGALRM, signal.default_int_handler)
gc.disable()  # nothing may wait for the collector
for name, call in CALLS.items():
    for turn in range(102):
        dropped = [(opened(), internals.find("reserve")(10)) for _ in range(5 * (call is drop))]
        if turn < 2:  # to import what it needs, and to learn when it can be hit
            start = time.perf_counter()
            call()
            length = time.perf_counter() - start
        else:
            assert interrupted(call, rng.uniform(1e-6, length)), f"{name} lost an interrupt"
        dropped = []
        assert internals.budget_is_idle(), name
    with opened() as x:
        x.attrs["after"] = name
        assert x.vacuum(keep=1).held_version is None, name
        x.verify()
    arraystore.clear_cache()
    assert arraystore.io_stats()["pool_bytes"] == 0, name
"""


@pytest.mark.slow
def test_real_signals(fast_path):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, fast_path], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_ctrl_c_while_a_dropped_loader_stops_its_threads_is_not_lost(fast_path):
    code = """
import signal, sys, threading, time
import numpy as np, arraystore

def slow(batch):
    if batch[0, 0] and threading.current_thread() is not threading.main_thread():
        begun.set(), left.wait(), time.sleep(0.1)
        if once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
    return batch

signal.signal(signal.SIGINT, signal.default_int_handler)
rows = np.arange(4).repeat(500_000).reshape(4, -1)  # large enough for each to be a task of its own
begun, left, once = threading.Event(), threading.Event(), threading.Lock()
try:
    for _ in arraystore.Loader(arraystore.save(sys.argv[1], rows), batch_size=1, transform=slow):
        begun.wait(), left.set()
        break
    time.sleep(10)
except KeyboardInterrupt:
    print("interrupted")
"""
    done = subprocess.run([sys.executable, "-c", code, fast_path], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")
