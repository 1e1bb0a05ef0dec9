"""Shuffled windows of a token stream, and shuffled images, beside a memory map and h5py."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

import arraystore
from tools.bench.measure import median_of, preload, require_equal, timed
from tools.bench.report import Report, Table, format_seconds
from tools.bench.suites import Settings

PEERS = ()
WORKS = ("tokens", "images")
_WINDOW, _BATCH = 1024, 64


def _each(epoch: Callable[[], Iterable[Any]]) -> float:
    """Seconds for a sample, after one epoch to warm up."""
    count = sum(map(len, epoch()))
    return median_of(lambda: timed(lambda: sum(map(len, epoch())))[0], 3, 5.0) / count


def _row(work: str, loader: arraystore.Loader, peer: str, theirs: Callable[[], Iterable[Any]]) -> list[str]:
    ours, other = _each(loader.__iter__), _each(theirs)
    return [work, format_seconds(ours), peer, format_seconds(other), f"{other / ours:.2f}x"]


def _order(count: int) -> list[np.ndarray]:
    return list(arraystore.Loader(np.arange(count), batch_size=_BATCH, shuffle=True, seed=0))


def _tokens(settings: Settings) -> list[list[str]]:
    import h5py

    count = max(int(131_072 * settings.scale), 8192)
    tokens = np.minimum(np.random.default_rng(0).zipf(1.2, count * _WINDOW), 50_256).astype("uint16")
    x, order = arraystore.save(settings.folder / "tokens.arr", tokens), _order(count)
    np.save(settings.folder / "tokens.npy", tokens)
    mapped = np.load(settings.folder / "tokens.npy", mmap_mode="r")

    def sliced(source: Any) -> Iterable[np.ndarray]:
        return (np.stack([source[i : i + _WINDOW] for i in (rows * _WINDOW).tolist()]) for rows in order)

    make = partial(arraystore.Loader, x, window=_WINDOW, batch_size=_BATCH, seed=0)
    require_equal(next(iter(make(shuffle=True))), next(iter(sliced(mapped))), "the first batch")
    arraystore.configure(memory=4 * tokens.nbytes)
    rows = [
        _row("Windows, in the pool", make(shuffle=True), "Slices of a memory map", partial(sliced, mapped))
    ]
    arraystore.configure(memory=tokens.nbytes // 8)
    with h5py.File(settings.folder / "tokens.h5", "w") as file:
        theirs = partial(sliced, file.create_dataset("tokens", data=tokens))
        preload(settings.folder)
        rows.append(_row("Windows, 8 times the budget", make(shuffle=True), "h5py, contiguous", theirs))
        rows.append(
            _row('The same with `shuffle="block"`', make(shuffle="block"), "h5py, contiguous", theirs)
        )
    return rows


def _images(settings: Settings) -> list[list[str]]:
    images = np.random.default_rng(0).integers(
        256, size=(max(int(20_000 * settings.scale), 200), 3, 64, 64), dtype="uint8"
    )
    x, order = arraystore.save(settings.folder / "images.arr", images), _order(len(images))
    np.save(settings.folder / "images.npy", images)
    mapped = np.load(settings.folder / "images.npy", mmap_mode="r")
    arraystore.configure(memory=max(4 * images.nbytes, 64 << 20))
    loader = arraystore.Loader(x, batch_size=_BATCH, shuffle=True, seed=0)
    require_equal(next(iter(loader)), images[order[0]], "the first batch")
    return [
        _row(
            "3 x 64 x 64 images, in the pool",
            loader,
            "A memory map, by batches",
            lambda: map(mapped.__getitem__, order),
        )
    ]


def run(settings: Settings) -> Report:
    works = {"tokens": _tokens, "images": _images}
    rows = [row for work in settings.works for row in works[work](settings)]
    return Report(
        f"Batches of {_BATCH}. A window is {_WINDOW:,} Zipf-distributed uint16 tokens. The files are cached.",
        [Table("Time for a sample, shuffled", ["Work", "Ours", "Peer", "Theirs", "Speed"], rows)],
        ["h5py"],
    )
