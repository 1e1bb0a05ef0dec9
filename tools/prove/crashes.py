"""Crash, fail and kill each operation on each layout, and check the store against a NumPy model.

Prints how many accidents of each kind were checked, and then which scenario notices the removal of each sync.
"""

import argparse
import multiprocessing
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import arraystore
from tools.prove.kills import kills
from tools.prove.scenarios import KINDS, LAYOUTS, Kind, scenarios
from tools.prove.sweeps import Failure, Sweep
from tools.prove.syncs import UNNOTICED, find_syncs, notice

T = TypeVar("T")

PARTS = {
    "crashes": "Power losses",
    "double-crashes": "Kills, then power losses",
    "errors": "I/O errors",
    "kills": "Real kills",
}


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        names = list(scenarios(KINDS[0], Path(folder)))
    parser = argparse.ArgumentParser(prog="python -m tools.prove.crashes", description=__doc__)
    parser.add_argument("--scenario", action="append", choices=names, help="by default, all")
    parser.add_argument("--layout", action="append", choices=list(LAYOUTS), help="by default, all")
    parser.add_argument("--part", action="append", choices=[*PARTS, "syncs"], help="by default, all")
    parser.add_argument("--kills", type=int, default=5, help="for each scenario and kind of array")
    parser.add_argument("--thorough", action="store_true", help="retry and vacuum after every accident")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="processes; by default, one for each core")
    parser.add_argument(
        "--folder", type=Path, help="on the disk to use for the kills; by default, a temporary one"
    )
    options = parser.parse_args()
    parts = [part for part in PARTS if part in (options.part or PARTS)]
    kinds = [kind for kind in KINDS if kind.layout in (options.layout or LAYOUTS)]
    cases = [(name, kind) for name in options.scenario or names for kind in kinds] if parts else []

    counts: dict[str, Counter[str]] = {}
    failures: list[str] = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), _one_thread) as pool:
        syncs = pool.submit(_in_folder, find_syncs) if "syncs" in (options.part or ["syncs"]) else None
        results = pool.map(partial(_check, parts=parts, options=options), cases)
        found = syncs.result() if syncs else {}
        noticed = {
            sync: pool.submit(_in_folder, partial(notice, sync, where, seed=options.seed))
            for sync, where in found.items()
        }
        for (name, _), (counted, failed) in zip(cases, results, strict=True):
            counts.setdefault(name, Counter()).update(counted)
            failures += failed
        verdicts = {sync: future.result() for sync, future in noticed.items()}

    if counts:
        counts["**All**"] = sum(counts.values(), Counter())
        rows = [[name, *(f"{counted[part]:,}" for part in parts)] for name, counted in counts.items()]
        _print_table(["Scenario", *map(PARTS.__getitem__, parts)], rows)
    if verdicts:
        rows = [
            [sync, name or f"none: {UNNOTICED.get(sync, 'unexplained')}"] for sync, name in verdicts.items()
        ]
        _print_table(["Sync removed", "Scenario that fails"], rows)
        missed = [sync for sync, name in verdicts.items() if name is None and sync not in UNNOTICED]
        failures += [f"Nothing fails without {sync}\n{_repeat(options, '--part syncs')}" for sync in missed]
    print(*failures, f"Failures: {len(failures)}", sep="\n\n")
    return 1 if failures else 0


def _one_thread() -> None:
    arraystore.configure(threads=1)  # so that a seed gives the same steps again


def _in_folder(work: Callable[[Path], T]) -> T:
    with tempfile.TemporaryDirectory() as folder:
        return work(Path(folder).resolve())


def _check(
    case: tuple[str, Kind], parts: list[str], options: argparse.Namespace
) -> tuple[Counter[str], list[str]]:
    name, kind = case
    counts: Counter[str] = Counter()
    failures = []
    seed = options.seed * len(KINDS) + KINDS.index(kind)  # each kind retries after other accidents
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        folder = Path(temporary).resolve()
        scenario = scenarios(kind, folder)[name]
        sweep = Sweep(scenario, folder, seed, thorough=options.thorough)
        checks: dict[str, Callable[[], int]] = {
            "crashes": sweep.crashes,
            "double-crashes": sweep.double_crashes,
            "errors": sweep.errors,
            "kills": partial(kills, scenario, folder, options.kills, seed),
        }
        for part in parts:
            try:
                counts[part] = checks[part]()
            except Failure as failure:
                traceback.print_exc()
                again = _repeat(options, f"--scenario '{name}' --layout {kind.layout} --part {part}")
                failures.append(f"{name}, {kind}: {failure}\n{again}")
    return counts, failures


def _repeat(options: argparse.Namespace, choice: str) -> str:
    thorough = " --thorough" if options.thorough else ""
    return f"Repeat with: python -m tools.prove.crashes {choice} --seed {options.seed}{thorough}"


def _print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print()


if __name__ == "__main__":
    sys.exit(main())
