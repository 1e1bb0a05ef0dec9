"""The main job on a random float32 matrix, against other array stores."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from arraystore.runtime.budget import memory_limit
from arraystore.runtime.limits import format_bytes
from tools.bench import floors, peers
from tools.bench.measure import files_under, log
from tools.bench.peers.ours import Ours
from tools.bench.peers.system import System
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings
from tools.bench.works import BATCH_ROWS, COMMITS, ROWS_PER_UPDATED_CELL, SCANS, Timing, Trial

ROWS, COLUMNS = 500_000, 256
LIMIT = "np.memmap"
AGED = "scan-after-commits"
AGED_TARGET = 1.3


@dataclass(frozen=True)
class Work:
    title: str
    measure: Callable[[Trial], Timing | None]
    speedup: float  # the target, over the best peer
    crash_safe_only: bool = False
    floor: Callable[[Path], float] | None = None  # given our store's folder


# In running order: those that change the data come last.
_RACES = {
    "write": Work("Write, synced", Trial.write, 1),
    "scan": Work(
        "Scan in 32 MiB slices, files in the page cache",
        Trial.scan,
        1.4,
        floor=partial(floors.scan, cold=False, repeats=SCANS),
    ),
    "scan-cold": Work(
        "Scan in 32 MiB slices, cold",
        partial(Trial.scan, cold=True),
        1.1,
        floor=partial(floors.scan, cold=True, repeats=SCANS),
    ),
    "rows": Work(f"{BATCH_ROWS} random rows, cached, per row", Trial.rows_cached, 4),
    "rows-small": Work("The same, cache an eighth of the data", Trial.rows_small_cache, 1.5),
    "cell": Work("One cell, cached", Trial.cell, 2),
    "commit": Work(
        "Commit one row, against the crash-safe peers",
        Trial.commit,
        3,
        crash_safe_only=True,
        floor=lambda store: floors.commit(store.parent / "bare", COMMITS),
    ),
    "update": Work("Update scattered cells, committed", Trial.update, 50),
}

PEERS = peers.PEERS
WORKS = (*_RACES, AGED)


@dataclass(frozen=True)
class Result:
    system: System
    disk_bytes: int
    timings: dict[str, Timing]
    floors: dict[str, Timing]


def run(settings: Settings) -> Report:
    rows = max(1024, round(ROWS * settings.scale))
    data = np.random.default_rng(0).random((rows, COLUMNS), dtype=np.float32)
    data.flags.writeable = False
    cache_bytes = memory_limit()
    systems = [Ours(), *(system for peer in settings.peers for system in peers.load_systems(peer))]
    results = [
        _race(Trial(system, settings.folder / "data", data, cache_bytes), settings) for system in systems
    ]
    summary = (
        f"A {rows:,} x {COLUMNS} matrix of random float32 ({format_bytes(data.nbytes)}), with "
        f"{format_bytes(cache_bytes)} of cache. The update sets {rows // ROWS_PER_UPDATED_CELL:,} cells."
    )
    packages = [package for system in systems for package in system.packages]
    return Report(summary, [_targets(results), _times(results), _calls(results)], packages)


def _race(trial: Trial, settings: Settings) -> Result:
    timings: dict[str, Timing] = {}

    def record(work: str, timing: Timing | None) -> None:
        if timing is not None:
            timings[work] = timing
            log(f"{trial.system.label:<22}{work:<20}{_cell(timing):>10}  {timing.call}")

    works = set(settings.works)
    ours = isinstance(trial.system, Ours)
    if ours and AGED in works:
        works |= {"scan", "commit"}
    if "write" in works:
        record("write", trial.write())
    else:
        trial.write_once()
    if "scan" not in works:  # a scan checks what was written
        with trial.opened():
            trial.check()
    disk_bytes = sum(file.stat().st_size for file in files_under(trial.folder))

    bare = {}
    for name, work in _RACES.items():
        if ours and work.floor and name in works:
            bare[name] = Timing(work.floor(trial.folder / "x.arr"))
        if name == "commit" and ours and AGED in works:
            record(name, trial.commit(allowance=math.inf))
            record(AGED, trial.scan())
        elif name in works and name != "write":
            record(name, work.measure(trial))
    shutil.rmtree(trial.folder)
    return Result(trial.system, disk_bytes, timings, bare)


def _cell(timing: Timing | None) -> str:
    return "-" if timing is None else ("~" if timing.estimated else "") + format_seconds(timing.seconds)


def _targets(results: list[Result]) -> Table:
    ours, *others = results
    rows = []
    for name, work in _RACES.items():
        if name not in ours.timings:
            continue
        rivals = {
            result.system.label: result.timings[name]
            for result in others
            if name in result.timings
            and result.system.name != LIMIT
            and (result.system.crash_safe or not work.crash_safe_only)
        }
        best, ratio, met = "-", "-", "-"
        if rivals:
            label, timing = min(rivals.items(), key=lambda rival: rival[1].seconds)
            speedup = timing.seconds / ours.timings[name].seconds
            best, ratio, met = (
                f"{_cell(timing)} ({label})",
                f"{speedup:.2f}x",
                verdict(speedup >= work.speedup),
            )
        ours_cell, floor = _cell(ours.timings[name]), _cell(ours.floors.get(name))
        rows.append([work.title, ours_cell, best, floor, ratio, f"{work.speedup:g}x", met])
    if AGED in ours.timings:
        aged, fresh = ours.timings[AGED], ours.timings["scan"]
        slowdown = aged.seconds / fresh.seconds
        rows.append(
            [
                f"Scan after {COMMITS} such commits",
                _cell(aged),
                f"{_cell(fresh)} (our fresh scan)",
                "-",
                f"{slowdown:.2f}x as long",
                f"at most {AGED_TARGET}x",
                verdict(slowdown <= AGED_TARGET),
            ]
        )
    header = ["Work", "arraystore", "Best peer", "Bare calls", "Ratio", "Target", "Met"]
    note = (
        "The ratio is the best peer's time over ours. Bare calls are the reads and checksums, or the new files "
        "and syncs, that our work needs, with no store around them."
    )
    return Table("Targets", header, rows, note)


def _times(results: list[Result]) -> Table:
    works = [name for name in _RACES if name in results[0].timings]
    rows = [
        [result.system.label, format_bytes(result.disk_bytes), *(_cell(result.timings.get(w)) for w in works)]
        for result in results
    ]
    note = "A time marked ~ was measured on a sixteenth of the rows and multiplied up."
    return Table("Every system", ["System, chunks", "On disk", *works], rows, note)


def _calls(results: list[Result]) -> Table:
    works = [name for name, timing in results[0].timings.items() if timing.call]
    rows = [
        [result.system.label, *(result.timings[w].call if w in result.timings else "-" for w in works)]
        for result in results
    ]
    return Table("The fastest call of each", ["System, chunks", *works], rows if works else [])
