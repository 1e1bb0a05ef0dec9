"""Sizes and speeds of each encoding and workload on the real tables."""

import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np

import arraystore
from arraystore.tiles.goals import GOALS
from arraystore.tiles.names import EncodingName
from arraystore.tiles.registry import DENSE
from tools.bench import datasets
from tools.bench.chains import require_close
from tools.bench.measure import files_under, log, median_of, require_equal, sample, timed
from tools.bench.report import Table, format_seconds
from tools.bench.works import BATCH_ROWS

_MOST_BYTES = 40_000_000  # of each table, so that forty saves take seconds
_BUDGET = 1 << 30
_ALLOWANCE = 0.1


def disk_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in files_under(folder))


def _speeds(x: np.ndarray | arraystore.Array, data: np.ndarray) -> list[str]:
    rng = np.random.default_rng(0)
    v = rng.random(data.shape[1])
    expected = np.einsum("ij,j->i", data, v)  # not BLAS, whose threads would spin on into our time

    def product() -> float:
        seconds, result = timed(lambda: x @ v)
        require_close(result, expected, "x @ v")
        return seconds

    def gather(rows: np.ndarray) -> float:
        seconds, result = timed(x.__getitem__, rows)
        require_equal(result.view(np.uint64), data[rows].view(np.uint64), "a batch of rows")
        return seconds

    product()
    product_seconds = median_of(product, 9, _ALLOWANCE)
    batches = sample(gather, rng.integers(len(data), size=(200, BATCH_ROWS)), _ALLOWANCE)
    return [format_seconds(product_seconds), format_seconds(statistics.median(batches) / BATCH_ROWS)]


def _measure(path: Path, data: np.ndarray, encoding: EncodingName) -> list[str]:
    seconds, x = timed(lambda: arraystore.save(path, data, encoding=encoding))
    with x:
        require_equal(x[...].view(np.uint64), data.view(np.uint64), "the table")
        stats, speeds = x.stats(), _speeds(x, data)
    chosen = ", ".join(sorted(stats.encodings, key=lambda name: -stats.encodings[name]))
    ratios = [f"{data.nbytes / size:.1f}x" for size in (stats.encoded_bytes, disk_bytes(path))]
    shutil.rmtree(path)
    arraystore.clear_cache()
    return [f"`{encoding}`", chosen, *ratios, format_seconds(seconds), *speeds]


def tables(folder: Path, scale: float) -> Iterator[Table]:
    arraystore.configure(memory=_BUDGET)
    header = ["`encoding=`", "Tiles stored as", "In the pool", "On disk", "Save", "`x @ v`", "A random row"]
    for name in datasets.FILES:
        log(f"  {name}")
        data = datasets.load(name, scale, _MOST_BYTES)
        rows = [_measure(folder / "encoded.arr", data, cast(EncodingName, name)) for name in (*GOALS, *DENSE)]
        rows.append(["NumPy in RAM", "-", "1.0x", "-", "-", *_speeds(data, data)])
        yield Table(f"Encodings on {name}, {len(data):,} x {data.shape[1]}", header, rows)
