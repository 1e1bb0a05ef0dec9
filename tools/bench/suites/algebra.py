"""Compression and linear algebra on real tables, against NumPy in RAM and loops over other stores."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np

import arraystore
from arraystore.runtime import budget
from arraystore.runtime.limits import format_bytes
from tools.bench import datasets, encodings
from tools.bench.chains import LOOPED, Call, fastest, require_close, time_stores
from tools.bench.encodings import disk_bytes
from tools.bench.measure import log, median_of, require_equal, timed
from tools.bench.peers import load_systems
from tools.bench.peers.ours import Ours
from tools.bench.peers.system import THREADS, System
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings
from tools.bench.works import Timing, Trial

PEERS = (*LOOPED, "tiledb", "dask")
_NEEDS = {
    "covtype-size": ["Covtype"],
    "covtype-chain": ["Covtype"],
    "mnist-chain": ["MNIST"],
    "random-chain": [],
    "covtype-save": ["Covtype"],
    "covtype-rows": ["Covtype"],
    "shared-scan": [],
    "matmul": [],
    "encodings": list(datasets.FILES),
}
WORKS = tuple(_NEEDS)

_LEAST_BUDGET = 16 << 20  # binds only in scaled-down runs
_RANDOM_SHAPE = (500_000, 256)
_SHARED_SHAPE = (262_144, 64)
_MATMUL_SIDE = 4096
_ONCE = 1.02  # reads may exceed the stored bytes by this much: indexes, and gaps between pages


class _Run:
    """Each work adds rows to `targets`, and its rivals' figures to `details`."""

    def __init__(self, settings: Settings) -> None:
        self.folder, self.scale, self.peers = settings.folder, settings.scale, settings.peers
        self.default_budget = budget.memory_limit()
        self.targets: list[list[str]] = []
        self.details: list[list[str]] = []

    @cached_property
    def covtype(self) -> np.ndarray:
        return datasets.load("Covtype", self.scale)

    def _systems(self, *peers: str) -> list[System]:
        return [system for peer in peers if peer in self.peers for system in load_systems(peer)]

    def _trial(self, system: System) -> Trial:
        return Trial(system, self.folder / "trial", self.covtype, self.default_budget)

    def _random(self, shape: tuple[int, int], dtype: type, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).random((max(int(shape[0] * self.scale), 64), shape[1]), dtype)

    @contextmanager
    def _stored(self, memory: int, *arrays: np.ndarray) -> Iterator[list[arraystore.Array]]:
        """The arrays, saved with default settings and then opened with an empty pool under this budget."""
        arraystore.configure(memory=self.default_budget)
        paths = [self.folder / f"{index}.arr" for index in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            arraystore.save(path, array).close()
        arraystore.configure(memory=max(memory, _LEAST_BUDGET))
        arraystore.clear_cache()
        opened = [arraystore.open(path) for path in paths]
        yield opened
        for path, x in zip(paths, opened, strict=True):
            x.close()
            shutil.rmtree(path)
        arraystore.clear_cache()

    def _detail(self, work: str, timings: dict[str, Timing]) -> None:
        self.details += [[work, name, format_seconds(t.seconds), t.call] for name, t in timings.items()]

    def _race(self, work: str, ours: Timing, rivals: dict[str, Timing], target: float) -> None:
        if not rivals:
            self.targets.append([work, format_seconds(ours.seconds), "-", "-", f"{target:g}x", "-"])
            return
        name = min(rivals, key=lambda name: rivals[name].seconds)
        ratio = rivals[name].seconds / ours.seconds
        rival = f"{format_seconds(rivals[name].seconds)} ({name})"
        self.targets.append(
            [
                work,
                format_seconds(ours.seconds),
                rival,
                f"{ratio:.2f}x",
                f"{target:g}x",
                verdict(ratio >= target),
            ]
        )

    def _peer_sizes(self) -> dict[str, int]:
        sizes, data = {}, self.covtype
        for peer in (*LOOPED, "tiledb"):
            for system in self._systems(peer)[:1]:
                trial = self._trial(system)
                trial.write_once()
                sizes[f"{system.name}, LZ4"] = disk_bytes(trial.folder)
        for system in self._systems("blosc2")[:1]:
            import blosc2

            for name, shuffle in (("byte", blosc2.Filter.SHUFFLE), ("bit", blosc2.Filter.BITSHUFFLE)):
                codec = blosc2.CParams(codec=blosc2.Codec.ZSTD, clevel=5, filters=[shuffle], nthreads=THREADS)
                chunks = system.chunk_shape(data)
                packed = blosc2.asarray(data, chunks=chunks, blocks=chunks, cparams=codec)
                sizes[f"Blosc2, zstd, {name} shuffle"] = packed.schunk.cbytes
        return sizes

    def covtype_size(self) -> None:
        raw = self.covtype.nbytes
        with self._stored(self.default_budget, self.covtype) as (x,):
            require_equal(x[...], self.covtype, "Covtype")
            x @ np.ones(x.shape[1])  # a large read may pass the pool by
            pool = max(x.stats().encoded_bytes, arraystore.io_stats()["pool_bytes"])
            disk = disk_bytes(self.folder / "0.arr")
        sizes = self._peer_sizes()
        best = min(sizes, key=sizes.__getitem__, default=None)
        rival = f"{raw / sizes[best]:.1f}x ({best})" if best else "-"
        for place, size, other, target in (("in the pool", pool, "-", 20), ("on disk", disk, rival, 35)):
            figures = [format_bytes(size), other, f"{raw / size:.1f}x", f"{target}x"]
            self.targets.append([f"Covtype {place}, against raw", *figures, verdict(raw / size >= target)])
        for name, size in sizes.items():
            self.details.append(["covtype-size", name, f"{format_bytes(size)}, {raw / size:.1f}x", ""])

    def _chain(
        self, work: str, data: np.ndarray, share: int, *, fused: bool, stores: bool
    ) -> tuple[Timing, dict[str, Timing], dict[str, Timing]]:
        v = np.asarray(np.random.default_rng(1).random(data.shape[1]), data.dtype)
        bands = (data[start : start + 4096].astype(np.float64) for start in range(0, len(data), 4096))
        expected = np.sum([band.T @ (band @ v) for band in bands], axis=0)
        memory = max(data.nbytes // share, _LEAST_BUDGET)
        with self._stored(memory, data) as (x,):
            written = fastest({"`x.T @ (x @ v)`": lambda: x.T @ (x @ v)}, expected)
            chained = fastest({"`mmchain(x, v)`": partial(arraystore.ops.mmchain, x, v)}, expected)
        in_ram = {"NumPy in RAM": fastest({"`x.T @ (x @ v)`": lambda: data.T @ (data @ v)}, expected)}
        others = dict(
            time_stores(self.peers if stores else (), self.folder / "trial", data, v, expected, memory)
        )
        self._detail(work, {"arraystore": written, "arraystore, one scan": chained, **in_ram, **others})
        return chained if fused else written, in_ram, others

    def covtype_chain(self) -> None:
        ours, in_ram, stores = self._chain("covtype-chain", self.covtype, 4, fused=False, stores=True)
        self._race("`x.T @ (x @ v)` on Covtype, budget a quarter of raw", ours, in_ram, 3)
        self._race("The same, against the best store", ours, stores, 10)

    def mnist_chain(self) -> None:
        data = datasets.load("MNIST", self.scale)
        ours, in_ram, _ = self._chain("mnist-chain", data, 4, fused=False, stores=False)
        self._race("`x.T @ (x @ v)` on MNIST, budget a quarter of raw", ours, in_ram, 1)

    def random_chain(self) -> None:
        data = self._random(_RANDOM_SHAPE, np.float32, 0)
        ours, _, stores = self._chain("random-chain", data, 8, fused=True, stores=True)
        self._race("`mmchain` on random float32, eight times the budget", ours, stores, 1.5)

    def covtype_save(self) -> None:
        timings = {}
        for system in (Ours(), *self._systems("tiledb"), *self._systems("blosc2")[:1]):
            arraystore.configure(memory=self.default_budget)
            trial = self._trial(system)
            timings[system.label] = Timing(median_of(trial.write_once, 3, 2.0))
            with trial.opened():
                trial.check()
        self._detail("covtype-save", timings)
        tiledb = {name: timing for name, timing in timings.items() if name.startswith("TileDB")}
        self._race("Saving Covtype, synced", timings["arraystore"], tiledb, 1)

    def covtype_rows(self) -> None:
        timings = {}
        for system in (Ours(), *self._systems("tensorstore", "h5py"), *self._systems("blosc2")[:1]):
            arraystore.configure(memory=self.default_budget)
            trial = self._trial(system)
            trial.write_once()
            timings[system.label] = trial.rows_cached()
        self._detail("covtype-rows", timings)
        self._race("256 random Covtype rows, cached, per row", timings.pop("arraystore"), timings, 3)

    def shared_scan(self) -> None:
        a, b = (self._random(_SHARED_SHAPE, np.float64, seed) for seed in (2, 3))
        expected = [(a**2).sum(), (a * b).sum(), b.sum(axis=0)]
        with self._stored(a.nbytes // 4, a, b) as (x, y):
            stored = x.stats().stored_bytes + y.stats().stored_bytes
            left, right = x.lazy(), y.lazy()
            aggregates = [(left**2).sum(), (left * right).sum(), right.sum(axis=0)]
            ways: dict[str, Call] = {
                "one `compute`": lambda: arraystore.compute(*aggregates),
                "one `compute` for each": lambda: [arraystore.compute(one)[0] for one in aggregates],
            }
            reads = []
            for name, call in ways.items():
                arraystore.clear_cache()
                before = arraystore.io_stats()["bytes_read"]
                seconds, results = timed(call)
                reads.append(arraystore.io_stats()["bytes_read"] - before)
                for result, wanted in zip(results, expected, strict=True):
                    require_close(result, wanted, "an aggregate")
                figure = f"{format_seconds(seconds)}, {format_bytes(reads[-1])} read"
                self.details.append(["shared-scan", "arraystore", figure, name])
        passes = reads[0] / stored
        figures = [f"{format_bytes(reads[0])} read", f"{format_bytes(stored)} stored", f"{passes:.2f} passes"]
        work = "Three aggregates over two arrays in one `compute`"
        self.targets.append([work, *figures, "1 pass", verdict(passes <= _ONCE)])

    def matmul(self) -> None:
        side = max(int(_MATMUL_SIDE * math.sqrt(self.scale)), 64)
        a, b = np.random.default_rng(4).random((2, side, side))
        expected, path = np.empty_like(a), self.folder / "product.arr"
        in_ram = median_of(lambda: timed(np.matmul, a, b, expected)[0], 3, 4.0)

        def once(x: arraystore.Array, y: arraystore.Array) -> float:
            arraystore.clear_cache()
            seconds, product = timed(lambda: arraystore.ops.matmul(x, y, out=path))
            with product:
                require_close(product[...], expected, "the product")
            shutil.rmtree(path)
            return seconds

        with self._stored(a.nbytes // 4, a, b) as (x, y):
            ours = median_of(partial(once, x, y), 3, 5.0)
        work = f"`matmul` into a store, {side:,} square, each operand four times the budget"
        figures = [
            format_seconds(ours),
            f"{format_seconds(in_ram)} (NumPy in RAM)",
            f"{ours / in_ram:.2f}x as long",
        ]
        self.targets.append([work, *figures, "at most 1.5x", verdict(ours <= 1.5 * in_ram)])


def run(settings: Settings) -> Report:
    datasets.require(name for work in settings.works for name in _NEEDS[work])
    state, tables = _Run(settings), list[Table]()
    try:
        for work in settings.works:
            log(f"algebra: {work}")
            if work == "encodings":
                tables += encodings.tables(settings.folder, settings.scale)
            else:
                getattr(state, work.replace("-", "_"))()
    finally:
        arraystore.configure(memory=state.default_budget)
    packages = [
        package
        for peer in settings.peers
        for package in ([peer] if peer == "dask" else load_systems(peer)[0].packages)
    ]
    summary = "Real tables as float64, saved with default settings."
    if settings.scale != 1:
        summary += f" Scaled by {settings.scale:g}, with budgets of at least {format_bytes(_LEAST_BUDGET)}."
    targets = Table(
        "Targets",
        ["Work", "arraystore", "Against", "Ratio", "Target", "Met"],
        state.targets,
        "Unless it says otherwise, a ratio of times is the other's over ours.",
    )
    details = Table("Every system", ["`--work`", "System", "Figure", "Call"], state.details)
    return Report(summary, [targets, details, *tables], packages)
