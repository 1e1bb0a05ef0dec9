"""The real tables that the algebra suite runs on, as float64."""

import os
from collections.abc import Iterable
from pathlib import Path

import click
import numpy as np

from tools.bench import ROOT

VARIABLE = "ARRAYSTORE_BENCH_DATA"
FILES = {
    "Covtype": "covtype.npz",
    "MNIST": "mnist.npz",
    "Higgs": "higgs_7500.tsv.gz",
    "nycflights13": "nycflights13.csv.gz",
}
_LEAST_ROWS = 1000


def path_of(name: str) -> Path:
    return Path(os.environ.get(VARIABLE) or ROOT.parent / "shared" / "data") / "matrices" / FILES[name]


def require(names: Iterable[str]) -> None:
    if missing := [str(path_of(name)) for name in dict.fromkeys(names) if not path_of(name).is_file()]:
        raise click.ClickException(
            f"the algebra suite cannot find {', '.join(missing)}; set {VARIABLE} to the folder that holds "
            "matrices/ (docs/benchmarks.md describes the files)"
        )


def _numeric_columns(path: Path) -> np.ndarray:
    from pyarrow import csv, types

    columns = csv.read_csv(path).columns
    numeric = [
        column for column in columns if types.is_integer(column.type) or types.is_floating(column.type)
    ]
    return np.column_stack([column.to_numpy() for column in numeric])  # a missing value becomes NaN


def load(name: str, scale: float, most_bytes: int | None = None) -> np.ndarray:
    """The table's first rows: the fraction `scale` of all of them, or of as many as fit in `most_bytes`."""
    path = path_of(name)
    if name == "Higgs":
        table = np.loadtxt(path)[:, 1:]
    elif name == "nycflights13":
        table = _numeric_columns(path)
    else:
        with np.load(path) as archive:
            table = archive["X"]
    rows = len(table) if most_bytes is None else min(len(table), most_bytes // (8 * table.shape[1]))
    return np.ascontiguousarray(table[: max(int(rows * scale), _LEAST_ROWS)], np.float64)


def labels(name: str) -> np.ndarray:
    """The classes of Covtype's or MNIST's rows."""
    with np.load(path_of(name)) as archive:
        return np.asarray(archive["y"])
