"""NumPy's functions on an array eight times the budget, beside Dask on zarr."""

import statistics
from typing import Any

import numpy as np

import arraystore
from tools.bench.measure import log, median_of, preload, timed
from tools.bench.report import Report, Table, format_seconds
from tools.bench.suites import Settings

# Both sides run the same text, unless a second is given for Dask. A full-size result is summed.
# `x` has 64 columns, `v` is 64 weights, and `k` is a label from 0 to 99 for each row. The last two are in memory.
_CALLS: dict[str, list[str | tuple[str, str]]] = {
    "reductions": [
        "np.nanmean(x, 0)",
        "np.nanstd(x, 0)",
        "np.prod(1 + x / 1000, 0)",
        "np.ptp(x, 0)",
        "np.count_nonzero(x, 0)",
        "np.average(x, 0, k)",
        "np.linalg.norm(x, axis=0)",
        "np.cov(x, rowvar=False)",
        "np.allclose(x, x + 1e-10)",
    ],
    "running": [
        "np.cumsum(x, 0).sum(0)",
        "np.cumsum(x, 1).sum(0)",
        "abs(np.diff(x, axis=0)).sum(0)",
        "np.lib.stride_tricks.sliding_window_view(x, 30, 0).mean(-1).sum(0)",
        "np.lib.stride_tricks.sliding_window_view(x, 30, 0).max(-1).sum(0)",
    ],
    "shapes": [
        "np.reshape(x, (-1, 32, 64)).mean(1).sum(0)",
        ("np.reshape(x, (-1, 16)).sum(0)", "x.ravel().reshape(-1, 16).sum(0)"),
        "np.ravel(x).sum()",
        "np.concatenate([x, x + 1]).mean(0)",
        "np.hstack([x, x]) @ np.tile(v, 2)",
        "np.stack([x, x]).var(1)",
        "np.flip(x).sum(0)",
        "np.roll(x, 1000, 0).sum(0)",
        "np.pad(x, 2).sum(0)",
        "np.pad(x, 2, 'edge').sum(0)",
        "np.tile(x, (1, 2)).sum(0)",
        "np.repeat(x, 2, 0).sum(0)",
        "np.take(x, np.flatnonzero(k < 50), 0).sum(0)",
        "np.triu(x, -100_000).sum(0)",
    ],
    "order": [
        "np.median(x, 0)",
        "np.median(x, 1)",
        "np.nanquantile(x, [0.25, 0.75], 1)",
        ("np.histogram(x, 100, (-5, 5))", "da.histogram(x, 100, (-5, 5))"),
        "np.bincount((abs(x) * 100).astype(int).ravel())",
        "np.digitize(x, np.sort(v)).sum()",
        "np.isin(x, v.round(2)).sum()",
        "np.unique(x)",
        "np.flatnonzero(x > 3)",
        ("np.sort(x, 1).sum(0)", "x.map_blocks(np.sort, 1).sum(0)"),
        ("np.sort(x, 0)[::1000]", "x.rechunk((-1, 1)).map_blocks(np.sort, 0)[::1000]"),
        ("x.groupby(k).mean()", "da.stack([x[k == each].mean(0) for each in range(100)])"),
    ],
    "products": [
        "np.einsum('ij,ij->i', x, x).sum()",
        "np.einsum('ij,ij->j', x, x)",
        "np.einsum('ij,ik->jk', x, x)",
        "np.tensordot(x.reshape(-1, 8, 8), v.reshape(8, 8))",
        "(x.reshape(-1, 64, 64) @ x.reshape(-1, 64, 64)).sum(0)",
        "(x.reshape(-1, 8, 8) @ v.reshape(8, 8)).sum(0)",
        ("np.vecdot(x, v)", "x @ v"),
        "np.vdot(x, x)",
    ],
}
PEERS = ("dask",)
WORKS = tuple(_CALLS)

_BYTES, _BUDGET, _COLUMNS = 1 << 30, 128 << 20, 64
_CHUNK_ROWS = 32768  # 16 MiB, so that two threads and their temporaries fit the same budget


def _value(call: str, names: dict[str, Any]) -> Any:
    found = eval(call, {"np": np, **names})
    found = found[0] if isinstance(found, tuple) else found
    return found.compute() if hasattr(found, "compute") else found


def _seconds(call: str, names: dict[str, Any]) -> tuple[float, Any]:
    results: list[Any] = []

    def run() -> float:
        seconds, found = timed(_value, call, names)
        results[:] = [found]
        return seconds

    return median_of(run, 3, 1.0), results[0]


def run(settings: Settings) -> Report:
    rng, rows = np.random.default_rng(0), max(int(_BYTES * settings.scale) // (8 * _COLUMNS * 64), 2) * 64
    table = rng.normal(size=(rows, _COLUMNS)).round(2)
    shared = {"v": rng.random(_COLUMNS), "k": rng.integers(100, size=rows)}
    ours, theirs = {"x": arraystore.save(settings.folder / "x.arr", table), **shared}, dict(shared)
    if settings.peers:
        import dask.array
        import zarr

        import tools.bench.peers.zarr  # noqa: F401  it turns the zarrs pipeline on

        stored = zarr.create_array(settings.folder / "x.zarr", data=table, chunks=(_CHUNK_ROWS, _COLUMNS))
        theirs |= {"x": dask.array.from_zarr(stored), "da": dask.array}
    del table
    preload(settings.folder)
    arraystore.configure(memory=_BUDGET)
    lines, ratios = [], []
    for call in (call for work in settings.works for call in _CALLS[work]):
        own, other = (call, call) if isinstance(call, str) else call
        log(f"functions: {own}")
        seconds, found = _seconds(own, ours)
        lines.append([f"`{own}`", format_seconds(seconds), "", ""])
        if settings.peers:
            beside, expected = _seconds(other, theirs)
            np.testing.assert_allclose(found, expected, 1e-7, 1e-7 * np.abs(expected).max(), err_msg=own)
            ratios.append(beside / seconds)
            lines[-1][2:] = format_seconds(beside), f"{ratios[-1]:.2f}x"
    if ratios:
        lines.append(["**Typical**", "", "", f"**{statistics.geometric_mean(ratios):.2f}x**"])
        lines.append(["**Worst**", "", "", f"**{min(ratios):.2f}x**"])
    summary = f"{rows:,} x {_COLUMNS} float64 with two decimals, and a budget of 128 MiB."
    header = ["Call", "arraystore", "Dask on zarr", "Faster by"]
    return Report(summary, [Table("Beside Dask", header, lines)], ["dask", "zarr"] if settings.peers else [])
