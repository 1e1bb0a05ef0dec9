import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arraystore
from arraystore.storage import budget, limits

MB = 10**6


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("ARRAYSTORE_MEMORY", "ARRAYSTORE_THREADS", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    arraystore.configure(memory=100 * MB, threads=4)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (5, 5),
        (2e9, 2 * 10**9),
        (np.int64(7), 7),
        ("12", 12),
        ("64MB", 64 * MB),
        (" 1.5 gib ", 3 << 29),
        ("2k", 2000),
    ],
)
def test_sizes(size, expected):
    assert limits.parse_bytes(size) == expected


@pytest.mark.parametrize(
    "memory", ["", "MB", "-1GB", "2 bananas", "1,5GB", np.nan, np.inf, True, 0, "1kB", "1e30"]
)
def test_a_bad_budget_is_refused_and_changes_nothing(memory):
    with pytest.raises(arraystore.InvalidError):
        arraystore.configure(memory=memory, threads=1)
    assert (budget.memory_limit(), budget.thread_limit()) == (100 * MB, 4)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "many", True])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(arraystore.InvalidError, match="threads"):
        arraystore.configure(threads=threads)


def test_environment_variables(monkeypatch):
    for name, default, text, value in [
        ("ARRAYSTORE_MEMORY", limits.default_memory, "48MiB", 48 << 20),
        ("ARRAYSTORE_THREADS", limits.default_threads, "7", 7),
    ]:
        monkeypatch.setenv(name, text)
        assert default() == value
        monkeypatch.setenv(name, "lots")
        with pytest.raises(arraystore.InvalidError, match=f"{name}.*lots"):
            default()


def test_the_default_is_a_quarter_of_the_tightest_limit_shared_among_ranks(monkeypatch):
    monkeypatch.setattr(limits, "_container_limits", lambda: [2**63, 800 * MB])
    assert limits.default_memory() == 200 * MB
    monkeypatch.setattr(resource, "getrlimit", lambda _: (400 * MB, 400 * MB))
    assert limits.default_memory() == 100 * MB
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert limits.default_memory() == 25 * MB
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "100000")
    assert (limits.default_memory(), limits.default_threads()) == (limits.MIN_MEMORY, 1)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b\n", {"a/b/memory.max": "max", "a/memory.max": "500", "c/memory.max": "1"}, [500]),
        ("0::/\n", {"memory.max": "700\n"}, [700]),
        ("3:cpu:/x\n2:blkio,memory:/docker/id\n", {"memory/memory.limit_in_bytes": "900"}, [900]),
        (None, {}, []),
    ],
)
def test_container_limits(tmp_path, groups, files, expected):
    for name, text in (files | ({"groups": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits._container_limits(tmp_path / "groups", tmp_path) == expected


def test_reservations_take_half_of_what_is_free_and_return_it():
    free, capacity = 100 * MB - budget._state.reserved, budget.pool().capacity
    with budget.reserve(10**12) as first:
        second = budget.reserve(10**12)
        assert (first.nbytes, second.nbytes) == (free // 2, (free - free // 2) // 2)
        assert budget.pool().capacity <= free // 4
        del second
        first.release()
    assert (100 * MB - budget._state.reserved, budget.pool().capacity) == (free, capacity)


def test_scratch_lowers_parallelism_and_then_refuses_with_figures():
    for each, parallel in [(MB, 4), (30 * MB, 2), (90 * MB, 1)]:
        with budget.scratch(each, "work") as granted:
            assert granted == parallel
    with (
        pytest.raises(arraystore.BudgetError, match=r"work needs 101\.0 MB .* 100\.0 MB"),
        budget.scratch(100 * MB, "work", shared=MB),
    ):
        pass


def test_large_operations_take_turns_but_nested_ones_do_not_wait(monkeypatch):
    monkeypatch.setattr(budget, "_WAIT_SECONDS", 1000)
    entered = threading.Event()

    def second():
        with budget.scratch(60 * MB, "second"):
            entered.set()

    with ThreadPoolExecutor(1) as executor:
        with budget.scratch(60 * MB, "first"), budget.scratch(30 * MB, "nested"):
            waiting = executor.submit(second)
            assert not entered.wait(0.05)
        waiting.result()
    assert entered.is_set()


def test_a_reservation_may_be_collected_inside_the_pool_while_another_thread_reserves():
    garbage, pool = budget.reserve(MB), budget.pool()
    other = threading.Thread(target=lambda: budget.reserve(50 * MB), daemon=True)

    def collect():
        with pool.lock:
            other.start()
            other.join(0.05)
            garbage.release()
        other.join()

    collector = threading.Thread(target=collect, daemon=True)
    collector.start()
    collector.join(30)
    assert not collector.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_the_settings_and_nothing_else(fast_path):
    model = np.arange(400_000.0).reshape(-1, 2)
    x = arraystore.save(fast_path, model, tile=(10_000, 2))
    x @ np.ones(2)
    with budget.reserve(40 * MB) as inherited:
        if not (child := os.fork()):
            status = 1
            try:
                inherited.release()
                assert (budget.memory_limit(), budget.thread_limit(), budget._state.reserved) == (
                    100 * MB,
                    4,
                    0,
                )
                assert arraystore.io_stats()["pool_bytes"] == 0
                assert np.array_equal(x @ np.ones(2), model.sum(axis=1))
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(x[...], model)
