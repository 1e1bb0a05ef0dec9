"""Text arrays beside zarr and h5py, and ragged arrays beside Arrow."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import arraystore
from arraystore.runtime.limits import format_bytes
from tools.bench.measure import files_under, log, require_equal, sample, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("zarr", "h5py", "pyarrow")
WORKS = ("texts", "sequences")

TEXTS, TOKENS, BATCH = 1_000_000, 20_000_000, 256
TEXT_TARGET, SEQUENCE_TARGET = 5, 0.5
MEAN_LENGTHS = (20, 100, 500)

Read = Callable[[np.ndarray], Any]


def _texts(count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(rng.choice(letters, n)) for n in rng.integers(3, 10, 5000)], "T")
    skewed, even = words[rng.zipf(1.3, (3, count)) % len(words)], rng.choice(words, (3, count))
    return {
        "Serial ids": np.strings.add("cell_", np.arange(count).astype("T")),
        "Random ids": np.strings.add("user-", rng.integers(10**9, size=count).astype("T")),
        "One of 5,000 words": even[0],
        "Three words, by Zipf's law": skewed[0] + " " + skewed[1] + " " + skewed[2],
        "Three words, all as likely": even[0] + " " + even[1] + " " + even[2],
    }


def _seconds(read: Read, count: int) -> float:
    """The median for sorted distinct rows, which h5py needs, once a pass has filled the caches."""
    rng = np.random.default_rng(1)
    keys = [np.sort(rng.choice(count, min(BATCH, count), replace=False)) for _ in range(400)]
    sample(lambda key: timed(read, key)[0], keys[:200], 1)
    return statistics.median(sample(lambda key: timed(read, key)[0], keys[200:], 2))


def _ours(path: Path, texts: np.ndarray) -> Read:
    arraystore.save(path, texts).close()
    return arraystore.open(path).__getitem__


def _zarr(path: Path, texts: np.ndarray) -> Read:
    import zarr

    zarr.create_array(path, shape=texts.shape, dtype=str)[:] = texts
    return zarr.open_array(path, mode="r").oindex.__getitem__


def _h5py(path: Path, texts: np.ndarray) -> Read:
    import h5py

    path.mkdir()
    with h5py.File(path / "texts.h5", "w") as file:  # no filter reaches the bytes of variable-length strings
        file.create_dataset("texts", data=texts.astype(object), dtype=h5py.string_dtype())
    read: Read = h5py.File(path / "texts.h5")["texts"].asstr().__getitem__
    return read


def _text_table(settings: Settings) -> Table:
    stores = {"arraystore": _ours} | {
        p: f for p, f in (("zarr", _zarr), ("h5py", _h5py)) if p in settings.peers
    }
    count, rows = max(int(TEXTS * settings.scale), 2 * BATCH), []
    for number, (kind, texts) in enumerate(_texts(count).items()):
        log(f"texts: {kind}")
        sizes, times = [], []
        for name, write in stores.items():
            read, key = (
                write(path := settings.folder / f"{name}-{number}", texts),
                np.arange(0, count, count // BATCH),
            )
            require_equal(np.asarray(read(key), "T"), texts[key], name)
            sizes.append(sum(file.stat().st_size for file in files_under(path)))
            times.append(_seconds(read, count))
        gain = min(times[1:], default=np.nan) / times[0]
        met = gain >= TEXT_TARGET and sizes[0] < min(sizes[1:])
        rows.append(
            [kind, *map(format_bytes, sizes), *map(format_seconds, times), f"{gain:.1f}x", verdict(met)]
        )
    header = [
        "Texts",
        *(f"{name}: {what}" for what in ("size", "read") for name in stores),
        "Faster by",
        "Met",
    ]
    note = f"The target is to be the smallest, and {TEXT_TARGET}x the faster peer."
    return Table(f"{count:,} short texts", header, rows, note)


def _sequence_table(settings: Settings) -> Table:
    import pyarrow as pa

    rows, rng = [], np.random.default_rng(0)
    for mean in MEAN_LENGTHS:
        log(f"texts: sequences of {mean}")
        count = max(int(TOKENS * settings.scale) // mean, 2 * BATCH)
        offsets = np.append(0, rng.integers(1, 2 * mean, count).cumsum())
        tokens = (rng.zipf(1.2, offsets[-1]) % 50_000).astype(np.int32)
        lists, key = pa.LargeListArray.from_arrays(offsets, tokens), rng.integers(count, size=BATCH)
        x = arraystore.save(settings.folder / f"ragged-{mean}", np.split(tokens, offsets[1:-1]), ragged=True)
        require_equal(np.concatenate(x[key]), lists.take(key).flatten(), "a batch")
        ours, theirs = _seconds(x.__getitem__, count), _seconds(partial(pa.Array.take, lists), count)
        figures = format_seconds(ours), format_seconds(theirs), f"{theirs / ours:.2f}x"
        rows.append([str(mean), *figures, f"{SEQUENCE_TARGET}x", verdict(theirs / ours >= SEQUENCE_TARGET)])
    header = ["Mean length", "arraystore", "Arrow's `take`", "Speed over Arrow's", "Target", "Met"]
    return Table(
        "Sequences of int32 tokens", header, rows, "Arrow gives one array, and arraystore a list of them."
    )


def run(settings: Settings) -> Report:
    tables = [_text_table(settings)] if "texts" in settings.works else []
    if "sequences" in settings.works and "pyarrow" in settings.peers:
        tables.append(_sequence_table(settings))
    summary = f"Default settings. A read is of {BATCH} random rows, with warm caches."
    return Report(summary, tables, settings.peers)
