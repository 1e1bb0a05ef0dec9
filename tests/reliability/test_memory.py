"""Peak resident memory, measured in a fresh process for each piece of work."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import arraystore
from tests.layouts import TREES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

BUDGET = 16 << 20
COLUMNS = 128

PROGRAM = """
import json, re, sys
import numpy as np
import arraystore

def peak():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) * 1024

def copy(x):
    arraystore.save(x.path + ".copy", x, layout=x.layout)
    yield

def product(x):
    rows, columns = x.shape
    x @ np.ones(columns, "f")
    x.T @ np.broadcast_to(np.float32(1), (rows, 1))
    x.T @ np.broadcast_to(1.0, (rows, 16))
    yield

def compaction(x):
    assert x.compact().bytes_written >= x.nbytes / 2
    yield

def epochs(x):
    loader = arraystore.Loader(x, batch_size=256, shuffle=True, seed=0)
    for _ in range(3 if x.nbytes < 100e6 else 1):
        for count, batch in zip(range(200 if x.layout == "fragments" else 25), loader):
            pass
        yield

work = globals()[sys.argv[1]]
arraystore.configure(memory=int(sys.argv[2]), threads=4)
# A first run on a tiny array loads the code and libraries, which count as the interpreter's own.
list(work(arraystore.open(sys.argv[3], mode="r+")))
start = peak()
print(json.dumps([peak() - start for _ in work(arraystore.open(sys.argv[4], mode="r+"))]))
"""


def patched(path, layout, rows):
    """A matrix that does not compress, with a newer cell in every tile."""
    rng, step = np.random.default_rng(0), min(8 * rows, 8192)
    x = arraystore.create(path, (0, COLUMNS), "f", layout=layout, codec=None)
    with x.transaction():
        for _ in range(0, rows, step):
            x.append(rng.random((step, COLUMNS), "f"))
    x[np.arange(0, len(x), 500), 5] = 2
    return str(path)


@pytest.mark.slow
@pytest.mark.heavy("btree", "labtree")
def test_peak_memory_follows_the_budget_and_not_the_data(tmp_path, layout):
    arraystore.configure(memory=BUDGET)
    peaks = {}
    small, large = (2, 4) if layout in TREES else (4, 8)  # a tree takes several times longer for each byte
    for times in (small, large):
        folder = tmp_path / str(times)
        folder.mkdir()
        paths = [
            patched(folder / "tiny.arr", layout, 16),
            patched(folder / "x.arr", layout, times * BUDGET // 512),
        ]
        for work in ("copy", "product", "epochs", "compaction"):
            command = [sys.executable, "-c", PROGRAM, work, str(BUDGET), *paths]
            peaks[work, times] = json.loads(
                subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            )
        shutil.rmtree(folder)
    report = {key: [round(peak / BUDGET, 2) for peak in each] for key, each in peaks.items()}
    shown = str(report)  # pytest would cut a dict short
    assert all(each[-1] <= 1.25 for each in report.values()), shown
    # Below the budget, peaks vary by a few tiles with how the threads happen to overlap.
    assert all(each[-1] <= max(report[work, small][-1] + 0.2, 1) for (work, _), each in report.items()), shown
    assert report["epochs", small][2] <= report["epochs", small][1] + 0.2, shown
