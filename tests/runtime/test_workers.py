import os
import subprocess
import sys
import threading
from contextlib import closing

import pytest

import arraystore
from arraystore.runtime.workers import ordered_map, run_all


@pytest.fixture(autouse=True)
def _three_threads():
    arraystore.configure(threads=3)


def run_ordered(task, items, parallel):
    return list(ordered_map(task, items, parallel))


@pytest.mark.parametrize("parallel", [1, 3, 8])
@pytest.mark.parametrize("count", [0, 1, 2, 50])
def test_every_item_runs_once(parallel, count):
    seen = []
    run_all(seen.append, range(count), parallel)
    assert sorted(seen) == list(range(count))
    assert run_ordered(str, iter(range(count)), parallel) == list(map(str, range(count)))


@pytest.mark.parametrize("run", [run_all, run_ordered])
def test_tasks_really_overlap(run):
    barrier, arrivals = threading.Barrier(3, timeout=30), []
    run(lambda _: arrivals.append(barrier.wait()), range(3), 3)
    assert sorted(arrivals) == [0, 1, 2]


def test_results_keep_their_order_and_few_items_are_taken_ahead():
    second_done, taken = threading.Event(), []

    def task(item):
        if item == 0:
            assert second_done.wait(30)
        second_done.set()
        return item

    with closing(ordered_map(task, (taken.append(i) or i for i in range(100)), 2)) as results:
        assert [next(results) for _ in range(5)] == list(range(5))
    assert len(taken) <= 5 + 2


@pytest.mark.parametrize("run", [run_all, run_ordered])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_stops_the_work_and_no_task_outlives_the_call(run, error):
    started, finished = [], []

    def task(item):
        if item == 2:
            raise error
        started.append(item)
        threading.Event().wait(0.01)
        finished.append(item)

    with pytest.raises(error):
        run(task, range(1000), 3)
    assert sorted(started) == sorted(finished)
    assert len(started) < 999


def test_nested_work_runs_inline():
    def outer(_):
        threads = run_ordered(lambda _: threading.get_ident(), range(4), 3)
        return threading.current_thread() is threading.main_thread() or set(threads) == {
            threading.get_ident()
        }

    assert all(run_ordered(outer, range(6), 3))


def test_busy_workers_do_not_block_a_caller():
    busy, release = threading.Barrier(4, timeout=30), threading.Event()
    hog = threading.Thread(target=run_ordered, args=(lambda _: (busy.wait(), release.wait()), range(3), 3))
    hog.start()
    try:
        busy.wait()
        seen = run_ordered(abs, [-1, -2], 2)
        run_all(seen.append, [3, 4], 2)
        assert seen == [1, 2, 3, 4]
    finally:
        release.set()
        hog.join()


def test_work_can_run_at_exit():
    code = (
        "import atexit; from arraystore.runtime.workers import ordered_map; "
        "atexit.register(lambda: print(*ordered_map(abs, [-1, -2, -3], 2)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1 2 3\n"


@pytest.mark.parametrize("queued", [0, 1, 3, 6])
def test_no_more_than_parallel_tasks_run_whoever_runs_them(queued):
    running, peaks, threads = [], [], set()

    def task(item):
        running.append(item)
        peaks.append(len(running))
        threads.add(threading.current_thread())
        threading.Event().wait(0.001)
        running.remove(item)
        return item

    assert list(ordered_map(task, range(60), 3, queued)) == list(range(60))
    assert 2 <= max(peaks) <= 3
    assert queued < 3 or threading.current_thread() in threads


def test_an_error_waits_for_its_turn_even_if_the_caller_met_it():
    results = ordered_map(lambda item: 1 // (item - 5), range(20), 2, 8)
    assert [next(results) for _ in range(5)] == [-1] * 5
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_finishes_an_inherited_map_alone():
    parent, release = os.getpid(), threading.Event()

    def task(item):
        if item and os.getpid() == parent:
            assert release.wait(30)
        return item

    with closing(ordered_map(task, range(9), 3)) as results:
        assert next(results) == 0
        if not (child := os.fork()):
            os._exit(list(results) != list(range(1, 9)))
        release.set()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_a_blas_that_is_loaded_later_is_limited_too_from_any_thread():
    code = """
import numpy, threadpoolctl
from concurrent.futures import ThreadPoolExecutor
from arraystore.runtime.blas import one_blas_thread

def counts():
    return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}

with one_blas_thread():
    pass
import scipy.linalg
threadpoolctl.threadpool_limits(2, "blas")
before = counts()
def limited():
    with one_blas_thread(), one_blas_thread():
        return counts()

assert limited() == ThreadPoolExecutor().submit(limited).result() == {1}
assert counts() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_real_interrupts_leave_no_task_running_and_the_workers_usable():
    code = """
import random, signal, threading, time
import arraystore
from arraystore.runtime.workers import ordered_map, run_all

arraystore.configure(threads=3)
running, rng = set(), random.Random(0)

def task(item):
    if threading.current_thread() is not threading.main_thread():
        running.add(item)
        time.sleep(0.0002)
        running.remove(item)
    time.sleep(0)

def overlap():
    barrier = threading.Barrier(3, timeout=30)
    list(ordered_map(lambda _: barrier.wait(), range(3), 3))

overlap()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(600):
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2e-3))
        while True:
            list(ordered_map(task, range(9), 3, turn % 4)) if turn % 3 else run_all(task, range(9), 3)
    except KeyboardInterrupt:
        assert not running
overlap()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
