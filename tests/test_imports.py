"""What `import arraystore` loads, and that the rest arrives soundly on first use."""

import subprocess
import sys
from pathlib import Path

import pytest

import arraystore
from tests.paths import ROOT

SLOW_LIBRARIES = {
    *("scipy", "numcodecs", "ml_dtypes", "threadpoolctl", "click", "rich", "torch", "dask", "obstore"),
    *(
        "tempfile",
        "shutil",
        "pathlib",
        "hashlib",
        "random",
        "urllib",
        "multiprocessing",
        "asyncio",
        "logging",
    ),
}
# Of these packages, only the modules named may load.
ONLY = {
    "arraystore.ops": {"operands"},
    "arraystore.layouts.trees": {"settings"},
    "arraystore.layouts.atmatrix": {"settings"},
    "arraystore.storage.s3": {"address"},
    "indexes": {"keys", "rtree"},
}
ABSENT = (
    "algorithms",
    "cli",
    "formats",
    "integrations",
    "loader",
    "read.sparse",
    "write.commit",
    "write.new_array",
)


def run(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout.split()


def test_opening_and_reading_load_only_the_core(tmp_path):
    arraystore.save(tmp_path / "x.arr", [[1.0, 2.0]], codec=None)
    code = """
import sys, numpy
before = set(sys.modules)
import arraystore
assert arraystore.open(sys.argv[1])[0, 1] == 2
assert set(arraystore.__all__) <= set(dir(arraystore)) and "mttkrp" in dir(arraystore.ops)
print(*set(sys.modules) - before)
"""
    loaded = set(run(code, tmp_path / "x.arr"))
    assert not loaded & (SLOW_LIBRARIES | {f"arraystore.{name}" for name in ABSENT})
    for package, allowed in ONLY.items():
        assert {
            name.removeprefix(f"{package}.") for name in loaded if name.startswith(f"{package}.")
        } <= allowed


@pytest.mark.slow
def test_threads_and_a_fork_meet_at_a_first_use(tmp_path):
    arraystore.save(tmp_path / "x.arr", [[1.0, 2.0]], codec=None)
    code = """
import os, signal, sys, threading, time, warnings
from concurrent.futures import ThreadPoolExecutor
import arraystore

warnings.simplefilter("ignore", DeprecationWarning)  # of forking among threads
x, stalled = arraystore.open(sys.argv[1]), threading.Event()

def stall(frame, *_):
    if frame.f_globals.get("__name__") == "arraystore.engine.scan" and not stalled.is_set():
        stalled.set()
        time.sleep(0.2)

threading.setprofile(stall)
uses = [x.sum, lambda: (x + 0).sum().compute(), lambda: (x @ [1, 1])[0], lambda: arraystore.ops.gram(x)[0].sum()]
with ThreadPoolExecutor(4) as threads:
    results = [threads.submit(use) for use in uses]
    stalled.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(int([use() for use in uses] != [3] * 4))
print(*(result.result() for result in results), os.waitpid(child, 0)[1])
"""
    assert run(code, tmp_path / "x.arr") == ["3.0", "3.0", "3.0", "3.0", "0"]


@pytest.mark.slow
def test_a_loader_may_be_first_used_at_exit(tmp_path):
    arraystore.save(tmp_path / "x.arr", [1, 2, 3], codec=None)
    code = """
import atexit, sys, arraystore
x = arraystore.open(sys.argv[1])
atexit.register(lambda: print(*(len(batch) for batch in arraystore.Loader(x, batch_size=2, shuffle=False))))
"""
    assert run(code, tmp_path / "x.arr") == ["2", "1"]


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="ops' has no attribute 'grm'"):
        _ = arraystore.ops.grm


def test_no_module_hides_an_operator():
    folder = Path(arraystore.ops.__file__).parent
    assert not {path.stem for path in folder.iterdir()} & set(arraystore.ops.__all__)


def test_saving_needs_no_dask(tmp_path):
    code = "import sys; sys.modules['dask'] = None; import arraystore; arraystore.save(sys.argv[1], [1])"
    subprocess.run([sys.executable, "-c", code, tmp_path / "x.arr"], check=True)
