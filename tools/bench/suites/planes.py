"""Bit planes: the bytes that each precision reads, and products beside plain float32."""

import math
from pathlib import Path

import numpy as np

import arraystore
from arraystore.runtime.counters import totals
from arraystore.runtime.limits import format_bytes
from arraystore.storage import caches
from tools.bench.measure import evict, log, median_of, require_equal, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ()
WORKS = ("narrow", "wide")

COLUMNS = {"narrow": 54, "wide": 784}
RAW_BYTES = 1 << 30
PRECISIONS = (1, 2, 4, 8, 16, 32)
BYTES_TARGET, SPEED_TARGET, SPEED_BITS = 1.1, 4, 4

_CHECKED_ROWS = 20_000


def _measure(path: Path, bits: int | None, data: np.ndarray) -> tuple[int, float, float, float]:
    """The bytes and seconds of a cold `x @ v`, and the seconds of both products once warm."""
    rng = np.random.default_rng(1)
    u, v = rng.standard_normal(len(data), np.float32), rng.standard_normal(data.shape[1], np.float32)
    read = 0

    def opened() -> arraystore.Array:
        return arraystore.open(path).at_precision(bits) if bits else arraystore.open(path)

    def cold() -> float:
        nonlocal read
        caches.clear_cache()
        evict(path)
        before = totals["bytes_read"]
        with opened() as x:
            seconds = timed(lambda: x @ v)[0]
        read = totals["bytes_read"] - before
        return seconds

    seconds = median_of(cold, 5, 10)
    with opened() as x:
        some = x[:_CHECKED_ROWS]
        bound = np.ptp(data) * 2.0 ** -(bits + 1) + 1e-4 if bits else 0
        require_equal(np.abs(some - data[:_CHECKED_ROWS]).max() <= bound, True, "a read")
        require_equal(np.allclose((x @ v)[: len(some)], some @ v, atol=1e-2), True, "x @ v")
        first = np.where(np.arange(len(u)) < len(some), u, 0)
        require_equal(np.allclose(first @ x, first[: len(some)] @ some, atol=1e-1), True, "u @ x")
        right = median_of(lambda: timed(lambda: x @ v)[0], 5, 2)
        left = median_of(lambda: timed(lambda: u @ x)[0], 5, 2)
    return read, seconds, right, left


def _table(settings: Settings, columns: int) -> Table:
    count = max(math.ceil(RAW_BYTES * settings.scale / (4 * columns)), 100)
    data = np.random.default_rng(0).standard_normal((count, columns), np.float32)
    plain, woven = settings.folder / f"plain-{columns}.arr", settings.folder / f"planes-{columns}.arr"
    arraystore.save(plain, data, encoding="plain", codec=None).close()
    arraystore.save(woven, data, encoding="bitplanes", codec=None).close()
    read, base, *warm = _measure(plain, None, data)
    rows = [
        [
            "plain float32",
            format_bytes(read),
            "",
            format_seconds(base),
            "",
            *map(format_seconds, warm),
            "",
            "",
        ]
    ]
    for bits in (*PRECISIONS, None):
        read, cold, *warm = _measure(woven, bits, data)
        share, gain = read / (data.nbytes * (bits or 32) / 32), base / cold
        target, met = f"bytes {BYTES_TARGET}x", share <= BYTES_TARGET
        if bits == SPEED_BITS:
            target, met = f"{target}, cold {SPEED_TARGET}x", met and gain >= SPEED_TARGET
        figures = [format_bytes(read), f"{share:.3f}x", format_seconds(cold), f"{gain:.1f}x"]
        judged = [target, verdict(met)] if bits else ["", ""]
        rows.append([f"planes, {bits or 'exact'}", *figures, *map(format_seconds, warm), *judged])
    header = ["Stored as, bits", "Read", "Over bits/32 of float32", "Cold `x @ v`", "Faster by"]
    return Table(f"{count:,} x {columns}", [*header, "Warm `x @ v`", "Warm `u @ x`", "Target", "Met"], rows)


def run(settings: Settings) -> Report:
    tables = []
    for name in settings.works:
        log(f"planes: {name}")
        tables.append(_table(settings, COLUMNS[name]))
    summary = "Normal float32 values, with no codec. A cold product starts with an empty pool and page cache."
    return Report(summary, tables, settings.peers)
