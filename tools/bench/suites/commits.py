"""Durable small commits beside SQLite and LMDB: their time, what they leave on disk, and reads afterwards."""

import sqlite3
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import arraystore
from tools.bench.measure import files_under, require_equal, timed
from tools.bench.report import Report, Table, format_seconds
from tools.bench.suites import Settings

PEERS = ()
WORKS = ("time", "reads", "keep")
_COLUMNS, _ROUND = 8, 512  # a round is as long as a log, so each pays for one fold

Commit = Callable[[int], object]


def _mean_times(commits: dict[str, Commit], count: int) -> dict[str, float]:
    """The sides take turns, a round each, since a disk's sync time drifts. The median round counts."""
    rounds: dict[str, list[float]] = {name: [] for name in commits}
    for start in range(0, count, _ROUND):
        numbers = range(start, min(start + _ROUND, count))
        for name, commit in commits.items():
            rounds[name].append(timed(list, map(commit, numbers))[0] / len(numbers))
    return {name: statistics.median(seconds) for name, seconds in rounds.items()}


def _time(folder: Path, count: int) -> list[Table]:
    import lmdb

    rows = np.random.default_rng(0).random((count, _COLUMNS))
    places = np.random.default_rng(1).permutation(count).tolist()
    x = arraystore.create(folder / "rows.arr", (0, _COLUMNS), "float64")
    names = ", ".join(f"c{i} real" for i in range(_COLUMNS))
    with (
        closing(sqlite3.connect(folder / "rows.db", isolation_level=None)) as sql,
        lmdb.open(str(folder / "lmdb"), 1 << 30) as tree,
    ):
        sql.executescript(f"pragma journal_mode=wal; pragma synchronous=full; create table t({names})")
        insert = f"insert into t values({', '.join('?' * _COLUMNS)})"

        def put(number: int, row: np.ndarray) -> None:
            with tree.begin(write=True) as writing:
                writing.put(number.to_bytes(8), row.tobytes())

        appends: dict[str, Commit] = {
            "arraystore": lambda i: x.append(rows[i]),
            "SQLite": lambda i: sql.execute(insert, rows[i].tolist()),
            "LMDB": lambda i: put(i, rows[i]),
        }
        writes: dict[str, Commit] = {
            "arraystore": lambda i: x.__setitem__((places[i], 3), i),
            "SQLite": lambda i: sql.execute("update t set c3 = ? where rowid = ?", (i, places[i] + 1)),
            "LMDB": lambda i: put(places[i], rows[i]),
        }
        times = {"Append a row": _mean_times(appends, count)}
        left = files_under(folder / "rows.arr")
        disk = [f"{count:,}", str(len(left)), f"{sum(file.stat().st_size for file in left) / count:.0f}"]
        times["Write a cell"] = _mean_times(writes, count)
        rows[places, 3] = np.arange(count)
        require_equal(arraystore.open(x.path)[...], rows, "our rows")
        require_equal(np.array(sql.execute("select * from t").fetchall()), rows, "SQLite's rows")
    with ThreadPoolExecutor(8) as pool:
        together = timed(list, pool.map(lambda start: [*map(x.append, rows[start::8])], range(8)))[0] / count
    require_equal(np.sort(x[count:], axis=0), np.sort(rows, axis=0), "the threads' rows")
    table = [
        [work, *map(format_seconds, own.values()), f"{own['SQLite'] / own['arraystore']:.2f}x"]
        for work, own in times.items()
    ]
    note = f"Eight threads that append at once take {format_seconds(together)} a row."
    return [
        Table("One durable commit", ["Work", *appends, "Speed, beside SQLite"], table, note),
        Table("What the appends leave", ["Appends", "Files", "Bytes a commit"], [disk]),
    ]


def _reads(folder: Path, count: int) -> list[Table]:
    table = []
    for columns, commits in (_COLUMNS, 10 * count), (256, 2 * count):
        rng = np.random.default_rng(0)
        rows, v = rng.random((commits, columns)), rng.random(columns)
        grown, whole = (
            arraystore.create(folder / f"grown{columns}", (0, columns), "f8"),
            arraystore.save(folder / f"whole{columns}", rows),
        )
        for row in rows:
            grown.append(row)
        picks, line = rng.integers(commits, size=256), [f"{commits:,} x {columns}"]
        for call in (lambda x, v=v: x @ v), (lambda x: x.sum(0)), (lambda x, picks=picks: x[picks]):
            np.testing.assert_allclose(call(grown), call(rows))
            seconds = np.median([[timed(call, x)[0] for x in (grown, whole)] for _ in range(101)], axis=0)
            line.append(f"{seconds[0] / seconds[1]:.2f}")
        table.append(line)
    return [
        Table(
            "Time of a read after one-row appends, over that of an array saved at once",
            ["Array", "`x @ v`", "`sum(0)`", "256 rows"],
            table,
        )
    ]


def _keep(folder: Path, count: int) -> list[Table]:
    table = []
    for what, key, commits in (
        ("One cell", (3, 4), 2 * count),
        ("A box of 2,000 cells", np.s_[:50], 2 * count),
    ):
        path, line = folder / what, [what]
        x = arraystore.save(path, np.zeros((1000, 40)), keep=5)
        idle = arraystore.open(path)
        for part in np.array_split(np.arange(commits), 10):
            seconds = timed(list, map(partial(x.__setitem__, key), part.tolist()))[0] / len(part)
            if part[0] == 0 or part[-1] == commits - 1:
                line += (
                    format_seconds(seconds),
                    f"{sum(file.stat().st_size for file in files_under(path)) // 1000} kB",
                )
        arraystore.clear_cache()
        require_equal(idle[...], np.zeros((1000, 40)), "the idle reader's version")
        require_equal(x[3, 4], commits - 1, "the last write")
        table.append(line)
    header = ["Commit", "Time, first tenth", "Disk", "Time, last tenth", "Disk"]
    return [Table(f"{2 * count:,} commits with `keep=5` beside an idle reader", header, table)]


def run(settings: Settings) -> Report:
    count, works = max(int(10 * _ROUND * settings.scale), 20), {"time": _time, "reads": _reads, "keep": _keep}
    return Report(
        f"Rows of {_COLUMNS} float64, each commit synced. SQLite has its write-ahead log and `synchronous=FULL`.",
        [table for work in settings.works for table in works[work](settings.folder, count)],
        ["lmdb"],
    )
