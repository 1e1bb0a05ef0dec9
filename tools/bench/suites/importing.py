"""Importing a file ten times the budget: peak memory, and time against the format's own library.

And importing the flights table as it is, against pyarrow's conversion to Parquet.
"""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import scipy.sparse
import zarr
from pyarrow import compute, csv, parquet

import arraystore
from arraystore.runtime.limits import format_bytes
from tools.bench import ROOT, datasets
from tools.bench.measure import files_under, log, require_equal
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

LIBRARIES = {
    "npy": "NumPy",
    "zarr": "zarr",
    "hdf5": "h5py",
    "csv": "pyarrow",
    "parquet": "pyarrow",
    "mtx": "SciPy",
    "libsvm": "scikit-learn",
    "tns": "NumPy's `loadtxt`",
}
PEERS: tuple[str, ...] = ()
WORKS = (*LIBRARIES, "flights")

BUDGET = 16 << 20
FILE_OVER_BUDGET = 10
MEMORY_TARGET, TIME_TARGET, FLIGHTS_TARGET = 1, 1.5, 2
COLUMNS, SPARSE_COLUMNS, ROW_ENTRIES = 32, 4096, 16
SAMPLE_ROWS = 2000
RUNS, ALLOWANCE = 3, 15  # no new run once a format has taken so many seconds
_SPARSE = ("mtx", "libsvm", "tns")


def run(settings: Settings) -> Report:
    for package in ("arraystore", "indexes"):  # as pip does when it installs
        compileall.compile_dir(ROOT / package, quiet=1)
    rows = [_measure(format, settings) for format in settings.works if format in LIBRARIES]
    header = ["Format", "File", "Memory growth", "In budgets", f"At most {MEMORY_TARGET}x", "Import"]
    header += ["Library", "Its read, and `save`", "Ratio", f"At most {TIME_TARGET}x"]
    tables = [Table(f"Importing with a budget of {format_bytes(BUDGET)}", header, rows)] if rows else []
    return Report(
        f"Random float64: a matrix of {COLUMNS} columns, or for the sparse formats {ROW_ENTRIES} entries a row. "
        f"Times are medians of up to {RUNS} runs, each in a new process, after a tiny file has loaded the code, "
        "with the file in the page cache. Memory is the greatest of them. "
        "The library reads the whole file into memory, and `save` then has the same budget. "
        "The flights table has the default budget, and both sides run in this process and sync what they write.",
        tables + ([_flights(settings)] if "flights" in settings.works else []),
    )


def _flights(settings: Settings) -> Table:
    packed, plain = datasets.path_of("nycflights13"), settings.folder / "flights.csv"
    plain.write_bytes(pa.input_stream(packed).read())
    store, converted = settings.folder / "flights.arr", settings.folder / "flights.parquet"
    rows = []

    def ours(source: Path) -> None:
        arraystore.import_file(source, store).close()

    def theirs(source: Path) -> None:
        with converted.open("wb") as file:
            parquet.write_table(
                csv.read_csv(source, convert_options=csv.ConvertOptions(strings_can_be_null=True)), file
            )
            file.flush()
            os.fsync(file.fileno())

    for source in (packed, plain):
        times: list[list[float]] = [[], []]
        for _ in range(1 + max(round(7 * min(settings.scale, 1)), 1)):  # the first run loads the code
            shutil.rmtree(store, ignore_errors=True)
            for way, runs in zip((ours, theirs), times, strict=True):
                start = time.perf_counter()
                way(source)
                runs.append(time.perf_counter() - start)
        with arraystore.Store(store) as imported:
            arraystore.export_file(imported, back := settings.folder / "back.parquet", overwrite=True)
        require_equal(parquet.read_table(back).equals(parquet.read_table(converted)), True, "the table")
        mine, other = (statistics.median(runs[1:]) for runs in times)
        rows.append([
            source.name, format_seconds(mine), format_seconds(other), f"{mine / other:.2f}x",
            verdict(mine <= FLIGHTS_TARGET * other), format_bytes(_size(store)), format_bytes(_size(converted)),
            verdict(_size(store) <= _size(converted)),
        ])  # fmt: skip
    header = [
        "File",
        "Import",
        "pyarrow",
        "Ratio",
        f"At most {FLIGHTS_TARGET}x",
        "Store",
        "Parquet",
        "No larger",
    ]
    return Table("The flights table as it is, beside CSV to Parquet", header, rows)


