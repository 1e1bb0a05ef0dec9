"""Running cases in child processes, and the table of what came of them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.prove.fuzz.cases import Outcome

SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")

# The sanitizer maps terabytes for its shadow, so it gets its own caps instead of one on the address space.
_ENVIRONMENT = {
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=2048:hard_rss_limit_mb=3072",
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # its own reserves a gigabyte of addresses at a time
}


def run(seeds: range, seconds: float, jobs: int) -> list[Outcome]:
    """The outcomes of as many of the seeds as there was time for."""
    deadline = time.time() + seconds
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # commits then wait for no disk
    with (
        tempfile.TemporaryDirectory(prefix="fuzz-", dir=in_memory) as folder,
        ThreadPoolExecutor(jobs) as pool,
    ):
        shares = pool.map(lambda job: _supervise(folder, seeds[job::jobs], deadline), range(jobs))
        return sorted((outcome for share in shares for outcome in share), key=lambda outcome: outcome.seed)


def _supervise(folder: str, seeds: range, deadline: float) -> list[Outcome]:
    outcomes: list[Outcome] = []
    while left := seeds[len(outcomes) :]:
        order = json.dumps([folder, [left.start, left.stop, left.step], deadline, not SANITIZED])
        child = subprocess.run(
            [sys.executable, "-m", "tools.prove.fuzz.cases", order],
            cwd=Path(__file__).parents[3],
            env=os.environ | _ENVIRONMENT,
            capture_output=True,
            text=True,
            errors="replace",
        )
        lines = child.stdout.splitlines()
        outcomes += [Outcome(**json.loads(line)) for line in lines[1::2]]
        if not child.returncode:
            break
        if len(lines) % 2 == 0:
            raise RuntimeError(
                f"a child failed outside any case, with status {child.returncode}:\n{child.stderr}"
            )
        outcomes.append(
            Outcome(int(lines[-1]), faults=[f"died with status {child.returncode}:\n{child.stderr[:4000]}"])
        )
    return outcomes


def table(outcomes: list[Outcome]) -> str:
    counts: dict[str, Counter[str]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: (outcome.part.startswith("."), outcome.part)):
        column = "fault" if outcome.faults else "refused" if outcome.refused else "through"
        counts.setdefault(outcome.part, Counter())[column] += 1
    counts["all"] = sum(counts.values(), Counter())
    rows = [
        f"| {part} | {found.total():,} | {found['refused']:,} | {found['through']:,} | {found['fault']:,} |"
        for part, found in counts.items()
    ]
    return "\n".join(
        ["| Mutated | Cases | Refused | Gave results | Faults |", "|---|--:|--:|--:|--:|", *rows]
    )
