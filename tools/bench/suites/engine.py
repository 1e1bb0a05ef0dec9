"""The engine's fixed costs beside h5py, and what its rewrites and shared reads save."""

import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import arraystore
from arraystore import ops
from arraystore.runtime.job import Job
from tools.bench import datasets
from tools.bench.measure import evict, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("h5py",)
WORKS = ("small", "rewrites", "cores", "piggyback")

_Call = Callable[[], Any]


def _race(first: _Call, second: _Call, number: int = 1) -> tuple[float, float]:
    """The median seconds of two calls that take turns, and must agree."""
    np.testing.assert_allclose(first(), second(), 1e-9)
    turns = [[timeit.timeit(call, number=number) / number for call in (first, second)] for _ in range(31)]
    ours, theirs = np.median(turns, axis=0).tolist()
    return ours, theirs


def _small(settings: Settings) -> Iterator[list[str]]:
    import h5py

    table, v = np.random.default_rng(0).random((1000, 20)), np.arange(20.0)
    x = arraystore.save(settings.folder / "small.arr", table)
    with h5py.File(settings.folder / "small.h5", "w") as file:
        file["x"] = table
    with h5py.File(settings.folder / "small.h5") as file:
        peer = file["x"]
        for name, ours, theirs, target in [
            ("`x @ v`", lambda: x @ v, lambda: peer[:] @ v, 1),
            ("`x.sum(0)`", lambda: x.sum(0), lambda: peer[:].sum(0), 1),
            ("`x[100:200, 3:9]`", lambda: x[100:200, 3:9], lambda: peer[100:200, 3:9], 1),
            ("`x[5, 7]`", lambda: x[5, 7], lambda: peer[5, 7], 2),
        ]:
            own, other = _race(ours, theirs, 200)
            ratio = other / own
            yield [
                name,
                *map(format_seconds, (own, other)),
                f"{ratio:.2f}x",
                f"{target}x",
                verdict(ratio >= target),
            ]


def _rewrites(settings: Settings) -> Iterator[list[str]]:
    datasets.require(["Covtype"])
    table, rng = datasets.load("Covtype", settings.scale), np.random.default_rng(0)
    x = arraystore.save(settings.folder / "covtype.arr", table)
    lazy, v, w = x.lazy(), rng.random(table.shape[1]), rng.random(len(table))
    mask, folds = w < 0.5, (lazy.sum(0), (lazy**2).sum(0), abs(lazy).max(0))
    races: list[tuple[str, _Call, str, _Call]] = [
        (
            "`X.T @ (w * (X @ v))`",
            (lazy.T @ (w * (lazy @ v))).compute,
            "`mmchain`",
            partial(ops.mmchain, x, v, w),
        ),
        ("`X.T @ X`", (lazy.T @ lazy).compute, "`gram`", partial(ops.gram, x)),
        ("`X[mask].sum(0)`", lazy[mask].sum(0).compute, "`mask @ x`", lambda: mask @ x),
        (
            "Three folds in a pass",
            partial(arraystore.compute, *folds),
            "One by one",
            lambda: [f.compute() for f in folds],
        ),
    ]
    for name, expression, other, call in races:
        own, theirs = _race(expression, call)
        yield [name, format_seconds(own), other, format_seconds(theirs)]


def _cores(settings: Settings) -> Iterator[list[str]]:
    table, v = np.random.default_rng(0).random((25_000, 20)), np.arange(20.0)
    x, threads = arraystore.save(settings.folder / "cores.arr", table), Job.begin().threads

    def on(count: int, call: _Call) -> Any:
        arraystore.configure(threads=count)
        return call()

    calls: dict[str, _Call] = {
        "`x @ v`": lambda: x @ v,
        "`x.var(0)`": lambda: x.var(0),
        "`gram`": lambda: ops.gram(x),
    }
    for name, call in calls.items():
        one, every = _race(partial(on, 1, call), partial(on, threads, call), 10)
        yield [name, format_seconds(one), format_seconds(every), f"{one / every:.2f}x"]


def _piggyback(settings: Settings) -> Iterator[list[str]]:
    table = np.random.default_rng(0).random((max(int(2_000_000 * settings.scale), 1000), 64))
    x = arraystore.save(settings.folder / "large.arr", table, encoding="plain", codec=None)
    arraystore.configure(memory=max(table.nbytes // 4, 16 << 20))
    calls: list[_Call] = [lambda: x.sum(0), lambda: x.var(0), lambda: x @ np.ones(64), lambda: x.min(1)]
    expected = [table.sum(0), table.var(0), table.sum(1), table.min(1)]
    for name, threads in [("One after another", 1), ("At once", len(calls))]:
        arraystore.clear_cache()
        evict(settings.folder)
        before = arraystore.io_stats()["bytes_read"]
        with ThreadPoolExecutor(threads) as pool:
            seconds, found = timed(lambda pool: list(pool.map(lambda call: call(), calls)), pool)
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair)
        read = arraystore.io_stats()["bytes_read"] - before
        yield [name, format_seconds(seconds), f"{read / table.nbytes:.2f}"]


def run(settings: Settings) -> Report:
    tables = {
        "small": (
            _small,
            "A cached 1,000 x 20 array",
            ["Call", "arraystore", "h5py and NumPy", "Ratio", "Target", "Met"],
        ),
        "rewrites": (_rewrites, "Rewrites, on Covtype", ["Expression", "Time", "Beside", "Time"]),
        "cores": (_cores, "A cached array of 4 MB", ["Call", "One thread", "All cores", "Gain"]),
        "piggyback": (
            _piggyback,
            "Four cold scans of 1 GB, on a quarter of that",
            ["Scans", "Time", "Passes read"],
        ),
    }
    works = [work for work in settings.works if settings.peers or work != "small"]
    found = [
        Table(title, header, list(rows(settings))) for rows, title, header in map(tables.__getitem__, works)
    ]
    summary = "Times are medians of 31 turns, except the cold scans. h5py's dataset is contiguous and its file is open."
    return Report(summary, found, ["h5py"])
