"""Tuple-oriented compression beside column groups and CSR: size, both products, and reading mini-batches."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from scipy import sparse

import arraystore
from arraystore.tiles.names import EncodingName
from tools.bench import datasets
from tools.bench.measure import log, median_of, require_equal, timed
from tools.bench.report import Report, Table, format_seconds
from tools.bench.suites import Settings

PEERS = ()
WORKS = ("covtype", "mnist", "a9a")

TITLES = {"covtype": "Covtype", "mnist": "MNIST", "a9a": "a9a"}
BATCH, BATCHES = 256, 50
_FORMS: tuple[EncodingName, ...] = ("toc", "columns", "csr", "csr-vi", "plain")


def _a9a(scale: float) -> np.ndarray:
    from sklearn.datasets import load_svmlight_file

    path = datasets.path_of("MNIST").parents[1] / "libsvm" / "a9a.gz"
    if not path.is_file():
        raise click.ClickException(
            f"cannot find {path}; set {datasets.VARIABLE} to the folder that holds libsvm/"
        )
    table = load_svmlight_file(str(path))[0]
    return table[: max(int(table.shape[0] * scale), 1000)].toarray()


def _load(work: str, scale: float) -> np.ndarray:
    if work == "a9a":
        return _a9a(scale)
    datasets.require([TITLES[work]])
    return datasets.load(TITLES[work], scale)


def _seconds(call: Any) -> float:
    return median_of(lambda: timed(call)[0], 9, 1)


def _measure(path: Path, table: np.ndarray, form: EncodingName) -> list[str]:
    rng, (rows, cols) = np.random.default_rng(0), table.shape
    # Whole numbers make every sum exact, in any order.
    v, u = rng.integers(-9, 9, cols).astype(float), rng.integers(-9, 9, rows).astype(float)
    in_order = [slice(start, start + BATCH) for start in range(0, rows, BATCH)][:BATCHES]
    shuffled = list(rng.integers(0, rows, (BATCHES // 10, BATCH)))
    data = sparse.csr_array(table) if form.startswith("csr") else table
    saving, x = timed(partial(arraystore.save, path, data, encoding=form))

    def read(keys: list[Any]) -> None:
        for key in keys:
            x[key]

    with x:
        require_equal(x @ v, table @ v, f"x @ v on {form}")
        require_equal(u @ x, u @ table, f"u @ x on {form}")
        for key in (in_order[-1], shuffled[0]):
            require_equal(x[key].toarray() if x.sparse else x[key], table[key], f"a batch of {form}")
        stats = x.stats()
        seconds = [
            saving,
            _seconds(lambda: x @ v),
            _seconds(lambda: u @ x),
            *(_seconds(partial(read, keys)) / len(keys) for keys in (in_order, shuffled)),
        ]
    shutil.rmtree(path)
    ratios = [f"{table.nbytes / size:.1f}x" for size in (stats.encoded_bytes, stats.stored_bytes)]
    return [*ratios, *map(format_seconds, seconds)]


def run(settings: Settings) -> Report:
    rows = []
    for work in settings.works:
        table = _load(work, settings.scale)
        title = f"{TITLES[work]}, {len(table):,} x {table.shape[1]}"
        for form in _FORMS:
            log(f"toc: {work} as {form}")
            rows.append([title, f"`{form}`", *_measure(settings.folder / "x.arr", table, form)])
    header = ["Table", "Encoding", "Pool", "Disk", "Save", "`x @ v`", "`u @ x`", "Next batch", "Random batch"]
    summary = (
        f"Ratios are against dense float64. Reads and products are warm, and a batch has {BATCH} rows. "
        "`csr` and `csr-vi` are sparse arrays, whose batches stay sparse."
    )
    return Report(summary, [Table("Encodings of mini-batches", header, rows)], settings.peers)