def _measure(format: str, settings: Settings) -> list[str]:
    folder = settings.folder / format
    folder.mkdir()
    warm_up, source = folder / f"tiny.{format}", folder / f"large.{format}"
    _write(format, warm_up, _model(format, SAMPLE_ROWS))
    wanted = FILE_OVER_BUDGET * BUDGET * settings.scale
    model = _model(format, max(round(SAMPLE_ROWS * wanted / _size(warm_up)), SAMPLE_ROWS))
    _write(format, source, model)
    results: dict[str, list[dict[str, float]]] = {"import": [], "library": []}
    for _ in range(RUNS):  # in turns, so that a slow spell of the machine falls on both
        for way, runs in results.items():
            runs.append(_probe(way, format, warm_up, source, model))
        if sum(run["seconds"] for runs in results.values() for run in runs) >= ALLOWANCE:
            break
    size, growth = _size(source), int(max(run["growth"] for run in results["import"]))
    ours, theirs = (statistics.median(run["seconds"] for run in runs) for runs in results.values())
    shutil.rmtree(folder)
    log(f"{format:<10}{format_bytes(growth):>12}{format_seconds(ours):>12}{format_seconds(theirs):>12}")
    memory = [format_bytes(growth), f"{growth / BUDGET:.2f}x", verdict(growth <= MEMORY_TARGET * BUDGET)]
    times = [format_seconds(ours), LIBRARIES[format], format_seconds(theirs), f"{ours / theirs:.2f}x"]
    return [format, format_bytes(size), *memory, *times, verdict(ours <= TIME_TARGET * theirs)]


def _probe(way: str, format: str, warm_up: Path, source: Path, model: Any) -> dict[str, float]:
    store = source.with_name(way)
    command = [sys.executable, "-m", "tools.bench.import_probes", way, format, warm_up, source, store]
    environment = os.environ | {"ARRAYSTORE_MEMORY": str(BUDGET)}
    os.sync()  # or the last run's files would be written out on this one's clock
    result = json.loads(subprocess.check_output(list(map(str, command)), cwd=ROOT, env=environment))
    _check(format, store, model)
    for path in (store, f"{store}.warm"):
        shutil.rmtree(path)
    return dict(result)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (files_under(path) if path.is_dir() else [path]))


def _model(format: str, rows: int) -> Any:
    rng = np.random.default_rng(0)
    if format not in _SPARSE:
        return rng.random((rows, COLUMNS))
    step = SPARSE_COLUMNS // ROW_ENTRIES
    columns = rng.integers(step, size=(rows, ROW_ENTRIES), dtype=np.int32) + np.arange(
        0, SPARSE_COLUMNS, step
    )
    columns[0, -1] = SPARSE_COLUMNS - 1  # LIBSVM and .tns have no shape but their largest indices
    starts = np.arange(rows + 1) * ROW_ENTRIES
    return scipy.sparse.csr_array((rng.random(columns.size), columns.ravel(), starts), (rows, SPARSE_COLUMNS))


def _labels(rows: int) -> np.ndarray:
    return np.arange(rows) % 2


def _write(format: str, path: Path, model: Any) -> None:
    """With the libraries' default settings, so Parquet has one row group."""
    if format == "npy":
        np.save(path, model)
    elif format == "zarr":
        zarr.create_array(str(path), data=model)
    elif format == "hdf5":
        with h5py.File(path, "x") as file:
            file["data"] = model
    elif format in _SPARSE:
        _write_sparse(format, path, model)
    else:
        table = pa.table({f"c{i}": column for i, column in enumerate(model.T)})
        (csv.write_csv if format == "csv" else parquet.write_table)(table, path)


def _write_sparse(format: str, path: Path, model: Any) -> None:
    """Through pyarrow, as the formats' own writers would take most of the suite's time."""
    rows, columns = model.tocoo().coords
    head = ""
    if format == "mtx":
        head = (
            f"%%MatrixMarket matrix coordinate real general\n{model.shape[0]} {SPARSE_COLUMNS} {model.nnz}\n"
        )
        fields = [rows + 1, columns + 1, model.data]
    elif format == "tns":
        fields = [rows + 1, columns // 64 + 1, columns % 64 + 1, model.data]
    else:
        fields = [_labels(model.shape[0])]
        for i in range(ROW_ENTRIES):
            pair = (
                pa.array(part).cast("string")
                for part in (columns[i::ROW_ENTRIES] + 1, model.data[i::ROW_ENTRIES])
            )
            fields.append(compute.binary_join_element_wise(*pair, ":"))
    options = csv.WriteOptions(include_header=False, delimiter=" ", quoting_style="none")
    with path.open("wb") as file:
        file.write(head.encode())
        csv.write_csv(pa.table({str(i): field for i, field in enumerate(fields)}), file, options)


def _check(format: str, path: Path, model: Any) -> None:
    with arraystore.Store(path) as store:
        values = store["X" if format == "libsvm" else "data"][...]
        if format == "libsvm":
            require_equal(store["y"][...], _labels(model.shape[0]), "the labels")
    arraystore.clear_cache()
    if format not in _SPARSE:
        require_equal(values, model, "the matrix")
        return
    matrix = scipy.sparse.csr_array(values.reshape(model.shape) if format == "tns" else values)
    for part in ("shape", "indptr", "indices", "data"):
        require_equal(getattr(matrix, part), getattr(model, part), f"the matrix's {part}")
