"""Dask, on one cluster of two worker processes. Functions that run there are nested, so they travel by value."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from dataclasses import astuple
from datetime import timedelta
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import arraystore
from arraystore import algorithms, ops
from arraystore.integrations.dask import cluster
from arraystore.read.head import Head
from arraystore.runtime import budget
from tests import internals

ROWS, COLUMNS = 20_000, 12


pytestmark = pytest.mark.slow  # the cluster takes seconds to start


@pytest.fixture(scope="module")
def client():
    with (
        dask.config.set(
            {
                "distributed.worker.profile.enabled": False,
                "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
            }
        ),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=50,
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def distributed(client):
    with client.as_current():  # a client in the configuration would keep a killed worker from restarting
        yield client


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    internals.replace(monkeypatch, piece_bytes=1 << 16)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return rng.standard_normal((ROWS, COLUMNS)) * (rng.random((ROWS, COLUMNS)) < 0.6)


@pytest.fixture(params=["dense", "sparse"])
def x(request, fast_path, table):
    if request.param == "dense":
        return arraystore.save(fast_path, table, tile=(2048, COLUMNS))
    return arraystore.save(fast_path, sparse.csr_array(table), layout=arraystore.Fragments(capacity=10_000))


def bytes_read(client):
    found = client.run(lambda: arraystore.io_stats()["bytes_read"])
    return np.array([found[worker] for worker in sorted(found)])


def segments(path):
    return set(os.listdir(path / "segments"))


def assert_same(found, expected):
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert_array_equal(found, expected, strict=True)


def test_chunks_are_tiles_and_a_slice_reads_only_its_own(fast_path, table):
    x = arraystore.save(fast_path, table, tile=(1000, COLUMNS), encoding="plain", codec=None)
    lazy = x.to_dask()
    assert lazy.chunksize == x.tile
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    assert_same(lazy[3100:3900, 2].compute(scheduler="sync"), table[3100:3900, 2])
    assert 0 < arraystore.io_stats()["bytes_read"] - before < 1.1 * table[:1000].nbytes
    assert x.to_dask((2500, -1)).chunksize == (3000, COLUMNS)
    with pytest.raises(arraystore.InvalidError, match="each of 2 axes"):
        x.to_dask("auto")


def test_a_dask_array_is_fixed_on_its_version(fast_path, table, distributed):
    x = arraystore.save(fast_path, table, tile=(8192, COLUMNS))
    lazy = x.to_dask()
    assert lazy.name == arraystore.open(fast_path).to_dask().name
    x[:] = 0
    x.vacuum(keep=1)
    assert x.to_dask().name != lazy.name
    assert_same(lazy.compute(), table)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 4, 5)])
def test_small_shapes_go_both_ways(fast_path, shape):
    values = np.arange(np.prod(shape, dtype=int), dtype="i2").reshape(shape)
    with dask.config.set(scheduler="sync"):
        lazy = arraystore.save(fast_path, values).to_dask()
        assert_same(np.asarray(lazy.compute()), values)
        assert_same(arraystore.save(fast_path, lazy, name="copy")[...], values)


def test_sparse_chunks_go_both_ways(fast_path, table, distributed):
    lazy = arraystore.save(fast_path, sparse.csr_array(table)).to_dask((7000, 8))
    assert_same(lazy.blocks[1, 1].compute().toarray(), table[7000:14000, 8:])
    assert_same(lazy[5:9000].compute().toarray(), table[5:9000])
    copy = arraystore.save(fast_path, lazy, name="copy")
    assert copy.sparse
    assert_same(copy[:].toarray(), table)
    with pytest.raises(arraystore.UnsupportedError, match="only for matrices"):
        arraystore.create(fast_path, (3, 3, 3), sparse=True, name="tensor").to_dask()
    with pytest.raises(arraystore.InvalidError, match="larger chunks="):
        arraystore.create(fast_path, (10**9, 10**9), name="huge").to_dask()


def test_workers_write_and_the_client_commits_once(fast_path, table, distributed):
    store, told = arraystore.Store(fast_path, "a"), []
    before = arraystore.io_stats()["bytes_written"]
    lazy = da.from_array(table, (3333, 5))
    x = store.save("x", lazy, tile=(2048, COLUMNS), progress=lambda *amounts: told.append(amounts))
    assert arraystore.io_stats()["bytes_written"] - before < table.nbytes / 100
    assert x.version == 1
    assert told[-1] == (table.nbytes, table.nbytes)
    assert_same(x[:], table)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32", "order": "column", "tile": (ROWS, 5)},
        {"order": "z", "tile": (4096, 8)},
        {"encoding": "int8", "tile": (4096, 5)},
        {"encoding": "bitplanes"},
        {"layout": "labtree"},
        {"sparse": True},
    ],
    ids=str,
)
def test_options_give_what_numpy_data_does(fast_path, table, options):
    table = table[:6000]
    expected = arraystore.save(fast_path, table, name="local", **options)
    with dask.config.set(scheduler="threads"):
        found = arraystore.save(fast_path, da.from_array(table, (2500, 7)), **options)
    assert_same(np.asarray(found), np.asarray(expected))


@pytest.mark.parametrize(
    "options", [{"encoding": "int8", "tile": (2048, 5)}, {"layout": "atmatrix"}], ids=str
)
def test_options_on_the_cluster(fast_path, table, distributed, options):
    expected = arraystore.save(fast_path, table[:3000], name="local", **options)
    assert_same(arraystore.save(fast_path, da.from_array(table[:3000], (2500, 7)), **options)[:], expected[:])


def test_a_bucket(s3_path, table, distributed):
    x = arraystore.save(s3_path, da.from_array(table, (10_000, -1)), tile=(10_000, COLUMNS))
    assert_allclose(x.on(distributed).sum(axis=0), table.sum(axis=0))
    assert_same(x.to_dask()[-5:].compute(), table[-5:])


def test_arrays_that_cannot_be_saved_are_refused(fast_path, table):
    lazy = da.from_array(table, (5000, COLUMNS))
    for data, options, message in [
        (lazy[lazy[:, 0] > 0], {}, "compute_chunk_sizes"),
        (da.ma.masked_less(lazy.astype(int), 10**9), {}, "mask"),
        (lazy, {"dtype": "int8"}, "int8"),
        (lazy.map_blocks(lambda block: block[1:], dtype=float), {"tile": (5000, COLUMNS)}, "promised"),
    ]:
        with pytest.raises(arraystore.Error, match=message):
            arraystore.save(fast_path, data, **options)
    assert not (fast_path / "versions").exists()


def test_a_failure_leaves_no_array_and_vacuum_takes_the_orphans(fast_path, table, distributed):
    def fail_last(block, block_id=None):
        if block_id[0] == 3:
            while not os.listdir(fast_path / "segments"):
                time.sleep(0.01)
            raise ZeroDivisionError("in a chunk")
        return block

    store = arraystore.Store(fast_path, "a")
    lazy = da.from_array(table, (5000, COLUMNS)).map_blocks(fail_last, meta=table[:0])
    with pytest.raises(ZeroDivisionError, match="in a chunk"):
        store.save("x", lazy, tile=(5000, COLUMNS))
    assert not list(store)
    assert segments(fast_path)
    store.attrs["later"] = True
    for _ in range(500):  # a cancelled task may still be running, and pins BASE until it ends
        if store.vacuum(keep=1) and not segments(fast_path) and len(store.history()) == 1:
            break
        time.sleep(0.01)
    assert not segments(fast_path)


def test_segments_that_workers_wrote_to_a_copy_are_not_committed(fast_folder, fast_path, monkeypatch):
    store = arraystore.Store(fast_path, "a")
    replica, at = shutil.copytree(fast_path, fast_folder / "replica"), Head.at
    # What a worker finds when each machine has its own copy at the same path.
    monkeypatch.setattr(Head, "at", lambda _, *version: at(replica, *version))
    with dask.config.set(scheduler="sync"), pytest.raises(arraystore.StorageError, match="not a copy"):
        store.save("y", da.ones((ROWS, COLUMNS)))
    assert list(arraystore.Store(fast_path)) == []


def test_a_save_that_vacuum_overtakes_in_a_bucket_is_a_conflict(s3_path):
    store = arraystore.Store(s3_path, "a")

    def overtake(chunk):
        other = arraystore.Store(s3_path, "r+")
        other.attrs["a"] = 1
        other.vacuum(keep=1, older_than=timedelta(0))
        return chunk

    slow = da.ones((ROWS, COLUMNS)).map_blocks(overtake, meta=np.empty((0, 0)))
    with dask.config.set(scheduler="sync"), pytest.raises(arraystore.ConflictError, match="older_than"):
        store.save("y", slow)
    assert list(arraystore.Store(s3_path)) == []


def test_vacuum_spares_a_live_write(fast_path, table, distributed):
    other, seen = arraystore.Store(fast_path, "a"), []

    def meddle(done, total):
        other.attrs["done"] = done
        other.vacuum(keep=1)
        seen.append(done)

    x = arraystore.save(fast_path, da.from_array(table, (5000, -1)), tile=(5000, COLUMNS), progress=meddle)
    assert len(seen) == 4
    arraystore.clear_cache()
    assert_same(x[:], table)


def test_operators_equal_the_local_ones_bit_for_bit(x, table, client):
    rng = np.random.default_rng(1)
    v, u, labels = rng.random(COLUMNS), rng.random(ROWS), rng.integers(5, size=ROWS)
    many, factors = rng.random((ROWS, 9)), [rng.random((ROWS, 3)), rng.random((COLUMNS, 3))]

    def results(x):
        return (
            (x @ v, u @ x, x.T @ many, x.matvec(v), x @ (v * 1j)),
            (ops.mmchain(x, v), ops.mmchain(x, v, u), ops.gram(x), ops.group_sums(x, labels)),
            (ops.mttkrp(x, factors, 0), ops.mttkrp(x, factors, 1)),
            (x.sum(), x.mean(axis=0), x.var(axis=1), x.max(axis=0), np.min(x)),
            (np.argmax(x), np.argmin(x, 0), np.nanargmax(x, 1)),
        )

    found = results(x.on(client))
    assert_same(found, results(x))
    assert_allclose(found[1][1], table.T @ (u * (table @ v)))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_boolean_products_are_boolean(fast_path, table, client, is_sparse):
    flags, v = table > 2, np.arange(COLUMNS) < 2
    on = arraystore.save(fast_path, flags, sparse=is_sparse).on(client)
    np.testing.assert_array_equal(on @ v, flags @ v, strict=True)
    np.testing.assert_array_equal(ops.gram(on), flags.T.astype(int) @ flags, strict=True)
    if not is_sparse:
        np.testing.assert_array_equal(on.T @ on, flags.T @ flags, strict=True)
        chain = on.lazy().T @ (on.lazy() @ v)
        np.testing.assert_array_equal(chain.compute(), flags.T @ (flags @ v), strict=True)


def test_refinement_reads_the_targets_on_the_workers(x, table, client):
    y = table @ np.arange(COLUMNS) + np.arange(ROWS) % 3
    found = algorithms.linreg_cg(x, y, client=client)
    assert_same(astuple(found), astuple(algorithms.linreg_cg(x, y)))


def test_solvers_equal_the_local_ones_bit_for_bit(x, table, client):
    y = table @ np.arange(COLUMNS) + 3
    for solver, argument in [
        (algorithms.linreg_cg, y),
        (algorithms.pca, 2),
        (algorithms.kmeans, 3),
        (algorithms.cp_als, 2),
    ]:
        before = client.run(lambda dask_worker: dask_worker.state.executed_count)
        found = solver(x, argument, max_iterations=2, client=client)
        assert client.run(lambda dask_worker: dask_worker.state.executed_count) != before
        assert_same(astuple(found), astuple(solver(x, argument, max_iterations=2)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dense", {"order": "column", "tile": (4096, 4)}),
        ("dense", {"layout": "labtree"}),
        ("thin", {}),
        ("sparse", {"layout": "labtree"}),
        ("sparse", {"order": "column"}),
        ("sparse", {"layout": "atmatrix"}),
    ],
    ids=str,
)
def test_other_layouts_with_updates(fast_path, table, client, kind, options):
    table = table[:9000] * (kind != "thin")
    if kind == "thin":
        x = arraystore.create(fast_path, table.shape)
    else:
        x = arraystore.save(fast_path, table if kind == "dense" else sparse.csr_array(table), **options)
    x[[5, 8000], [1, 2]] = table[[5, 8000], [1, 2]] = 7
    x, v = x.on(client), np.arange(COLUMNS) / 3
    assert_allclose(x.T @ (x @ v), table.T @ (table @ v))
    assert_allclose(ops.gram(x), table.T @ table)
    assert_allclose(x.std(axis=0), table.std(axis=0))


def test_wide_matrices(fast_path, client):
    table = np.random.default_rng(0).random((2000, 300))
    assert_allclose(ops.gram(arraystore.save(fast_path, table), client=client), table.T @ table)
    matrix = sparse.random_array((50, 1 << 20), density=1e-4, rng=0, format="csr")
    x = arraystore.save(fast_path, matrix, name="sparse").on(client)
    assert_allclose(np.arange(50.0) @ x, np.arange(50.0) @ matrix)


def test_precision_and_client_combine(fast_path, table, client):
    x, v = arraystore.save(fast_path, table, encoding="bitplanes"), np.ones(COLUMNS)
    for view in x.at_precision(4).on(client), x.on(client).at_precision(4):
        assert view.precision == 4
        assert_same(view @ v, x.at_precision(4) @ v)


def test_expressions(fast_path, table, client):
    x, v = arraystore.save(fast_path, table, tile=(2048, COLUMNS)).on(client), np.ones(COLUMNS)
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    assert_allclose((x.T @ (x.lazy() @ v)).compute(), table.T @ (table @ v))
    found = arraystore.compute((x * x).sum(axis=0) / 2, abs(x).max(), x.lazy() @ v)
    for pair in zip(found, [(table**2).sum(axis=0) / 2, abs(table).max(), table @ v], strict=True):
        assert_allclose(*pair)
    assert arraystore.io_stats()["bytes_read"] - before < table.nbytes / 100


def test_any_expression_equals_the_local_one_bit_for_bit(x, table, client, fast_path):
    v, mask = np.arange(COLUMNS) + 1.0, table[:, 0] > 0

    def results(x, **options):
        lazy = x.lazy()
        scaled = (lazy / lazy.std(0))[mask] if not x.sparse else (lazy * v)[mask]
        found = arraystore.compute(scaled.sum(0), (lazy * lazy[::-1]).max(1), scaled @ v, (lazy * 2)[5:900])
        operators = (
            ops.gram(scaled, **options),
            ops.mmchain(scaled, v, **options),
            ops.topk(scaled, v, 3).scores,
        )
        return (*found[:3], found[3].toarray() if x.sparse else found[3], *operators)

    expected, before = results(x), client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert_same(results(x, client=client), expected)
    assert client.run(lambda dask_worker: dask_worker.state.executed_count) != before
    assert_same(results(x.on(client)), expected)
    assert_same(np.asarray(arraystore.save(fast_path, x.on(client) * v, name="scaled")), table * v)


def test_a_lazy_mask_on_the_cluster(fast_path, table, client):
    x = arraystore.save(fast_path, table, tile=(2048, COLUMNS)).on(client).lazy()
    kept, wanted = x[x[:, 0] > 0], table[table[:, 0] > 0]
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    assert_same(kept.compute(), wanted)
    assert_allclose(kept.mean(0).compute(), wanted.mean(0))
    assert_allclose((kept.T @ kept).compute(), wanted.T @ wanted)
    assert arraystore.io_stats()["bytes_read"] - before < table.nbytes / 100


def test_each_worker_keeps_its_tiles(x, client):
    x, v = x.on(client), np.ones(COLUMNS)
    arraystore.clear_cache()
    start = bytes_read(client)
    x.T @ (x @ v)
    warm, stored = bytes_read(client), x.stats().stored_bytes
    assert (abs((warm - start) / stored - 0.5) < 0.25).all()
    own = arraystore.io_stats()["bytes_read"]
    for _ in range(3):
        x.T @ (x @ v)
    assert_same(bytes_read(client), warm)
    assert arraystore.io_stats()["bytes_read"] == own


def test_workers_share_the_machine_and_pin_nothing(x, client):
    x.on(client).sum()
    shares = client.run(lambda: (budget.memory_limit(), budget.thread_limit())).values()
    assert all(memory <= budget.limits.default_memory() // 2 and threads == 1 for memory, threads in shares)
    x[0, 0] = 1
    x.vacuum(keep=1)
    assert len(x.history()) == 1


def test_the_documented_setting_leaves_the_allocator_alone(client):
    assert not any(client.run(lambda: os.environ.get("MALLOC_TRIM_THRESHOLD_")).values())


def test_results_that_exceed_the_budget_come_in_turns(fast_path, table, client, monkeypatch):
    x, v = (
        arraystore.save(fast_path, table, tile=(2048, COLUMNS)),
        np.random.default_rng(0).random((COLUMNS, 30)),
    )
    expected = x @ v
    internals.replace(monkeypatch, cluster_task_bytes=table.nbytes // 4)
    arraystore.configure(memory="4MB")
    assert_same(x.on(client) @ v, expected)


@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.coo_array])
def test_operators_with_large_results_use_the_client(client, fast_path, make):
    rng, store = np.random.default_rng(0), arraystore.Store(fast_path, "a")
    a, m = rng.integers(3, size=(40, 6), dtype="i1"), rng.integers(9, size=(6, 6), dtype="i1")
    on, other = store.save("a", make(a)).on(client), store.save("m", m)
    for call, expected in [
        (partial(ops.matmul, on, other), a @ m.astype(int)),
        (partial(ops.matmul, m, on.T), m.astype(int) @ a.T),
        (partial(ops.transpose, on), a.T),
        (partial(ops.ttv, on, a[:, 0], 0), a[:, 0].astype(int) @ a),
        (partial(ops.ttm, on, m[:4], 1), a @ m[:4].astype(int).T),
    ]:
        for got in (call(), call(out=fast_path.with_name("out"), overwrite=True)):
            np.testing.assert_array_equal(
                got.toarray() if hasattr(got, "toarray") else got, expected, strict=True
            )


def test_what_cannot_use_the_client_says_so(x, client, fast_path):
    on, v = x.on(client), np.ones(COLUMNS)
    for call in [
        lambda: ops.map_blocks(lambda rows: rows @ v, on),
        lambda: algorithms.sgd(on, np.ones(ROWS)),
    ]:
        with pytest.raises(arraystore.UnsupportedError, match="cannot run on a Dask client"):
            call()
    with pytest.raises(arraystore.ReadOnlyError):
        on[0, 0] = 1
    with pytest.raises(arraystore.InvalidError, match="cannot be pickled"):
        pickle.dumps(on)
    with pytest.raises(arraystore.UnsupportedError, match=r"distributed\.Client, not str"):
        x.on("scheduler")
    with x.transaction(), pytest.raises(arraystore.InvalidError, match="uncommitted"):
        x[0, 0] = 1
        x.on(client)


def test_errors_on_workers_reach_the_caller(tmp_path, table, client):
    x = arraystore.save(tmp_path / "x.arr", table)
    largest = max((tmp_path / "x.arr" / "segments").iterdir(), key=os.path.getsize)
    with largest.open("r+b") as file:
        file.seek(1000)
        file.write(b"damage")
    with pytest.raises(arraystore.CorruptionError, match=largest.name):
        x.on(client).sum()


def test_a_missing_extra_says_what_to_install(fast_path):
    code = "import sys, arraystore; sys.modules['dask'] = None; arraystore.save(sys.argv[1], [1]).to_dask()"
    done = subprocess.run([sys.executable, "-c", code, fast_path], capture_output=True, text=True)
    assert "pip install '.[dask]'" in done.stderr


@pytest.fixture
def restarted(client):
    """Closing a cluster while it restarts a worker can hang."""
    yield
    client.wait_for_workers(2, timeout=60)


@pytest.mark.usefixtures("restarted")
def test_a_save_survives_a_worker_killed_after_writing(fast_folder, fast_path, table, distributed):
    def arm():
        from arraystore.storage.sink import Sink

        def sync_and_die(sink, sync=Sink.sync):
            sync(sink)
            try:
                (fast_folder / "killed").touch(exist_ok=False)
            except FileExistsError:
                return
            os._exit(1)

        Sink.sync = sync_and_die

    distributed.run(arm)
    x = arraystore.save(fast_path, da.from_array(table, (5000, -1)), tile=(5000, COLUMNS))
    assert (fast_folder / "killed").exists()
    written = segments(fast_path)
    x.vacuum(keep=1)
    assert len(segments(fast_path)) == 5 < len(written)  # one for each chunk, and the index
    arraystore.clear_cache()
    assert_same(x[:], table)


@pytest.mark.usefixtures("restarted")
def test_a_product_survives_a_lost_worker(fast_folder, fast_path, table, client, monkeypatch):
    def arm():
        from arraystore.ops.products.contraction import Contraction

        Contraction.start = lambda *_: ((fast_folder / "killed").touch(), os._exit(1))

    x, u = arraystore.save(fast_path, table, tile=(2048, COLUMNS)), np.random.default_rng(0).random(ROWS)
    monkeypatch.setattr(cluster, "_INLINE_BYTES", 0)  # so that the argument is lost with the worker
    client.run(arm, workers=[min(client.nthreads())])
    assert_same(u @ x.on(client), u @ x)
    assert (fast_folder / "killed").exists()


def test_workers_skip_what_statistics_rule_out(fast_path, client):
    values = np.arange(600_000.0).reshape(-1, 6) ** 1.1
    lazy = arraystore.save(fast_path, values, tile=(8192, 6), codec=None).on(client).lazy()
    kept, before = lazy[lazy[:, 0] > values[-400, 0]], bytes_read(client).sum()
    np.testing.assert_array_equal(kept.compute(), values[-399:])
    np.testing.assert_allclose(kept.sum(0).compute(), values[-399:].sum(0))
    assert 0 < bytes_read(client).sum() - before < 0.1 * values.nbytes


def test_quantiles_counts_sorts_and_groups_run_on_the_workers(x, table, distributed):
    there, labels = x.on(distributed), np.arange(ROWS) % 5
    for call in (
        lambda a: np.quantile(a, [0.1, 0.9]),
        lambda a: np.quantile(a, 0.9, 1),
        lambda a: np.histogram(a, 9),
        lambda a: tuple(np.unique_counts(np.round(a))),
        lambda a: np.asarray(np.sort(a, 0)[::100] - np.digitize(a, [-1, 1])[::100]),
    ):
        assert_same(call(there), call(table))
    assert_same(there.groupby(labels).var(), x.groupby(labels).var())
