"""The tree layouts on scattered cells, beside LMDB and h5py."""

import math
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import arraystore
from arraystore.layouts.registry import LayoutName
from arraystore.runtime.limits import format_bytes
from tools.bench.measure import files_under, log, median_of, require_equal, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("lmdb", "h5py")
WORKS = ("scattered", "loop", "filled")

TREES: tuple[LayoutName, ...] = ("labtree", "btree")
SIDE, CELLS = 1 << 20, 1_000_000
LOOP_SIDE, LOOP_CELLS = 2048, 50_000
FILLED_SIDE, FILLED_COMMITS = 1500, 8
SPEED_TARGET, SIZE_TARGET, LOOP_TARGET, FILLED_TARGET = 4, 2, 3, 1.1

Row = list[str]


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in files_under(path))


def _row(title: str, ours: list[float], peer: tuple[str, float] | None, target: float, show: Any) -> Row:
    """Both trees are held to the target."""
    if peer is None:
        return [title, *map(show, ours), "", "", f"{target}x", ""]
    ratios = [peer[1] / figure for figure in ours]
    gains = ", ".join(f"{ratio:.1f}x" for ratio in ratios)
    return [
        title,
        *map(show, ours),
        f"{peer[0]} {show(peer[1])}",
        gains,
        f"{target}x",
        verdict(min(ratios) >= target),
    ]


class _Tree:
    def __init__(self, path: Path, layout: LayoutName) -> None:
        self.path, self._layout = path, layout

    def insert(self, cells: tuple[np.ndarray, ...], values: np.ndarray) -> None:
        with arraystore.create(self.path, (SIDE, SIDE), "f8", layout=self._layout) as x:
            x[cells] = values

    def open(self) -> Any:
        return arraystore.open(self.path)

    def look_up(self, x: Any, cells: tuple[np.ndarray, ...]) -> np.ndarray:
        return x[cells]


