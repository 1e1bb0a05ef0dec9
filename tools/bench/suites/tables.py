"""Linear algebra and queries on every table of the corpus, beside NumPy in memory and DuckDB on its own file."""

import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import arraystore
from arraystore import ops
from tools.bench import corpus, datasets
from tools.bench.measure import log
from tools.bench.report import Report, Table, format_seconds
from tools.bench.suites import Settings

PEERS = ("numpy", "duckdb")
WORKS = ("chain", "two-pass", "gram", "filter", "groups", "nanstd")

_TITLES = {
    ("chain", "numpy"): "`mmchain`",
    ("two-pass", "numpy"): "`x.T @ (x @ v)`",
    ("gram", "numpy"): "Gram",
    ("filter", "numpy"): "Filtered sums",
    ("nanstd", "numpy"): "`np.nanstd(x, 0)`",
    ("filter", "duckdb"): "Filtered sums, DuckDB",
    ("groups", "duckdb"): "Group means, DuckDB",
}
_BYTES = 128 << 20
_MOST_GROUPS = 40

_Call = Callable[[], Any]


def _seconds(call: _Call) -> float:
    time.sleep(0.15)  # BLAS's threads spin for a while after a call, and would hold a core
    first = timeit.timeit(call, number=1)
    return statistics.median(timeit.repeat(call, number=1, repeat=9 if first < 0.05 else 3))


def _query_columns(table: np.ndarray) -> tuple[int, int, int]:
    """Two columns to filter on, which are the most varied, and one of a few whole numbers to group by."""
    sample = table[:5000]
    counts = np.array([len(np.unique(column)) for column in sample.T])
    first, second = np.argsort(-counts, kind="stable")[:2].tolist()
    is_label = (sample == sample.round()).all(0) & np.isfinite(table.sum(0)) & (np.ptp(sample, axis=0) < 1000)
    few = np.where(counts <= _MOST_GROUPS, counts, 0) * is_label
    return first, second, int(few.argmax()) if few.any() else -1


def _duckdb(table: np.ndarray, path: Path) -> Any:
    import duckdb
    import pyarrow as pa

    with duckdb.connect(str(path)) as writer:
        writer.from_arrow(pa.table({f"c{j}": np.array(column) for j, column in enumerate(table.T)})).create(
            "t"
        )
    return duckdb.connect(str(path), read_only=True, config={"threads": 2})


def _races(
    table: np.ndarray, folder: Path, settings: Settings
) -> Iterator[tuple[tuple[str, str], _Call, _Call]]:
    x, v = arraystore.save(folder / "x.arr", table), np.random.default_rng(1).random(table.shape[1])
    lazy, (i, j, k) = x.lazy(), _query_columns(table)
    low, high = float(np.nanmedian(table[:5000, i])), float(np.nanmedian(table[:5000, j]))

    def filtered(source: Any) -> Any:
        return source[(source[:, i] >= low) & (source[:, j] <= high)].sum(0)

    def group_means() -> np.ndarray:
        labels = x[:, k].astype(np.intp)
        labels -= labels.min()
        counts = np.bincount(labels)
        return np.asarray(ops.group_sums(x, labels)[counts > 0] / counts[counts > 0, None])

    yield ("chain", "numpy"), lambda: ops.mmchain(x, v), lambda: table.T @ (table @ v)
    yield ("two-pass", "numpy"), lambda: x.T @ (x @ v), lambda: table.T @ (table @ v)
    yield ("gram", "numpy"), lambda: ops.gram(x), lambda: table.T @ table
    yield ("filter", "numpy"), lambda: filtered(lazy).compute(), lambda: filtered(table)
    yield ("nanstd", "numpy"), lambda: np.nanstd(x, 0), lambda: np.nanstd(table, 0)
    if "duckdb" in settings.peers and {"filter", "groups"} & {*settings.works}:
        with _duckdb(table, folder / "t.duckdb") as database:
            sums, means = (
                ", ".join(f"{name}(c{c})" for c in range(table.shape[1])) for name in ("sum", "avg")
            )
            where = f"c{i} >= {low!r}::DOUBLE AND NOT isnan(c{i}) AND c{j} <= {high!r}::DOUBLE"  # its NaN is greatest
            yield (
                ("filter", "duckdb"),
                lambda: filtered(lazy).compute(),
                lambda: database.sql(f"SELECT {sums} FROM t WHERE {where}").fetchall()[0],
            )
            if k >= 0:
                query = f"SELECT {means} FROM t GROUP BY c{k} ORDER BY c{k}"
                yield ("groups", "duckdb"), group_means, lambda: database.sql(query).fetchall()
    x.close()


def _measure(name: str, settings: Settings) -> dict[tuple[str, str], tuple[float, float]]:
    log(f"tables: {name}")
    table, folder = corpus.resampled(corpus.load(name), int(_BYTES * settings.scale)), settings.folder / name
    folder.mkdir()
    found = {}
    for (work, peer), ours, theirs in _races(table, folder, settings):
        if work in settings.works and peer in settings.peers:
            expected = np.asarray(theirs(), float)
            np.testing.assert_allclose(ours(), expected, 1e-8, 1e-6, err_msg=f"{name}: {work}")
            found[work, peer] = _seconds(ours), _seconds(theirs)
    arraystore.clear_cache()
    return found


def _cell(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.2f}x ({format_seconds(ours)})"


def _table(title: str, names: list[str], settings: Settings) -> Table:
    found = {name: _measure(name, settings) for name in names}
    keys = [key for key in _TITLES if any(key in times for times in found.values())]
    ratios = [[times[key][1] / times[key][0] for times in found.values() if key in times] for key in keys]
    rows = [
        [name, *(_cell(*times[key]) if key in times else "" for key in keys)] for name, times in found.items()
    ]
    rows.append(["**Typical**", *(f"**{statistics.geometric_mean(each):.2f}x**" for each in ratios)])
    rows.append(["**Worst**", *(f"**{min(each):.2f}x**" for each in ratios)])
    return Table(title, ["Table", *map(_TITLES.__getitem__, keys)], rows)


def run(settings: Settings) -> Report:
    datasets.require(datasets.FILES)
    arraystore.configure(threads=2)
    tables = [
        _table("Tables used in tuning", [*datasets.FILES, *corpus.TUNING], settings),
        _table("Tables kept out of tuning", [*corpus.HELD_OUT], settings),
    ]
    summary = "How many times faster than NumPy in RAM, or than DuckDB where it is named, with our own time."
    return Report(summary, tables, ["duckdb"] if "duckdb" in settings.peers else [])
