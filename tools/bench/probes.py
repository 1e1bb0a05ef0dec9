"""One work in a process of its own, so that its peak memory can be read.

`python -m tools.bench.probes WORK FOLDER` prints JSON: the peak resident bytes, and a digest of the
answer for the caller to check. The budget comes from ARRAYSTORE_MEMORY.
"""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import arraystore

SOURCE, STORE = "x.npy", "x.arr"
SLICE_ROWS = 2048


def digest(values: np.ndarray) -> int:
    """Exact, and independent of the order and grouping of float32 values."""
    return int(values.view(np.uint32).sum(dtype=np.uint64))


def _save(folder: Path) -> None:
    # The source is read with pread: the pages of a mapped one would count as ours.
    arraystore.import_file(folder / SOURCE, folder / STORE)


def _scan(folder: Path) -> int:
    x = arraystore.open(folder / STORE)
    return sum(digest(x[start : start + SLICE_ROWS]) for start in range(0, len(x), SLICE_ROWS))


def _product(folder: Path) -> list[float]:
    x = arraystore.open(folder / STORE)
    return (x @ np.ones(x.shape[1], np.float32) @ x).tolist()


def _epoch(folder: Path) -> int:
    x = arraystore.open(folder / STORE)
    # A loader of one array yields bare batches.
    return sum(digest(batch) for batch in arraystore.Loader(x, batch_size=256, shuffle=True, seed=0))


def _compact(folder: Path) -> int:
    return arraystore.open(folder / STORE, mode="r+").compact().bytes_written


PROBES: dict[str, Callable[[Path], object]] = {
    "save": _save,
    "scan": _scan,
    "product": _product,
    "epoch": _epoch,
    "compact": _compact,
}


def peak_bytes() -> int:
    # Not getrusage: its peak is inherited from the parent across exec.
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


if __name__ == "__main__":
    answer = PROBES[sys.argv[1]](Path(sys.argv[2]))
    print(json.dumps({"peak_bytes": peak_bytes(), "answer": answer}))
