"""What the scan engine promises of every operator."""

import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import arraystore
from arraystore.ops import gram, mmchain
from arraystore.runtime import budget
from arraystore.storage import caches
from tests import internals
from tests.ops.tables import patch, table

V = np.random.default_rng(0).normal(size=300)

OPERATORS = {
    "mean of columns": lambda x, **options: x.mean(axis=0, **options),
    "var of columns": lambda x, **options: x.var(axis=0, **options),
    "max of rows": lambda x, **options: x.max(axis=1, **options),
    "gram": gram,
    "mmchain": lambda x, **options: mmchain(x, V[: x.shape[1]], **options),
}


@pytest.fixture(params=OPERATORS)
def operator(request):
    return OPERATORS[request.param]


@pytest.fixture(scope="module", params=["groups", "column order", "wide"])
def stored(request, tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("scan") / "x.arr", np.random.default_rng(0)
    if request.param == "wide":
        arraystore.save(path, rng.normal(size=(2700, 300)), tile=(300, 300)).close()
        return path
    model = table(60_000) / 7
    options = {"encoding": "columns"} if request.param == "groups" else {"order": "column"}
    with arraystore.save(path, model, tile=(5000, 12), **options) as x:
        patch(x, model)
    return path


@pytest.fixture
def x(stored, monkeypatch):
    internals.replace(monkeypatch, piece_bytes=1 << 18)
    with arraystore.open(stored) as x:
        yield x


def assert_nothing_held():
    assert budget.state.reserved == budget.state.operations == 0
    assert not caches.pool().slots["pins"].any()


def test_the_same_bits_whatever_the_threads_budget_and_cache(x, operator):
    results = set()
    for threads, memory in [(1, "256MB"), (4, "256MB"), (3, "12MB")]:
        arraystore.configure(threads=threads, memory=memory)
        results.add(operator(x).tobytes())
    assert len(results) == 1


def test_progress_rises_to_the_total(x, operator):
    told = []
    operator(x, progress=lambda *both: told.append(both))
    done, totals = zip(*told, strict=True)
    assert len(done) > 2
    assert list(done) == sorted(set(done))
    assert set(totals) == {done[-1]} == {x.nbytes}


def test_an_interrupt_leaves_nothing_held(x, operator):
    arraystore.configure(threads=3)
    expected, calls = operator(x), []

    def interrupt(*both):
        calls.append(both)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:  # its traceback keeps the frames alive
        operator(x, progress=interrupt)
    assert caught.traceback and len(calls) == 1
    assert_nothing_held()
    assert operator(x).tobytes() == expected.tobytes()


def test_scratch_stays_within_the_budget(x, operator):
    arraystore.configure(threads=4, memory="12MB")
    arraystore.clear_cache()  # so that what earlier tests left does not decide which pages the pool takes
    operator(x)  # imports and plans
    reserved, peaks = [], []
    for _ in range(2):  # tracemalloc also counts one-off allocations of the interpreter and of other threads
        tracemalloc.start()
        try:
            result = operator(x, progress=lambda *_: reserved.append(budget.state.reserved))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert min(peaks) - result.nbytes <= max(reserved) <= budget.memory_limit()


@pytest.mark.parametrize(
    "options", [{"encoding": "columns"}, {"encoding": "dictionary"}, {"order": "column"}]
)
def test_a_transactions_own_writes_and_mapped_values(fast_path, options):
    model, v = table(2000), np.arange(12.0)
    x = arraystore.save(fast_path, model, **options)
    with x.transaction():
        patch(x, model)
        for operand, values in [(x, model), (np.square(x), model**2)]:
            np.testing.assert_array_equal(np.asarray(operand.sum(axis=0)), values.sum(axis=0))
            np.testing.assert_array_equal(gram(operand), values.T @ values)
            np.testing.assert_array_equal(mmchain(operand, v), values.T @ (values @ v))


INTERRUPTED = """
import signal, sys
import numpy as np
import arraystore
from arraystore.runtime import budget
from arraystore.storage import caches

signal.signal(signal.SIGINT, signal.default_int_handler)
arraystore.configure(threads=2)
x = arraystore.open(sys.argv[1])

def announce(done, total):
    global announced
    if not announced:
        announced = True
        print("scanning", flush=True)

for operator in (
    lambda: arraystore.ops.gram(x, progress=announce),
    lambda: arraystore.ops.mmchain(x, np.ones(x.shape[1]), progress=announce),
):
    announced = False
    try:
        operator()
    except KeyboardInterrupt:
        print(budget.state.reserved, budget.state.operations, caches.pool().slots["pins"].sum(), flush=True)
"""


@pytest.mark.slow
def test_a_real_interrupt_stops_a_scan_that_would_take_hours(path):
    # A fill value other than zero cannot be skipped.
    with arraystore.create(path, (10**11, 20), "d", fill_value=1) as x:
        x[:100_000] = np.random.default_rng(0).random((100_000, 20))
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED, path], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            for _ in range(2):
                assert child.stdout.readline() == "scanning\n"
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "0 0 0\n"
            assert child.wait(60) == 0
        finally:
            child.kill()
