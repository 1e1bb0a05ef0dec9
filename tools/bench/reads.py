"""Cached reads beside another install of arraystore: `python -m tools.bench.reads OTHER/bin/python`.

The two interpreters take turns at each measurement, so that both meet the same noise. This file is also the
program that they run, and imports nothing else of `tools`.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

import arraystore

ROWS, ROUNDS = 100_000, 61
HANDLES = ("Read-only", "Writable", "In a transaction")

_rng = np.random.default_rng(0)
_starts = _rng.integers(0, ROWS - 10, 2000).tolist()
KEYS: dict[str, list[Any]] = {
    "One cell": [(i, 3) for i in _starts],
    "One row": _starts,
    "8 random rows": [_rng.integers(0, ROWS, 8) for _ in range(2000)],
    "256 random rows": [_rng.integers(0, ROWS, 256) for _ in range(500)],
    "10 rows by a slice": [np.s_[i : i + 10] for i in _starts[:200]],
    "A window": [np.s_[i : i + 10, 2:5] for i in _starts[:200]],
}


def serve() -> None:
    """For each line that names a handle and a kind of key, print the seconds of one read."""
    data = np.random.default_rng(1).random((ROWS, 16))
    with tempfile.TemporaryDirectory() as folder:
        writable = arraystore.save(f"{folder}/x.arr", data)
        read_only = arraystore.open(writable.path)
        for line in sys.stdin:
            handle, work = line.strip().split("|")
            x, keys = read_only if handle == HANDLES[0] else writable, KEYS[work]
            x.refresh()  # so that every round pays for noting its reads from the start
            with x.transaction() if handle == HANDLES[2] else contextlib.nullcontext():
                start = time.perf_counter()
                found = [x[key] for key in keys]
                seconds = time.perf_counter() - start
            if not all(np.array_equal(each, data[key]) for each, key in zip(found, keys, strict=True)):
                raise AssertionError(f"{work} differs from NumPy's")
            print(seconds / len(keys), flush=True)


def _ask(server: "subprocess.Popen[str]", handle: str, work: str) -> float:
    assert server.stdin and server.stdout
    print(f"{handle}|{work}", file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main(other: str) -> None:
    def start(python: str) -> "subprocess.Popen[str]":
        command = [python, "-P", __file__]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    print(f"| Read | {' | '.join(HANDLES)} |\n|---|{'--:|' * len(HANDLES)}")
    with start(sys.executable) as ours, start(other) as theirs:
        for work in KEYS:
            cells = []
            for handle in HANDLES:
                pairs = [(_ask(ours, handle, work), _ask(theirs, handle, work)) for _ in range(ROUNDS)]
                seconds, ratio = (
                    statistics.median(each) for each in zip(*((a, a / b) for a, b in pairs), strict=True)
                )
                cells.append(f"{seconds * 1e6:.3g} µs ({ratio:.2f}x)")
            print(f"| {work} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else serve()
