"""Stores of thousands of arrays: opening one, committing to one, and saving and loading all beside safetensors."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import arraystore
from tools.bench.measure import files_under, require_equal, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("safetensors",)
WORKS = ("among", "tensors")

_FEW, _MANY, _TENSORS = 30, 3000, 2000
_SHAPES = (256,), (64, 64), (128, 128)
_OPENINGS, _COMMITS, _TURNS = 101, 21, 5

Tensors = dict[str, np.ndarray]
Side = tuple[Callable[[Path, Tensors], None], Callable[[Path], Tensors]]


def _tensors(count: int, shape: tuple[int, ...]) -> Tensors:
    rng = np.random.default_rng(0)
    return {f"layers.{i}.weight": rng.standard_normal(shape, np.float32) for i in range(count)}


def _save(path: Path, tensors: Tensors) -> None:
    with arraystore.Store(path, "a") as store, store.transaction():
        for name, values in tensors.items():
            store.save(name, values)


def _load(path: Path) -> Tensors:
    with arraystore.Store(path) as store:
        return {name: store[name][...] for name in store}


def _update(path: Path, tensors: Tensors) -> None:
    with arraystore.Store(path, "a") as store:
        store.update(tensors)


def _to_dict(path: Path) -> Tensors:
    with arraystore.Store(path) as store:
        return store.to_dict()


def _save_peer(path: Path, tensors: Tensors) -> None:
    from safetensors.numpy import save_file

    path.mkdir()
    save_file(tensors, path / "tensors")
    for each in path / "tensors", path:
        os.fsync(descriptor := os.open(each, os.O_RDONLY))
        os.close(descriptor)


def _load_peer(path: Path) -> Tensors:
    from safetensors.numpy import load_file

    return dict(load_file(path / "tensors"))


IN_BULK: Side = _update, _to_dict
PEER: Side = _save_peer, _load_peer


def _among(path: Path, count: int) -> tuple[float, float]:
    """The seconds to open one array and read a cell, and the bytes of a commit of one cell."""
    _save(path, tensors := _tensors(count, (100,)))
    rng, seconds = np.random.default_rng(1), []
    for name in rng.choice(list(tensors), _OPENINGS).tolist():
        arraystore.clear_cache()
        took, cell = timed(lambda own: arraystore.open(path, name=own)[7], name)
        require_equal(cell, tensors[name][7], name)
        seconds.append(took)
    before = sum(file.stat().st_size for file in files_under(path))
    for name in rng.choice(list(tensors), _COMMITS, replace=False).tolist():
        arraystore.open(path, "r+", name=name)[7] = -1
        require_equal(arraystore.open(path, name=name)[7], np.float32(-1), name)
    return float(np.median(seconds)), (
        sum(file.stat().st_size for file in files_under(path)) - before
    ) / _COMMITS


def round_trip(
    path: Path, tensors: Tensors, save: Callable[[Path, Tensors], None], load: Callable[[Path], Tensors]
) -> tuple[float, float]:
    saving, _ = timed(save, path, tensors)
    arraystore.clear_cache()
    loading, found = timed(load, path)
    for name, values in tensors.items():
        require_equal(found[name], values, name)
    shutil.rmtree(path)
    return saving, loading


def _tensor_rows(settings: Settings, count: int) -> Iterator[list[str]]:
    sides = [(_save, _load), IN_BULK, *[PEER] * ("safetensors" in settings.peers)]
    for shape in _SHAPES:
        tensors, path = _tensors(count, shape), settings.folder / "tensors"
        turns = [[round_trip(path, tensors, *side) for side in sides] for _ in range(_TURNS)]
        for work, (loop, bulk, *peer) in zip(("Save", "Load"), np.median(turns, axis=0).T, strict=True):
            for way, ours in ("a loop", loop), ("at once", bulk):
                beside = (
                    [format_seconds(peer[0]), f"{ours / peer[0]:.1f}", verdict(ours <= 5 * peer[0])]
                    if peer
                    else [""] * 3
                )
                yield [f"{work}, {' x '.join(map(str, shape))}, {way}", format_seconds(ours), *beside]


def run(settings: Settings) -> Report:
    tables = []
    if "among" in settings.works:
        many = max(int(_MANY * settings.scale), _FEW + 1)
        (open_few, bytes_few), (open_many, bytes_many) = (
            _among(settings.folder / str(n), n) for n in (_FEW, many)
        )
        slower, larger = open_many / open_few, bytes_many / bytes_few
        rows = [
            [
                "Open it and read a cell",
                *map(format_seconds, (open_few, open_many)),
                f"{slower:.1f}",
                "2.5",
                verdict(slower <= 2.5),
            ],
            [
                "Bytes of a one-cell commit",
                f"{bytes_few:,.0f}",
                f"{bytes_many:,.0f}",
                f"{larger:.1f}",
                "4",
                verdict(larger <= 4),
            ],
        ]
        header = ["Work", f"Among {_FEW}", f"Among {many:,}", "Ratio", "At most", "Met"]
        tables.append(Table("One array among others", header, rows))
    if "tensors" in settings.works:
        count = max(int(_TENSORS * settings.scale), _FEW)
        header = ["Work", "arraystore", "safetensors", "Ratio", "5 or less"]
        tables.append(Table(f"{count:,} float32 tensors", header, list(_tensor_rows(settings, count))))
    return Report(
        "Times are medians, from an empty pool and a warm file cache. Saving includes the syncs.", tables
    )
