"""Shuffled mini-batches, in and out of core, beside peers that are given the same memory."""

import shutil
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

import arraystore
from arraystore.runtime.limits import format_bytes
from tools.bench.measure import log, median_of, preload, require_equal, sample, timed
from tools.bench.peers import load_systems
from tools.bench.peers.system import BAND_BYTES, RowCall, System
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("tensorstore", "lance", "h5py", "zarr")
WORKS = ("cached", "exact", "block", "waiting")

ROWS, COLUMNS, BATCH = 1 << 20, 128, 256
CACHED_TARGET, NUMPY_TARGET, EXACT_TARGET, BLOCK_TARGET, SCAN_TARGET, WAIT_TARGET = 4, 0.6, 2.5, 10, 0.5, 0.05
_LEAST_ROWS = 1 << 15
_PEER_SECONDS = 1.0  # of random batches, for each way in which a peer can fetch them

Row = list[str]
Rival = tuple[str, float]  # and its seconds for a batch


def _drain(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def _fetch(call: RowCall, data: np.ndarray, rows: np.ndarray) -> float:
    seconds, batch = timed(call, rows)
    require_equal(batch, data[rows], "a peer's batch")
    return seconds


def _peer_batch(system: System, data: np.ndarray, memory: int) -> float:
    """The median seconds of its fastest call, once a scan has filled whatever cache it has."""
    step = BAND_BYTES // data[0].nbytes
    for start in range(0, min(len(data), memory // data[0].nbytes), step):
        system.read_slice(start, min(start + step, len(data)))
    rng, medians = np.random.default_rng(1), []
    for call in system.row_calls().values():
        batches = (rng.choice(len(data), BATCH, replace=False) for _ in range(len(data) // BATCH))
        medians.append(float(np.median(sample(partial(_fetch, call, data), batches, _PEER_SECONDS))))
    return min(medians)


def _race_peers(settings: Settings, data: np.ndarray, budgets: Iterable[int]) -> dict[int, list[Rival]]:
    results: dict[int, list[Rival]] = {memory: [] for memory in budgets}
    folder = settings.folder / "peer"
    for system in (system for peer in settings.peers for system in load_systems(peer)):
        log(f"loader: {system.label}")
        folder.mkdir()
        system.write(folder, data)
        system.sync()
        for memory, rivals in results.items():
            system.open(folder, memory, False)
            rivals.append((system.label, _peer_batch(system, data, memory)))
            system.close()
        shutil.rmtree(folder)
    return results


def _our_batch(x: Any, data: np.ndarray, shuffle: Any) -> float:
    """Seconds for a batch over whole epochs, ordering included, after one that is checked."""
    seen = []
    for batch, rows in arraystore.Loader(x, np.arange(len(data)), batch_size=BATCH, shuffle=shuffle, seed=0):
        require_equal(batch, data[rows], "a batch")
        seen.append(rows.copy())
    require_equal(np.sort(np.concatenate(seen)), np.arange(len(data)), "an epoch's set of rows")
    loader = arraystore.Loader(x, batch_size=BATCH, shuffle=shuffle, seed=1)
    return median_of(lambda: timed(_drain, loader)[0], 5, 5) / len(loader)


def _numpy_batch(data: np.ndarray) -> float:
    def epoch() -> None:
        order = np.random.default_rng(0).permutation(len(data))
        _drain(data[order[start : start + BATCH]] for start in range(0, len(data), BATCH))

    return median_of(lambda: timed(epoch)[0], 5, 3) * BATCH / len(data)


def _scan_batch(x: Any, memory: int) -> float:
    """Our fastest sequential pass: in large slices, or through the loader."""
    step = min(BAND_BYTES, memory // 2) // (COLUMNS * x.dtype.itemsize)
    passes = (
        lambda: _drain(x[start : start + step] for start in range(0, len(x), step)),
        lambda: _drain(arraystore.Loader(x, batch_size=BATCH)),
    )
    return min(median_of(partial(lambda run: timed(run)[0], run), 5, 2) for run in passes) * BATCH / len(x)


def _waiting(x: Any, shuffle: Any, load: float, title: str) -> Row:
    """A sleep releases the GIL but tends to overrun, so short ones are skipped until the steps are due."""
    loader = arraystore.Loader(x, batch_size=BATCH, shuffle=shuffle, seed=2)
    owed = 0.0
    for _ in loader:
        owed += 2 * load
        if owed > 0:
            owed -= timed(time.sleep, owed)[0]
    stats = loader.stats()
    step = (stats.elapsed_seconds - stats.wait_seconds) / stats.batches
    waited = f"{stats.wait_fraction:.1%}"
    return [
        title,
        format_seconds(step),
        waited,
        f"under {WAIT_TARGET:.0%}",
        verdict(stats.wait_fraction < WAIT_TARGET),
    ]


def _row(title: str, ours: float, rivals: list[Rival], target: float) -> Row:
    if not rivals:
        return [title, format_seconds(ours), "", "", f"{target}x", ""]
    name, theirs = min(rivals, key=lambda rival: rival[1])
    ratio = theirs / ours
    against = f"{name}: {format_seconds(theirs)}"
    return [title, format_seconds(ours), against, f"{ratio:.2f}x", f"{target}x", verdict(ratio >= target)]


def run(settings: Settings) -> Report:
    count = max(round(ROWS * settings.scale), _LEAST_ROWS)
    data = np.random.default_rng(0).standard_normal((count, COLUMNS), np.float32)
    roomy, tight = 2 * data.nbytes, data.nbytes // 8
    modes = {
        "cached": ("Exact shuffle, data fits the pool", True, roomy, CACHED_TARGET),
        "exact": ("Exact shuffle, data eight times the budget", True, tight, EXACT_TARGET),
        "block": ("Block shuffle, data eight times the budget", "block", tight, BLOCK_TARGET),
    }
    raced = [name for name in modes if name in settings.works]
    peers = _race_peers(settings, data, {modes[name][2] for name in raced}) if raced else {}
    path, speeds, waits = settings.folder / "x.arr", [], []
    with arraystore.save(path, data) as x:
        preload(path)
        for name in modes if "waiting" in settings.works else raced:
            log(f"loader: {name}")
            title, shuffle, memory, target = modes[name]
            arraystore.configure(memory=memory)
            arraystore.clear_cache()
            ours = _our_batch(x, data, shuffle)
            if name in raced:
                speeds.append(_row(title, ours, peers[memory], target))
            if name in raced and name == "cached":
                speeds.append(_row(title, ours, [("NumPy in RAM", _numpy_batch(data))], NUMPY_TARGET))
            if name in raced and name == "block":
                speeds.append(_row(title, ours, [("our scan", _scan_batch(x, memory))], SCAN_TARGET))
            if "waiting" in settings.works:
                waits.append(_waiting(x, shuffle, ours, title))
    summary = (
        f"Batches of {BATCH} from {count:,} x {COLUMNS} random float32 values ({format_bytes(data.nbytes)}), with "
        f"{format_bytes(roomy)} or {format_bytes(tight)} of memory. The files are in the system's page cache. "
        "Our times are means over whole epochs. A peer's is the median of its fastest way to fetch random rows."
    )
    tables = [
        Table("Time for a batch", ["Work", "arraystore", "Against", "Speed", "Target", "Met"], speeds),
        Table(
            "Waiting, with a step of twice a batch's load time",
            ["Work", "Step", "Share of the epoch", "Target", "Met"],
            waits,
        ),
    ]
    packages = [package for peer in settings.peers for package in load_systems(peer)[0].packages]
    return Report(summary, tables, packages)
