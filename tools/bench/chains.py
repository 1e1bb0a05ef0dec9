"""Timing `x.T @ (x @ v)`: ours, NumPy's in RAM, and that of the other stores."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from tools.bench.measure import log, median_of, preload, timed
from tools.bench.peers import load_systems
from tools.bench.peers.system import THREADS, System
from tools.bench.works import Timing, Trial

LOOPED = ("blosc2", "zarr", "h5py", "tensorstore")

Call = Callable[[], Any]

_REPEATS = 15
_ALLOWANCE = 0.7
_SETTLE = 0.15  # seconds for which idle BLAS threads keep spinning, on cores that the next system needs
_LOOPS = ((4, 1), (16, 1), (16, THREADS))  # chunks in a band, and BLAS threads
_DASK_CHUNKS = 16


def require_close(result: Any, expected: Any, what: str) -> None:
    """To within rounding of the largest entry. NaN must be matched by NaN."""
    tolerance = 1e-3 if np.asarray(result).dtype == np.float32 else 1e-9
    if np.shape(result) != np.shape(expected) or not np.allclose(
        result, expected, rtol=0, atol=tolerance * np.nanmax(np.abs(expected)), equal_nan=True
    ):
        raise AssertionError(f"{what} differs from NumPy's")


def _checked_seconds(call: Call, expected: Any) -> float:
    seconds, result = timed(call)
    require_close(result, expected, "x.T @ (x @ v)")
    return seconds


def fastest(calls: dict[str, Call], expected: Any) -> Timing:
    """Run each call once, which also fills any cache, and then time the fastest."""
    time.sleep(_SETTLE)
    best = min(calls, key=lambda name: _checked_seconds(calls[name], expected))
    return Timing(median_of(partial(_checked_seconds, calls[best], expected), _REPEATS, _ALLOWANCE), best)


def _loop(system: System, rows: int, step: int, v: np.ndarray) -> np.ndarray:
    total = np.zeros(len(v))
    for start in range(0, rows, step):
        band = system.read_slice(start, min(start + step, rows))
        total += band.T @ (band @ v)
    return total.astype(v.dtype)


def _time_loops(system: System, data: np.ndarray, v: np.ndarray, expected: np.ndarray) -> Timing:
    def run(chunks: int, threads: int, repeats: int = 1) -> float:
        call = partial(_loop, system, len(data), chunks * system.chunk_shape(data)[0], v)
        time.sleep(_SETTLE)
        with threadpool_limits(threads, "blas"):  # off the clock: it takes milliseconds
            return median_of(partial(_checked_seconds, call, expected), repeats, _ALLOWANCE)

    chunks, threads = min(_LOOPS, key=lambda loop: run(*loop))
    name = f"bands of {chunks} chunks, BLAS on {threads} of {THREADS} cores"
    return Timing(run(chunks, threads, _REPEATS), name)


def _time_dask(matrix: Any, v: np.ndarray, expected: np.ndarray) -> Timing:
    import dask.array as da

    x = da.from_zarr(matrix, chunks=(_DASK_CHUNKS * matrix.chunks[0], -1))
    fused = x.map_blocks(lambda band: (band.T @ (band @ v))[None], chunks=(1, len(v)), dtype=v.dtype)
    graphs = {"as written": x.T @ (x @ v), "map_blocks": fused.sum(axis=0)}
    calls: dict[str, Call] = {
        name: partial(graph.compute, scheduler="threads", num_workers=THREADS)
        for name, graph in graphs.items()
    }
    with threadpool_limits(1, "blas"):
        return fastest(calls, expected)


def time_stores(
    peers: Sequence[str],
    folder: Path,
    data: np.ndarray,
    v: np.ndarray,
    expected: np.ndarray,
    cache_bytes: int,
) -> Iterator[tuple[str, Timing]]:
    """Each with its large chunks, which suit a scan, and with its files in the page cache."""
    for peer in LOOPED:
        with_dask = peer == "zarr" and "dask" in peers
        if peer not in peers and not with_dask:
            continue
        system = load_systems(peer)[0]
        log(f"  {system.name}")
        trial = Trial(system, folder, data, cache_bytes)
        trial.write_once()
        preload(folder)
        with trial.opened():
            if peer in peers:
                yield system.name, _time_loops(system, data, v, expected)
            if with_dask:
                yield "Dask on zarr", _time_dask(system.matrix, v, expected)
