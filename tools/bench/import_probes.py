"""One import in a process of its own, by arraystore or by the format's own library and `save`.

`python -m tools.bench.import_probes WAY FORMAT WARM_UP SOURCE STORE` prints JSON: the seconds, and how far
resident memory rose. A tiny file goes first, so that loading code counts in neither.
The budget comes from ARRAYSTORE_MEMORY.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any, cast

import numpy as np

import arraystore
from arraystore.formats.options import ImportFormat
from tools.bench.measure import timed
from tools.bench.probes import peak_bytes


def _read(format: str, source: Path) -> dict[str, Any]:
    """The whole file in memory. Each library is imported by the process that needs it."""
    if format == "npy":
        return {"data": np.load(source)}
    if format == "zarr":
        import zarr

        return {"data": zarr.open_array(source, mode="r")[...]}
    if format == "hdf5":
        import h5py

        with h5py.File(source) as file:
            return {"data": file["data"][...]}
    if format in ("csv", "parquet"):
        from pyarrow import csv, parquet

        table = csv.read_csv(source) if format == "csv" else parquet.read_table(source)
        return {"data": np.concatenate([batch.to_tensor().to_numpy() for batch in table.to_batches()])}
    if format == "mtx":
        from scipy.io import mmread

        return {"data": mmread(source, spmatrix=False)}
    if format == "libsvm":
        from sklearn.datasets import load_svmlight_file

        return dict(zip("Xy", load_svmlight_file(str(source), zero_based=False), strict=True))
    from scipy.sparse import coo_array

    lines = np.loadtxt(source, dtype=[("at", np.int64, 3), ("value", np.float64)])
    return {"data": coo_array((lines["value"], tuple(lines["at"].T - 1)))}


def _by_library(format: str, source: Path, path: Path) -> None:
    with arraystore.Store(path, mode="a") as store, store.transaction():
        for name, values in _read(format, source).items():
            store.save(name, values)


def _by_import(format: str, source: Path, path: Path) -> None:
    arraystore.import_file(source, path, format=cast(ImportFormat, format)).close()


def _measure(way: str, format: str, warm_up: str, source: str, store: str) -> dict[str, float]:
    work = {"import": _by_import, "library": _by_library}[way]
    work(format, Path(warm_up), Path(f"{store}.warm"))
    before = int(re.findall(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10
    seconds, _ = timed(work, format, Path(source), Path(store))
    return {"seconds": seconds, "growth": peak_bytes() - before}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
