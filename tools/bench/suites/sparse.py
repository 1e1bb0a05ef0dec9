"""A single-cell count matrix, beside TileDB, AnnData's form of HDF5, and SciPy in memory."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import click
import numpy as np
from scipy import io, sparse

import arraystore
from arraystore.runtime.limits import format_bytes
from tools.bench import ROOT
from tools.bench.datasets import VARIABLE
from tools.bench.measure import files_under, log, median_of, require_equal, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("h5py", "tiledb")
WORKS = ("write", "read", "rows", "product")

COPIES, BATCH, CHUNK = 4, 256, 1 << 16
READ_TARGET, ROWS_TARGET, PRODUCT_TARGET = 1.3, 8, 1.5
OURS, HDF5, TILEDB, SCIPY = "arraystore", "HDF5", "TileDB", "SciPy in memory"


def single_cell(scale: float) -> Any:
    """pbmc3k with a row for each cell, in several copies whose rows are shuffled."""
    path = Path(os.environ.get(VARIABLE) or ROOT.parent / "shared" / "data") / "sparse/pbmc3k_counts.mtx.gz"
    if not path.is_file():
        raise click.ClickException(
            f"the sparse suite cannot find {path}; set {VARIABLE} to the folder that holds sparse/"
        )
    cells, rng = sparse.csr_array(io.mmread(path).T, dtype=np.float32), np.random.default_rng(0)
    height = min(max(round(cells.shape[0] * scale), BATCH // COPIES), cells.shape[0])
    matrix = sparse.vstack([cells[rng.permutation(height)] for _ in range(COPIES)], format="csr")
    matrix.sort_indices()
    return matrix


class _Store(Protocol):
    """Reads give CSR. A write is durable when it returns, and what `open` gives starts with empty caches."""

    def write(self, path: Path, matrix: Any) -> None: ...
    def open(self, path: Path) -> Any: ...
    def read(self, handle: Any) -> Any: ...
    def rows(self, handle: Any, rows: np.ndarray) -> Any: ...


class _Ours:
    def write(self, path: Path, matrix: Any) -> None:
        arraystore.save(path / "x.arr", matrix).close()

    def open(self, path: Path) -> Any:
        arraystore.clear_cache()
        return arraystore.open(path / "x.arr")

    def read(self, x: Any) -> Any:
        return x[...]

    def rows(self, x: Any, rows: np.ndarray) -> Any:
        return x[rows]


class _HDF5:
    """Three chunked datasets. The pointers stay in memory, as AnnData keeps them, and all chunks fit the cache."""

    def write(self, path: Path, matrix: Any) -> None:
        import h5py
        import hdf5plugin

        codec = hdf5plugin.Blosc(cname="lz4", shuffle=hdf5plugin.Blosc.SHUFFLE)
        with h5py.File(path / "x.h5", "w") as file:
            file.attrs["shape"] = matrix.shape
            for name in ("data", "indices", "indptr"):
                array = getattr(matrix, name)
                file.create_dataset(name, data=array, chunks=(min(len(array), CHUNK),), compression=codec)
        with (path / "x.h5").open("rb") as written:
            os.fsync(written.fileno())

    def open(self, path: Path) -> Any:
        import h5py

        file = h5py.File(path / "x.h5", rdcc_nbytes=256 << 20, rdcc_nslots=100_003)
        self._data, self._indices, self._pointers = file["data"], file["indices"], file["indptr"][...]
        self._shape = tuple(file.attrs["shape"])
        return file

    def read(self, file: Any) -> Any:
        return sparse.csr_array((self._data[...], self._indices[...], self._pointers), self._shape)

    def rows(self, file: Any, rows: np.ndarray) -> Any:
        starts, stops = self._pointers[rows], self._pointers[rows + 1]
        spans = list(map(slice, starts.tolist(), stops.tolist()))
        arrays = [np.concatenate([each[span] for span in spans]) for each in (self._data, self._indices)]
        pointers = np.append(0, (stops - starts).cumsum()).astype(np.int32)
        return sparse.csr_array((*arrays, pointers), (len(rows), self._shape[1]))


class _TileDB:
    def write(self, path: Path, matrix: Any) -> None:
        import tiledb

        shuffled = [tiledb.ByteShuffleFilter(), tiledb.ZstdFilter(1)]
        filters = [[tiledb.DoubleDeltaFilter(), tiledb.ZstdFilter(1)], shuffled]
        axes = [
            tiledb.Dim(name, domain=(0, length - 1), tile=tile, dtype=np.int32, filters=own)
            for name, length, tile, own in zip(
                "ij", matrix.shape, (BATCH, matrix.shape[1]), filters, strict=True
            )
        ]
        values = tiledb.Attr("v", matrix.dtype, filters=shuffled)
        tiledb.Array.create(str(path / "x"), tiledb.ArraySchema(tiledb.Domain(*axes), [values], sparse=True))
        with tiledb.open(str(path / "x"), "w") as writer:
            writer[matrix.tocoo().coords] = matrix.data

    def open(self, path: Path) -> Any:
        import tiledb

        return tiledb.open(str(path / "x"))

    def read(self, array: Any) -> Any:
        return self._csr(array, array.query(order="U")[:])

    def rows(self, array: Any, rows: np.ndarray) -> Any:
        return self._csr(array, array.query(order="U").multi_index[np.unique(rows).tolist()])[rows]

    @staticmethod
    def _csr(array: Any, found: Any) -> Any:
        return sparse.csr_array((found["v"], (found["i"], found["j"])), array.shape)


def _require_same(found: Any, expected: Any, what: str) -> None:
    for name in ("shape", "indptr", "indices", "data"):
        require_equal(getattr(found, name), getattr(expected, name), what)


def _gathering(gather: Callable[[np.ndarray], Any], matrix: Any) -> float:
    rng = np.random.default_rng(1)

    def once() -> float:
        rows = rng.choice(matrix.shape[0], BATCH, replace=False)
        seconds, found = timed(gather, rows)
        _require_same(found, matrix[rows], "a batch of rows")
        return seconds

    return median_of(once, 101, 2)


def _multiplying(x: Any, matrix: Any) -> float:
    v = np.random.default_rng(2).random(matrix.shape[1], np.float32)
    if not np.allclose(x @ v, matrix.astype(np.float64) @ v, rtol=1e-4):
        raise AssertionError("x @ v differs from SciPy's")
    return median_of(lambda: timed(x.__matmul__, v)[0], 101, 2)


def _measure(store: _Store, path: Path, matrix: Any, works: tuple[str, ...]) -> dict[str, float]:
    def write() -> float:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        return timed(store.write, path, matrix)[0]

    def read() -> float:
        with store.open(path) as handle:
            seconds, found = timed(store.read, handle)
        _require_same(found, matrix, "the matrix")
        return seconds

    figures = {"write": median_of(write, 5 if "write" in works else 1, 5)}
    figures["size"] = sum(file.stat().st_size for file in files_under(path))
    figures["read"] = median_of(read, 5 if "read" in works else 1, 3)
    with store.open(path) as handle:
        store.read(handle)  # warms the caches
        if "rows" in works:
            figures["rows"] = _gathering(partial(store.rows, handle), matrix)
        if "product" in works and isinstance(store, _Ours):
            figures["product"] = _multiplying(handle, matrix)
    return figures


def run(settings: Settings) -> Report:
    matrix, works = single_cell(settings.scale), settings.works
    stores: dict[str, _Store] = {OURS: _Ours()}
    stores |= {HDF5: _HDF5()} if "h5py" in settings.peers else {}
    stores |= {TILEDB: _TileDB()} if "tiledb" in settings.peers else {}
    figures: dict[str, dict[str, float]] = {}
    for name, store in stores.items():
        log(f"sparse: {name}")
        figures[name] = _measure(store, settings.folder / name, matrix, works)
    figures[SCIPY] = {"rows": _gathering(matrix.__getitem__, matrix)} if "rows" in works else {}
    if "product" in works:
        figures[SCIPY]["product"] = _multiplying(matrix, matrix)

    def row(title: str, key: str, rivals: list[str], target: float) -> list[str]:
        show: Any = format_bytes if key == "size" else format_seconds
        shown = [show(own[key]) if key in own else "" for own in figures.values()]
        theirs = [figures[name][key] for name in rivals if name in figures]
        goal = f"{target}x {rivals[0] if len(rivals) == 1 else 'the best store'}"
        if not theirs:
            return [title, *shown, "", goal, ""]
        ratio = min(theirs) / figures[OURS][key]
        return [title, *shown, f"{ratio:.2f}x", goal, verdict(ratio >= target)]

    targets = [
        ("write", "Write it", "write", [HDF5], 1),
        ("write", "Size on disk", "size", [HDF5, TILEDB], 1),
        ("read", "Read it all, from the system's cache", "read", [HDF5, TILEDB], READ_TARGET),
        ("rows", f"{BATCH} random rows as CSR, cached", "rows", [HDF5, TILEDB], ROWS_TARGET),
        ("product", "`x @ v`, cached", "product", [SCIPY], PRODUCT_TARGET),
    ]
    rows = [row(title, key, rivals, target) for work, title, key, rivals, target in targets if work in works]
    summary = (
        f"The pbmc3k counts as float32, in {COPIES} row-shuffled copies: {matrix.shape[0]:,} x "
        f"{matrix.shape[1]:,}, with {matrix.nnz:,} entries. HDF5 holds CSR's three arrays with Blosc's "
        "shuffle and LZ4, and TileDB a sparse array with Zstandard."
    )
    table = Table("Targets", ["Work", *figures, "Better by", "Target", "Met"], rows)
    return Report(summary, [table], (*settings.peers, "scipy"))
