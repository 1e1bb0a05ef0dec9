import os
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import arraystore
from arraystore.runtime import budget, limits
from arraystore.storage import caches

MB = 10**6


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ARRAYSTORE_", "LOCAL_WORLD_SIZE", "SLURM_")):
            monkeypatch.delenv(name)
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
        ("0::/a\n", {"a/memory.max": "max", "a/memory.high": "300\n", "memory.high": "200"}, [300, 200]),
        (None, {}, []),
    ],
)
def test_container_limits(tmp_path, groups, files, expected):
    assert limits._container_limits(*control_groups(tmp_path, groups, files)) == expected


def control_groups(folder, groups, files):
    for name, text in (files | ({"groups": groups} if groups else {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "groups", folder


def quota(folder, time):
    return {f"{folder}/cpu.cfs_quota_us": f"{time}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "250000 100000\n"}, 3),
        ("0::/a\n", {"a/cpu.max": "800000 100000\n", "cpu.max": "5000 50000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("4:cpu,cpuacct:/a/b\n", quota("cpu,cpuacct/a/b", -1) | quota("cpu,cpuacct/a", 400000), 4),
        ("4:cpuacct,cpu:/docker/id\n3:cpuset:/\n", quota("cpu", 600000) | quota("cpuset", 100000), 6),
    ],
)
def test_a_processor_quota_limits_the_threads(tmp_path, monkeypatch, groups, files, expected):
    cores = partial(limits._container_cores, *control_groups(tmp_path, groups, files))
    monkeypatch.setattr(limits, "_container_cores", cores)
    monkeypatch.setattr(limits, "_cores", lambda: (64, 64))
    assert limits.default_threads() == expected
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert limits.default_threads() == max(expected // 2, 1)


JOB = "SLURM_JOB_ID=7 SLURM_NTASKS_PER_NODE=8 SLURM_TASKS_PER_NODE=8(x4)"


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_SIZE=16", 4),
        ("MPI_LOCALNRANKS=2", 2),
        ("MV2_COMM_WORLD_LOCAL_SIZE=8", 8),
        ("MVP_COMM_WORLD_LOCAL_SIZE=8", 8),
        ("LOCAL_WORLD_SIZE=many", 1),
        ("SLURM_NTASKS_PER_NODE=8", 8),
        (JOB, 1),  # the batch script
        (f"{JOB} SLURM_STEP_ID=4294967290", 1),  # salloc's shell
        (f"{JOB} SLURM_STEP_ID=0", 8),
        (f"{JOB} SLURM_STEP_ID=1 SLURM_STEP_TASKS_PER_NODE=2(x3),4,1 SLURM_NODEID=2", 2),
        (f"{JOB} SLURM_STEP_ID=1 SLURM_STEP_TASKS_PER_NODE=2(x3),4,1 SLURM_NODEID=3", 4),
        (f"{JOB} SLURM_STEP_ID=1 SLURM_STEP_TASKS_PER_NODE=2(x3),4,1 SLURM_NODEID=4", 1),
        (f"{JOB} SLURM_STEP_ID=1 SLURM_STEP_TASKS_PER_NODE=2(x3),4,1", 4),
        (f"{JOB} SLURM_STEP_ID=1 SLURM_STEP_TASKS_PER_NODE=1(x4) LOCAL_WORLD_SIZE=4", 4),
    ],
)
def test_launchers_divide_the_defaults(monkeypatch, variables, ranks):
    monkeypatch.setattr(limits, "_container_limits", lambda: [800 * MB])
    monkeypatch.setattr(limits, "_container_cores", list)
    monkeypatch.setattr(limits, "_cores", lambda: (64, 64))
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert (limits.default_memory(), limits.default_threads()) == (200 * MB // ranks, 64 // ranks)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds processes to cores")
def test_a_rank_that_is_bound_to_its_own_cores_keeps_them(monkeypatch):
    monkeypatch.setattr(limits, "_container_cores", list)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64 if process else 8)))
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4")
    assert limits.default_threads() == 8


def test_reservations_take_half_of_what_is_free_and_return_it():
    free, capacity = 100 * MB - budget.state.reserved, caches.pool().capacity
    with budget.reserve(10**12) as first:
        second = budget.reserve(10**12)
        assert (first.nbytes, second.nbytes) == (free // 2, (free - free // 2) // 2)
        assert caches.pool().capacity <= free // 4
        del second
        first.release()
    assert (100 * MB - budget.state.reserved, caches.pool().capacity) == (free, capacity)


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
    garbage, pool = budget.reserve(MB), caches.pool()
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
                assert (budget.memory_limit(), budget.thread_limit(), budget.state.reserved) == (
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
