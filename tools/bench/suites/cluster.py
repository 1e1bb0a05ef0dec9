"""Ten iterations of `x.T @ (x @ v)` on a local Dask cluster, beside Dask on zarr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import arraystore
from arraystore import ops
from tools.bench import datasets
from tools.bench.measure import log, median_of, preload, timed
from tools.bench.report import Report, Table, format_seconds
from tools.bench.suites import Settings

PEERS = ("zarr",)
WORKS = ("plain", "mmchain", "lazy")

COPIES, ITERATIONS = 20, 10
_PEER_ITERATIONS = 2  # each decodes everything anew, and ten would take minutes
_ZARR_ROWS = 1 << 16  # 28 MB a chunk

Step = Callable[[Any, np.ndarray], np.ndarray]

FORMS: dict[str, tuple[str, Step]] = {
    "plain": ("`x.T @ (x @ v)`", lambda x, v: x.T @ (x @ v)),
    "mmchain": ("`ops.mmchain(x, v)`", ops.mmchain),
    "lazy": ("`(x.T @ (x.lazy() @ v)).compute()`", lambda x, v: (x.T @ (x.lazy() @ v)).compute()),
}


class _Stacked:
    def __init__(self, table: np.ndarray) -> None:
        self.table, self.dtype, self.shape = table, table.dtype, (COPIES * len(table), table.shape[1])

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return self.table.take(np.arange(*key[0].indices(self.shape[0])), axis=0, mode="wrap")[:, key[1]]


@contextmanager
def _client(workers: int) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _iterate(step: Callable[[np.ndarray], np.ndarray], width: int, count: int) -> np.ndarray:
    v = np.ones(width)
    for _ in range(count):
        v = step(v)
        v = v / np.linalg.norm(v)
    return v


def _seconds(step: Callable[[np.ndarray], np.ndarray], expected: np.ndarray) -> float:
    def once() -> float:
        seconds, found = timed(_iterate, step, len(expected), ITERATIONS)
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
        return seconds

    _iterate(step, len(expected), 1)  # imports, and fills the pools
    return median_of(once, 3, 6)


def _save_zarr(path: Path, data: _Stacked) -> None:
    import zarr

    stored = zarr.create_array(
        str(path), shape=data.shape, dtype=data.dtype, chunks=(_ZARR_ROWS, data.shape[1])
    )
    for start in range(0, data.shape[0], 4 * _ZARR_ROWS):
        rows = slice(start, start + 4 * _ZARR_ROWS)
        stored[rows] = data[rows, slice(None)]


def _dask_on_zarr(path: Path, expected: np.ndarray) -> float:
    import dask.array as da

    preload(path)
    x = da.from_zarr(str(path))
    (x[: 4 * _ZARR_ROWS].T @ (x[: 4 * _ZARR_ROWS] @ expected)).compute()  # imports
    seconds, found = timed(_iterate, lambda v: (x.T @ (x @ v)).compute(), len(expected), _PEER_ITERATIONS)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    return seconds * ITERATIONS / _PEER_ITERATIONS


def run(settings: Settings) -> Report:
    datasets.require(["Covtype"])
    table = datasets.load("Covtype", settings.scale)
    data, gram = _Stacked(table), table.T @ table
    expected = _iterate(gram.__matmul__, len(gram), ITERATIONS)
    log("cluster: saving")
    x = arraystore.save(settings.folder / "x.arr", data)
    if "zarr" in settings.peers:
        _save_zarr(settings.folder / "x.zarr", data)
    seconds, peer = {}, None
    for workers in (1, 2):
        with _client(workers) as client:
            for work in settings.works:
                log(f"cluster: {work} on {workers}")
                seconds[work, workers] = _seconds(partial(FORMS[work][1], x.on(client)), expected)
            if workers == 2 and "zarr" in settings.peers:
                log("cluster: Dask on zarr")
                peer = _dask_on_zarr(
                    settings.folder / "x.zarr", _iterate(gram.__matmul__, len(gram), _PEER_ITERATIONS)
                )
    rows = []
    for work in settings.works:
        (title, step), one, two = FORMS[work], seconds[work, 1], seconds[work, 2]
        local = _seconds(partial(step, x), expected) if work != "lazy" else None
        rows.append(
            [
                title,
                *(format_seconds(each) if each else "" for each in (local, one, two)),
                f"{one / two:.2f}x",
                f"{peer / two:.1f}x" if peer else "",
            ]
        )
    if peer:
        rows.append(["Dask on zarr, `(x.T @ (x @ v)).compute()`", "", "", format_seconds(peer), "", ""])
    header = ["Form", "No cluster", "One worker", "Two workers", "Against one", "Against Dask on zarr"]
    summary = (
        f"{ITERATIONS} iterations on {COPIES} stacked copies of Covtype, {x.shape[0]:,} x {x.shape[1]}, after one to "
        "warm up. Each worker is a process of one thread, and client and scheduler share their machine. The plain "
        f"form carries `x @ v`, {8 * x.shape[0] / 1e6:.0f} MB, to the client and back. The other forms, and Dask's "
        f"graph, leave it on the workers. zarr has its default codec and chunks of {_ZARR_ROWS:,} rows; "
        f"its time is that of {_PEER_ITERATIONS} iterations, scaled to {ITERATIONS}."
    )
    return Report(summary, [Table("Iterated products on a cluster", header, rows)], settings.peers)
