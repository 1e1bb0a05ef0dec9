"""What the statistics in the index save a filter and `max`, and what they cost."""

import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import arraystore
from arraystore.layouts.tiles import statistics_refs, tile_tables
from arraystore.runtime.limits import format_bytes
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ()
WORKS = ("filter", "extremes")

_KEPT, _TARGET = 0.004, 0.04
_Make = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]


class _Case(NamedTuple):
    name: str
    megabytes: int
    cols: int
    dtype: str
    make: _Make
    beside: bool = False  # whether the sorted key is a vector of its own, and not the first column


def _noise(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return rng.random(shape, np.float32) if shape[1] > 64 else rng.random(shape)


def _prices(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return rng.integers(0, 50_000, shape) / 100


def _codes(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return rng.integers(0, 5, shape, np.uint8)


_CASES = (
    _Case("Random", 128, 16, "float64", _noise),
    _Case("Random", 16, 16, "float64", _noise),
    _Case("Random", 256, 256, "float32", _noise),
    _Case("Decimals", 128, 16, "float64", _prices),
    _Case("Decimals", 32, 8, "float64", _prices),
    _Case("Five codes", 128, 32, "int64", _codes),
    _Case("Decimals, key beside", 128, 64, "float64", _prices, True),
)


def _cold(call: Callable[[], Any], expected: Any) -> int:
    """The bytes that a call reads from an empty pool."""
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    np.testing.assert_allclose(call(), expected, 1e-5)
    return arraystore.io_stats()["bytes_read"] - before


def _median(call: Callable[[], Any], repeat: int) -> str:
    return format_seconds(float(np.median(timeit.repeat(call, number=1, repeat=repeat))))


def _measured(settings: Settings, case: _Case) -> Iterator[tuple[str, list[str]]]:
    rows = max(int(case.megabytes * 1e6 * settings.scale) // case.cols // np.dtype(case.dtype).itemsize, 1000)
    table, key = case.make(np.random.default_rng(0), (rows, case.cols)).astype(case.dtype), np.arange(rows)
    if not case.beside:
        table[:, 0] = key
    name = f"{case.name}, {rows:,} x {case.cols} {case.dtype}"
    with arraystore.Store(settings.folder / f"{_CASES.index(case)}.arr", "a") as store:
        x, t = store.save("x", table), store.save("t", key) if case.beside else None
        stored, kept = x.stats().stored_bytes, max(int(rows * _KEPT), 1)
        edge = rows // 2 // x.tile[0] * x.tile[0] or rows // 2
        low, high = edge - kept // 2, edge - kept // 2 + kept

        def filtered(values: Any, own: Any) -> Any:
            own = values[:, 0] if own is None else own
            return values[(own >= low) & (own < high)]

        def lazy() -> Any:
            return filtered(x.lazy(), None if t is None else t.lazy())

        if "filter" in settings.works:
            wanted = table[low:high]
            shares = [
                _cold(lambda: lazy().compute(), wanted) / stored,
                _cold(lambda: lazy().sum(0).compute(), wanted.sum(0, np.float64)) / stored,
            ]
            times = [
                _median(lambda: lazy().sum(0).compute(), 15),
                _median(lambda: filtered(table, key if case.beside else None).sum(0), 5),
            ]
            read = [f"{share:.2%}" for share in shares]
            yield "filter", [name, format_bytes(stored), *read, verdict(max(shares) <= _TARGET), *times]
        if "extremes" in settings.works:
            snapshot = x.lazy()._source().snapshots[0]
            tables = tile_tables(snapshot.layers(snapshot.schema.domain.selection())) or []
            own = sum(int(statistics_refs(each)["length"].sum()) for each in tables)
            shares = [own, _cold(x.max, table.max()), _cold(lambda: x.min(0), table.min(0))]
            yield "extremes", [name, *(f"{nbytes / stored:.3%}" for nbytes in shares)]


def run(settings: Settings) -> Report:
    found = [row for case in _CASES for row in _measured(settings, case)]
    filters, extremes = ([cells for own, cells in found if own == work] for work in WORKS)
    header = [
        "Table",
        "Stored",
        "Read for the rows",
        "For `sum(0)`",
        "4% or less",
        "`sum(0)`, cached",
        "NumPy",
    ]
    return Report(
        "Reads are from an empty pool, and are shares of the table's stored bytes.",
        [
            Table("A filter that keeps 0.4% of the rows, across two tiles", header, filters),
            Table("Extremes", ["Table", "Statistics", "Read for `max()`", "For `min(0)`"], extremes),
        ],
    )
