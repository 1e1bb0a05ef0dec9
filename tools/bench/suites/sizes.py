"""Bytes on disk beside other formats, and what coding the exponents of real floats costs."""

import os
import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import arraystore
from tools.bench import corpus, datasets
from tools.bench.measure import evict, files_under, log, preload, require_equal, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("parquet", "blosc2", "pcodec", "vortex", "zarr")
WORKS = ("tuning", "held-out", "floats", "decoding")

THREADS = 2
_TRIAL_BYTES = 6 << 20  # of a table, on which a peer's settings are chosen
_TYPICAL, _WORST = 1.05, 0.9


def _bytes_under(path: Path) -> int:
    return sum(file.stat().st_size for file in files_under(path))


def _arrow(table: np.ndarray) -> Any:
    import pyarrow as pa

    return pa.table({str(i): column for i, column in enumerate(np.ascontiguousarray(table.T))})


def _parquet(table: np.ndarray, folder: Path) -> int:
    """Each column takes the best of a dictionary, split bytes and plain values."""
    from pyarrow import parquet

    file = folder / "x.parquet"

    def write(columns: Any, dictionary: object, split: object) -> list[int]:
        options = {
            "use_dictionary": dictionary,
            "use_byte_stream_split": split,
            "row_group_size": len(columns),
        }
        parquet.write_table(
            columns, file, compression="zstd", compression_level=9, store_schema=False, **options
        )
        group = parquet.read_metadata(file).row_group(0)
        return [group.column(i).total_compressed_size for i in range(group.num_columns)]

    trial = _arrow(table[: max(_TRIAL_BYTES // table[0].nbytes, 10_000)])
    best = np.argmin(
        [write(trial, True, False), write(trial, False, True), write(trial, False, False)], axis=0
    )
    write(_arrow(table), *([str(i) for i in np.flatnonzero(best == way)] for way in (0, 1)))
    return file.stat().st_size


def _blosc2(table: np.ndarray, folder: Path) -> int:
    """The best of rows or columns first, with each shuffle."""
    import blosc2

    def size(part: np.ndarray, order: Any, shuffle: object) -> int:
        cparams = blosc2.CParams(codec=blosc2.Codec.ZSTD, clevel=5, filters=[shuffle], nthreads=THREADS)
        cells = part.ravel(order)
        chunk, block = min(len(cells), 1 << 20), min(len(cells), 1 << 17)
        return int(blosc2.asarray(cells, chunks=(chunk,), blocks=(block,), cparams=cparams).schunk.cbytes)

    ways = product("CF", (blosc2.Filter.NOFILTER, blosc2.Filter.SHUFFLE, blosc2.Filter.BITSHUFFLE))
    trial = table[: _TRIAL_BYTES // table[0].nbytes]
    return size(table, *min(ways, key=lambda way: size(trial, *way)))


def _pcodec(table: np.ndarray, folder: Path) -> int:
    from pcodec import ChunkConfig, standalone

    return sum(
        len(standalone.simple_compress(column, ChunkConfig())) for column in np.ascontiguousarray(table.T)
    )


def _vortex(table: np.ndarray, folder: Path) -> int:
    import vortex

    file = folder / "x.vortex"
    vortex.io.VortexWriteOptions.compact().write(_arrow(table), str(file))
    return file.stat().st_size


_FORMATS = {
    "parquet": ("Parquet", _parquet),
    "blosc2": ("Blosc2", _blosc2),
    "pcodec": ("pcodec", _pcodec),
    "vortex": ("Vortex", _vortex),
}


def _tables(title: str, names: Sequence[str], settings: Settings) -> Table:
    peers = [peer for peer in settings.peers if peer in _FORMATS]
    rivals = [i for i, peer in enumerate(peers) if peer in ("parquet", "blosc2")]
    rows, ratios = [], []
    for name in names:
        log(f"sizes: {name}")
        table = corpus.load(name)
        table = table[: max(int(len(table) * settings.scale), 100)]
        path = settings.folder / f"{name}.arr"
        with arraystore.save(path, table) as x:
            arraystore.clear_cache()
            require_equal(x[:].view("u8"), table.view("u8"), name)
        ours = _bytes_under(path)
        theirs = [_FORMATS[peer][1](table, settings.folder) / ours for peer in peers]
        ratios.append(theirs + ([min(theirs[i] for i in rivals)] if rivals else []))
        rows.append([name, f"{ours:,}", f"{table.nbytes / ours:.1f}x", *(f"{r:.2f}x" for r in ratios[-1])])
    typical, worst = np.exp(np.log(ratios).mean(axis=0)), np.min(ratios, axis=0)
    for label, figures in ("Typical", typical), ("Worst", worst):
        rows.append([f"**{label}**", "", "", *(f"{ratio:.2f}x" for ratio in figures)])
    header = ["Table", "Our bytes", "Raw", *(_FORMATS[peer][0] for peer in peers)]
    if not rivals:
        return Table(title, header, rows)
    met = verdict(typical[-1] >= _TYPICAL and worst[-1] >= _WORST)
    note = f"The target for the last column is {_TYPICAL}x typical and {_WORST}x worst. Met: {met}."
    return Table(title, [*header, "The smaller of Parquet and Blosc2"], rows, note)


def _savers(peers: Sequence[str]) -> Iterator[tuple[str, Callable[[Path, np.ndarray], object]]]:
    def chunks(data: np.ndarray) -> tuple[int, int]:
        return min(len(data), 4096), data.shape[1]

    if "blosc2" in peers:
        import blosc2

        def save_blosc2(codec: str, level: int, shuffle: str, path: Path, data: np.ndarray) -> None:
            filters = [blosc2.Filter[shuffle.upper()]]
            cparams = blosc2.CParams(
                codec=blosc2.Codec[codec.upper()], clevel=level, filters=filters, nthreads=THREADS
            )
            blosc2.asarray(data, urlpath=str(path), chunks=chunks(data), cparams=cparams)

        for way in ("lz4", 5, "shuffle"), ("lz4", 5, "bitshuffle"), ("zstd", 1, "shuffle"):
            yield "Blosc2, {} {}, {}".format(*way), partial(save_blosc2, *way)
    if "zarr" in peers:
        import zarr

        import tools.bench.peers.zarr  # noqa: F401  it turns the zarrs pipeline on

        def save_zarr(compressors: Any, path: Path, data: np.ndarray) -> None:
            options: Any = {
                "chunks": chunks(data),
                "compressors": compressors,
                "config": {"write_empty_chunks": True},
            }
            zarr.create_array(path, shape=data.shape, dtype=data.dtype, **options)[...] = data

        yield "zarr, no codec", partial(save_zarr, None)
        yield "zarr, zstd", partial(save_zarr, "auto")
        yield (
            "zarr, Blosc zstd 1, shuffle",
            partial(save_zarr, zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")),
        )


def _random(settings: Settings, kind: str) -> np.ndarray:
    rng, shape = np.random.default_rng(0), (max(int(250_000 * settings.scale), 100), 256)
    return rng.random(shape, np.float32) if kind == "uniform" else rng.standard_normal(shape, np.float32)


def _durably(save: Callable[[Path, np.ndarray], object], folder: Path, data: np.ndarray) -> None:
    save(folder / "x", data)
    for path in folder, *folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _floats(settings: Settings, kind: str) -> Table:
    data, folder = _random(settings, kind), settings.folder / kind
    savers = {
        "arraystore": lambda path, data: arraystore.save(path, data).close(),
        **dict(_savers(settings.peers)),
    }
    turns: dict[str, list[float]] = {name: [] for name in savers}
    sizes = {}
    for turn, (name, save) in product(range(3), savers.items()):
        folder.mkdir()
        turns[name].append(timed(_durably, save, folder, data)[0])
        sizes[name] = _bytes_under(folder)
        if name == "arraystore" and not turn:
            with arraystore.open(folder / "x") as x:
                require_equal(x[:], data, "the saved array")
        shutil.rmtree(folder)
    seconds = {name: statistics.median(times) for name, times in turns.items()}
    rows = [[name, format_seconds(seconds[name]), f"{sizes[name] / data.nbytes:.3f}"] for name in savers]
    own_time, own_size, note = seconds.pop("arraystore"), sizes.pop("arraystore"), ""
    if sizes:
        speed, size = min(seconds.values()) / own_time, min(sizes.values()) / own_size
        note = f"The fastest peer takes {speed:.2f}x our time, and the smallest {size:.2f}x our bytes. "
        note += f"The target is 1x for each. Met: {verdict(min(speed, size) >= 1)}."
    title = f"Saving {kind} float32, {len(data):,} x 256"
    return Table(title, ["System", "Until durable", "Share of the raw bytes"], rows, note)


def _decoding(settings: Settings) -> Table:
    data, rows = _random(settings, "normal"), []
    v, picked = np.ones(256, np.float32), np.random.default_rng(0).integers(len(data), size=256)
    arraystore.configure(memory=max(data.nbytes // 4, 16 << 20))
    for codec in "auto", "none":
        path, cells = settings.folder / f"{codec}.arr", [f'`"{codec}"`']
        with arraystore.save(path, data, codec=None if codec == "none" else "auto") as x:
            require_equal(x[picked], data[picked], "the rows")
            for call, prepare in product((lambda: x @ v, lambda: x[picked]), (evict, preload)):
                times = []
                for _ in range(5):
                    arraystore.clear_cache()
                    prepare(path)
                    times.append(timed(call)[0])
                cells.append(format_seconds(statistics.median(times)))
        rows.append(cells)
    header = [
        "`codec=`",
        "`x @ v` from disk",
        "From the file cache",
        "256 rows from disk",
        "From the file cache",
    ]
    return Table("Reading the normal floats into an empty pool", header, rows)


def run(settings: Settings) -> Report:
    arraystore.configure(threads=THREADS)
    tables = []
    if "tuning" in settings.works:
        datasets.require(list(datasets.FILES))
        tables.append(_tables("Tuning tables", [*datasets.FILES, *corpus.TUNING], settings))
    if "held-out" in settings.works:
        tables.append(_tables("Held-out tables", list(corpus.HELD_OUT), settings))
    if "floats" in settings.works:
        tables += [_floats(settings, kind) for kind in ("uniform", "normal")]
    if "decoding" in settings.works:
        tables.append(_decoding(settings))
    summary = "A ratio is that format's bytes over ours, so more is better. Typical is the geometric mean."
    packages = {"parquet": "pyarrow", "vortex": "vortex-data"}
    return Report(summary, tables, [packages.get(peer, peer) for peer in settings.peers])