class _LMDB:
    """Big-endian keys, so that LMDB's order is row-major too."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def insert(self, cells: tuple[np.ndarray, ...], values: np.ndarray) -> None:
        with self.open() as env, env.begin(write=True) as txn:  # the commit syncs
            txn.cursor().putmulti(zip(self._keys(cells), values.view("V8").tolist(), strict=True))

    def open(self) -> Any:
        import lmdb

        return lmdb.open(str(self.path), map_size=1 << 36)

    def look_up(self, env: Any, cells: tuple[np.ndarray, ...]) -> np.ndarray:
        with env.begin() as txn:
            return np.frombuffer(b"".join([value for _, value in txn.cursor().getmulti(self._keys(cells))]))

    @staticmethod
    def _keys(cells: tuple[np.ndarray, ...]) -> list[bytes]:
        return (cells[0] * SIDE + cells[1]).astype(">u8").view("V8").tolist()


def _race(system: _Tree | _LMDB, keys: np.ndarray, values: np.ndarray) -> tuple[float, float, float]:
    rng, cells = np.random.default_rng(1), divmod(keys, SIDE)

    def insert() -> float:
        shutil.rmtree(system.path, ignore_errors=True)
        return timed(system.insert, cells, values)[0]

    def look_up(handle: Any) -> float:
        chosen = rng.choice(len(keys), len(keys) // 10, replace=False)
        seconds, found = timed(system.look_up, handle, divmod(keys[chosen], SIDE))
        require_equal(found, values[chosen], "a lookup")
        return seconds

    inserting = median_of(insert, 3, 6)
    with system.open() as handle:
        require_equal(system.look_up(handle, cells), values, "the inserted values")  # and warms the caches
        return inserting, _size(system.path), median_of(partial(look_up, handle), 5, 2)


def _scattered(settings: Settings) -> list[Row]:
    rng, count = np.random.default_rng(0), max(100, round(CELLS * settings.scale))
    keys, values = rng.choice(SIDE * SIDE, count, replace=False), rng.random(count)
    ours = [_race(_Tree(settings.folder / f"{layout}.arr", layout), keys, values) for layout in TREES]
    theirs = _race(_LMDB(settings.folder / "lmdb"), keys, values) if "lmdb" in settings.peers else None
    figures = [
        (f"Insert {count:,} random cells, one commit", SPEED_TARGET, format_seconds),
        ("Their size on disk", SIZE_TARGET, format_bytes),
        (f"Look up {count // 10:,} of them in one call", SPEED_TARGET, format_seconds),
    ]
    return [
        _row(title, [each[i] for each in ours], ("LMDB", theirs[i]) if theirs else None, target, show)
        for i, (title, target, show) in enumerate(figures)
    ]


def _loop(settings: Settings) -> list[Row]:
    rng, shape = np.random.default_rng(0), (LOOP_SIDE, LOOP_SIDE)
    count = max(100, round(LOOP_CELLS * settings.scale))
    updates = list(
        zip(*rng.integers(LOOP_SIDE, size=(2, count)).tolist(), rng.random(count).tolist(), strict=True)
    )

    def assign(x: Any) -> None:
        for i, j, value in updates:
            x[i, j] = value

    model = np.zeros(shape)
    assign(model)

    def ours(layout: LayoutName) -> float:
        path = settings.folder / "loop.arr"
        with arraystore.create(path, shape, "f8", layout=layout) as x:
            start = time.perf_counter()
            with x.transaction():
                assign(x)
            seconds = time.perf_counter() - start
        with arraystore.open(path) as x:
            require_equal(x[...], model, "the matrix")
        shutil.rmtree(path)
        return seconds / count

    def theirs(chunks: tuple[int, int] | None) -> float:
        import h5py

        with h5py.File(
            settings.folder / "loop.h5", "w", rdcc_nbytes=2 * model.nbytes, rdcc_nslots=10007
        ) as file:
            dataset = file.create_dataset("x", shape, "f8", chunks=chunks)
            seconds = timed(assign, dataset)[0]
            require_equal(dataset[...], model, "h5py's matrix")
        return seconds / count

    peer = ("h5py", min(theirs(None), theirs((64, 64)))) if "h5py" in settings.peers else None
    times = [median_of(partial(ours, layout), 3, math.inf) for layout in TREES]
    return [_row("`x[i, j] = v` in a loop, for each cell", times, peer, LOOP_TARGET, format_seconds)]


def _filled(settings: Settings) -> list[Row]:
    rng, side = np.random.default_rng(0), max(10, round(FILLED_SIDE * math.sqrt(settings.scale)))
    model, order = rng.random((side, side)), rng.permutation(side * side)
    ratios = []
    for layout in TREES:
        path = settings.folder / f"filled-{layout}.arr"
        with arraystore.create(path, model.shape, "f8", layout=layout, codec=None, keep=1) as x:
            for keys in np.array_split(order, FILLED_COMMITS):
                x[divmod(keys, side)] = model.take(keys)
            x.compact()
            x.vacuum(keep=1)
            require_equal(x[...], model, "the matrix")
        ratios.append(_size(path) / model.nbytes)
    title = f"Size of {side:,} x {side:,} cells, filled in random order, over the raw bytes"
    target = f"LAB-tree at most {FILLED_TARGET}x"
    return [
        [title, *(f"{ratio:.3f}x" for ratio in ratios), "", "", target, verdict(ratios[0] <= FILLED_TARGET)]
    ]


def run(settings: Settings) -> Report:
    works = {"scattered": _scattered, "loop": _loop, "filled": _filled}
    rows = []
    for name in settings.works:
        log(f"trees: {name}")
        rows += works[name](settings)
    header = ["Work", "LAB-tree", "B+-tree", "Peer", "Better by", "Target", "Met"]
    summary = f"Random float64 values. The scattered cells lie in a {SIDE:,} x {SIDE:,} matrix."
    return Report(summary, [Table("Targets", header, rows)], settings.peers)
