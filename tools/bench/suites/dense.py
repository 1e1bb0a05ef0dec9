"""Dense arrays that no column encoding suits: real floats, half floats, images and volumes."""

import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import arraystore
from arraystore import ops
from tools.bench.measure import preload
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("zarr",)
WORKS = ("floats", "topk", "volume", "slices", "matmul")

_Call = Callable[[], Any]
_NUMPY = "NumPy in RAM"


def _median(call: _Call, before: _Call, turns: int) -> float:
    time.sleep(0.2)  # BLAS's threads spin for a while after a call, and would slow whatever comes next
    return float(np.median(timeit.repeat(call, before, number=1, repeat=turns)))


def _row(
    work: str,
    ours: _Call,
    beside: str,
    theirs: _Call,
    target: float,
    *,
    before: _Call = lambda: None,
    turns: int = 11,
) -> list[str]:
    """The two calls must agree. `before` runs ahead of each turn, off the clock."""
    expected = theirs()
    slack = 1e-3 * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    if not np.abs(ours()[...] - expected).max() <= slack:
        raise AssertionError(f"{work} differs from {beside}")
    own, other = (_median(call, before, turns) for call in (ours, theirs))
    times = format_seconds(own), beside, format_seconds(other)
    return [work, *times, f"{other / own:.2f}x", f"{target}x", verdict(other >= target * own)]


def _random_table(settings: Settings) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((max(int(250_000 * settings.scale), 100), 256), "float32")


def _floats(settings: Settings) -> Iterator[list[str]]:
    table = _random_table(settings)
    x, v, many = arraystore.save(settings.folder / "floats.arr", table), table[0], table[:32].T.copy()
    calls: list[tuple[str, Callable[[Any], Any], float]] = [
        ("`x @ v`", lambda x: x @ v, 0.85),
        ("`x @ v`, 32 vectors", lambda x: x @ many, 0.85),
        ("`var(0)`", lambda x: x.var(0), 4),
        ("`max(0)`", lambda x: x.max(0), 0.9),
    ]
    for name, call, target in calls:
        yield _row(f"Floats: {name}", partial(call, x), _NUMPY, partial(call, table), target)


def _topk(settings: Settings) -> Iterator[list[str]]:
    table = _random_table(settings).astype("float16")
    query = table[0].astype("float32")
    half, full = (
        arraystore.save(settings.folder / f"{dtype}.arr", table, dtype=dtype)
        for dtype in ("float16", "float32")
    )
    ours, theirs = (lambda x=x: ops.topk(x, query, 10).indices for x in (half, full))
    np.testing.assert_array_equal(ours(), np.argsort(-(table.astype("float32") @ query))[:10])
    yield _row("Floats: top 10 on float16", ours, "Our float32", theirs, 1.3)


def _scan(settings: Settings) -> np.ndarray:
    """Smooth shapes under noise, in 12 bits, as a scanner gives."""
    shape = [max(int(side * settings.scale ** (1 / 3)), 80) for side in (320, 448, 448)]
    z, y, x = (np.sin(axis / 23, dtype="float32") for axis in np.indices(shape, sparse=True))
    return (2000 + 1500 * z * y * x).astype("uint16") + np.random.default_rng(0).integers(
        0, 64, shape, "uint16"
    )


def _volume(settings: Settings) -> Iterator[list[str]]:
    volume = _scan(settings)
    x = arraystore.save(settings.folder / "volume.arr", volume)
    for axis in range(3):
        yield _row(f"Volume: `max({axis})`", partial(x.max, axis), _NUMPY, partial(volume.max, axis), 0.7)


def _slices(settings: Settings) -> Iterator[list[str]]:
    import zarr

    volume, whole = _scan(settings), slice(None)
    x = arraystore.save(settings.folder / "slices.arr", volume)
    with zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"}):
        peer = zarr.create_array(str(settings.folder / "slices.zarr"), data=volume)
        preload(settings.folder)
        keys = {f"a slice on axis {a}": (*[whole] * a, side // 2) for a, side in enumerate(volume.shape)}
        keys["a 64-cube"] = tuple(slice(side // 5, side // 5 + 64) for side in volume.shape)
        for name, key in keys.items():
            ours, theirs = partial(x.__getitem__, key), partial(peer.__getitem__, key)
            yield _row(f"Volume: {name}", ours, "zarr", theirs, 1.5, before=arraystore.clear_cache)


def _matmul(settings: Settings) -> Iterator[list[str]]:
    side = max(int(4096 * settings.scale**0.5), 64)
    a, b = np.random.default_rng(0).standard_normal((2, side, side), "float32")
    x, y = (arraystore.save(settings.folder / f"{name}.arr", each) for name, each in (("a", a), ("b", b)))
    arraystore.configure(memory=max(a.nbytes // 4, 16 << 20))
    ours = partial(ops.matmul, x, y, out=settings.folder / "product.arr", overwrite=True)
    work = f"`matmul` into a store, float32, {side:,} square, each operand four times the budget"
    yield _row(work, ours, _NUMPY, lambda: a @ b, 0.7, before=arraystore.clear_cache, turns=3)


def run(settings: Settings) -> Report:
    works = dict(zip(WORKS, (_floats, _topk, _volume, _slices, _matmul), strict=True))
    chosen = [work for work in settings.works if settings.peers or work != "slices"]
    rows = [row for work in chosen for row in works[work](settings)]
    table = Table(
        "Dense arrays", ["Work", "arraystore", "Beside", "Its time", "Ratio", "Target", "Met"], rows
    )
    return Report("Times are medians of 11 turns, and of 3 for `matmul`.", [table], list(settings.peers))
