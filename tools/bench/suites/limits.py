"""What must stay bounded: memory under a budget, small operations on large data, and import time."""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import arraystore
from arraystore.runtime.limits import format_bytes
from tools.bench import ROOT
from tools.bench.measure import log, require_equal, timed
from tools.bench.probes import PROBES, SLICE_ROWS, SOURCE, STORE, digest
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS: tuple[str, ...] = ()
WORKS = ("memory", "growth", "import")

COLUMNS = 256
BUDGET, MIN_BUDGET = 64 << 20, 8 << 20
DATA_OVER_BUDGET = 16
MEMORY_TARGET = 1.25
SMALL_ROWS = 100_000
GROWTH_TARGET = 2
IMPORT_TARGET = 0.15

_TIME_IMPORT = (
    "import time, numpy; start = time.perf_counter(); import arraystore; print(time.perf_counter() - start)"
)


def run(settings: Settings) -> Report:
    works = {"memory": _memory, "growth": _growth, "import": _import}
    tables = [works[name](settings) for name in settings.works]
    return Report(f"Matrices of random float32 with {COLUMNS} columns.", tables)


def _random(rows: int) -> np.ndarray:
    return np.random.default_rng(0).random((rows, COLUMNS), dtype=np.float32)


def _python(*arguments: str, **variables: str) -> str:
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def _require_stored(path: Path, model: np.ndarray) -> None:
    with arraystore.open(path) as x:
        require_equal(x.shape, model.shape, "the shape")
        for start in range(0, len(model), SLICE_ROWS):
            require_equal(x[start : start + SLICE_ROWS], model[start : start + SLICE_ROWS], "the matrix")
    arraystore.clear_cache()


def _fragment(path: Path, model: np.ndarray) -> None:
    """Write blocks and scattered cells all over the matrix, so that compaction must rewrite all of it."""
    rng = np.random.default_rng(1)
    with arraystore.open(path, mode="r+") as x:
        for start in rng.integers(len(model), size=20).tolist():
            block = np.s_[start : start + len(model) // 100, 10:100]
            x[block] = model[block] = rng.random(model[block].shape, dtype=np.float32)
        cells = divmod(rng.choice(model.size, len(model) // 5, replace=False), COLUMNS)
        x[cells] = model[cells] = rng.random(len(cells[0]), dtype=np.float32)


def _check(work: str, answer: Any, path: Path, model: np.ndarray) -> None:
    if work in ("scan", "epoch"):
        require_equal(answer, digest(model), f"the digest of the {work}")
    elif work == "product":
        expected = np.einsum("i,ij->j", model.sum(axis=1, dtype=np.float64), model)
        np.testing.assert_allclose(answer, expected, rtol=1e-3)
    elif work == "compact" and not answer:
        raise AssertionError("compaction wrote nothing, so its memory was not measured")
    else:
        _require_stored(path, model)


def _peaks(folder: Path, rows: int, budget: int) -> dict[str, int]:
    folder.mkdir()
    model = _random(rows)
    np.save(folder / SOURCE, model)
    peaks = {}
    for work in PROBES:
        if work == "compact":
            _fragment(folder / STORE, model)
        result = json.loads(
            _python("-m", "tools.bench.probes", work, str(folder), ARRAYSTORE_MEMORY=str(budget))
        )
        _check(work, result["answer"], folder / STORE, model)
        peaks[work] = result["peak_bytes"]
        log(f"{rows:>10,} rows  {work:<10}{format_bytes(peaks[work]):>12}")
    shutil.rmtree(folder)
    return peaks


def _memory(settings: Settings) -> Table:
    budget = max(MIN_BUDGET, round(BUDGET * settings.scale))
    data_bytes = DATA_OVER_BUDGET * budget
    own = _peaks(settings.folder / "tiny", 100, budget)
    peaks = _peaks(settings.folder / "large", data_bytes // (4 * COLUMNS), budget)
    rows = []
    for work, peak in peaks.items():
        ratio = (peak - own[work]) / budget
        cells = [format_bytes(peak), format_bytes(own[work]), f"{ratio:.2f}x", f"at most {MEMORY_TARGET}x"]
        rows.append([work, *cells, verdict(ratio <= MEMORY_TARGET)])
    return Table(
        f"Peak memory on {format_bytes(data_bytes)} with a budget of {format_bytes(budget)}",
        ["Work", "Peak", "The interpreter's own", "The rest, in budgets", "Target", "Met"],
        rows,
    )


def _open(path: Path, model: np.ndarray, rng: np.random.Generator) -> float:
    arraystore.clear_cache()
    seconds, x = timed(arraystore.open, path)
    with x:
        require_equal(x.shape, model.shape, "the shape")
    return seconds


def _first_cell(path: Path, model: np.ndarray, rng: np.random.Generator) -> float:
    arraystore.clear_cache()
    cell = tuple(rng.integers(model.shape).tolist())
    with arraystore.open(path) as x:
        seconds, value = timed(x.__getitem__, cell)
    require_equal(value, model[cell], "a cell")
    return seconds


def _commit(path: Path, model: np.ndarray, rng: np.random.Generator) -> float:
    row = int(rng.integers(len(model)))
    model[row] = rng.random(COLUMNS, dtype=np.float32)
    with arraystore.open(path, mode="r+") as x:
        return timed(x.__setitem__, row, model[row])[0]


_SMALL_WORKS: dict[str, Callable[[Path, np.ndarray, np.random.Generator], float]] = {
    "Open, pool empty": _open,
    "The first cell after opening, pool empty": _first_cell,
    "Commit one row": _commit,
}


def _growth(settings: Settings) -> Table:
    small = max(1000, round(SMALL_ROWS * settings.scale))
    stores = {settings.folder / f"{rows}.arr": _random(rows) for rows in (small, 10 * small)}
    for path, model in stores.items():
        arraystore.save(path, model).close()
    rng = np.random.default_rng(1)
    rows = []
    for title, work in _SMALL_WORKS.items():
        # The sizes take turns, so that a change in the machine's speed reaches both.
        pairs = [[work(path, model, rng) for path, model in stores.items()] for _ in range(101)]
        before, after = np.median(pairs, axis=0)
        cells = [format_seconds(before), format_seconds(after), f"{after / before:.2f}x"]
        rows.append([title, *cells, f"at most {GROWTH_TARGET}x", verdict(after / before <= GROWTH_TARGET)])
    for path, model in stores.items():
        _require_stored(path, model)
        shutil.rmtree(path)
    header = ["Work", f"{small:,} rows", f"{10 * small:,} rows", "Ratio", "Target", "Met"]
    return Table("Ten times the data", header, rows)


def _import(settings: Settings) -> Table:
    for package in ("arraystore", "indexes"):  # as pip does when it installs
        compileall.compile_dir(ROOT / package, quiet=1)
    seconds = statistics.median(float(_python("-c", _TIME_IMPORT)) for _ in range(7))
    cells = [format_seconds(seconds), f"at most {format_seconds(IMPORT_TARGET)}"]
    row = ["`import arraystore`, after NumPy", *cells, verdict(seconds <= IMPORT_TARGET)]
    return Table("Import", ["Work", "Time", "Target", "Met"], [row])
