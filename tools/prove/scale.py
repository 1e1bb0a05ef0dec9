"""The main job on more data than the machine has memory, and on a tenth of it: `python -m tools.prove.scale`.

Linux only. Every answer is checked against the generator, which holds a few megabytes however long the matrix is.
"""

import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np

import arraystore
from arraystore.runtime.limits import format_bytes, parse_bytes
from tools.bench.measure import evict, log
from tools.bench.probes import peak_bytes
from tools.bench.report import format_seconds

COLUMNS = 256
ROW_BYTES = 4 * COLUMNS
PERIOD = 8191  # rows; a prime, so that no two tiles start alike
ROWS_READ = CELLS_UPDATED = 10_000
DISK_FACTOR = 2.1  # compaction writes a second copy before vacuum frees the first

Steps = dict[str, tuple[float, int]]  # seconds, and peak resident bytes


class Matrix:
    """Row i is row `i % PERIOD` of a table of noise plus row `i // PERIOD` of another.

    Pages are far shorter than the period, so they do not compress. The last column is a noisy linear
    function of the others.
    """

    dtype = np.dtype("float32")

    def __init__(self, rows: int) -> None:
        rng = np.random.default_rng(0)
        self.shape = rows, COLUMNS
        weights = rng.standard_normal(COLUMNS - 1, self.dtype)
        self.table, self.shifts = (
            rng.standard_normal((count, COLUMNS), self.dtype) for count in (PERIOD, -(-rows // PERIOD))
        )
        for part in self.table, self.shifts:
            part[:, -1] += part[:, :-1] @ weights

    def __getitem__(self, key: tuple[Any, Any]) -> np.ndarray:
        rows, columns = key
        lap, place = np.divmod(
            np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows, PERIOD
        )
        values = self.table[place, columns]
        values += self.shifts[lap, columns]
        return values

    def gram(self) -> np.ndarray:
        """`x.T @ x`, from the two tables."""
        table, shifts = self.table.astype(float), self.shifts.astype(float)
        laps, rest = divmod(self.shape[0], PERIOD)
        result = np.zeros((COLUMNS, COLUMNS))
        for a, b in (table, shifts[:laps]), (table[:rest], shifts[laps:]):
            cross = np.outer(a.sum(axis=0), b.sum(axis=0))
            result += len(b) * a.T @ a + len(a) * b.T @ b + cross + cross.T
        return result


class RowNumbers:
    """Stored beside the matrix, these tell the check which rows a batch holds."""

    dtype = np.dtype("int64")

    def __init__(self, rows: int) -> None:
        self.shape = (rows,)

    def __getitem__(self, key: tuple[slice]) -> np.ndarray:
        return np.arange(*key[0].indices(self.shape[0]))


def require(holds: bool | np.bool_, what: str) -> None:
    if not holds:
        raise click.ClickException(f"wrong: {what}")


def bands(rows: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + (1 << 18), rows)) for start in range(0, rows, 1 << 18))


def digest(numbers: np.ndarray) -> int:
    """Its sum over batches does not depend on their order, and tells one set of numbers from another."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return int(((mixed ^ mixed >> np.uint64(29)) * mixed).sum())


class Job:
    def __init__(self, path: Path, rows: int) -> None:
        self.path, self.rows, self.model = path, rows, Matrix(rows)
        self.store = arraystore.Store(path, mode="a")
        self.steps: Steps = {}
        self.rng = np.random.default_rng(1)
        # At most one cell of a row changes, and never in the first column.
        self.changed = np.unique(self.rng.integers(rows, size=CELLS_UPDATED))
        self.columns = self.rng.integers(1, COLUMNS, len(self.changed))
        self.values = self.rng.standard_normal(len(self.changed), np.float32)

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        """Start cold, or the smaller run would be read from the page cache and the larger one from disk."""
        evict(self.path)
        arraystore.clear_cache()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start = time.perf_counter()
        yield
        seconds, peak = self.steps[title] = time.perf_counter() - start, peak_bytes()
        log(
            f"{format_bytes(self.rows * ROW_BYTES)}: {title}: {format_seconds(seconds)}, {format_bytes(peak)}"
        )

    def updated(self, rows: np.ndarray) -> np.ndarray:
        values = self.model[rows, :]
        at = np.searchsorted(self.changed, rows) % len(self.changed)
        hit = self.changed[at] == rows
        values[hit, self.columns[at[hit]]] = self.values[at[hit]]
        return values

    def save(self) -> None:
        with self.step("Generate and store"), self.store.transaction():
            self.store.save("X", self.model)
            self.store.save("row", RowNumbers(self.rows))
        require(self.store["X"].stats().stored_bytes > 0.95 * self.rows * ROW_BYTES, "the data compressed")

    def scan(self) -> None:
        vector = self.rng.standard_normal(COLUMNS, np.float32)
        with self.step("Scan: `x @ v`"):
            result = self.store["X"] @ vector
        table, shifts = (part @ vector.astype(float) for part in (self.model.table, self.model.shifts))
        for rows in bands(self.rows):
            require(
                np.allclose(result[rows], table[rows % PERIOD] + shifts[rows // PERIOD], atol=1e-2), "x @ v"
            )

    def gather(self) -> None:
        rows = self.rng.integers(self.rows, size=ROWS_READ)
        with self.step(f"Read {ROWS_READ:,} random rows"):
            result = self.store["X"][rows]
        require(np.array_equal(result, self.model[rows, :]), "random rows")

    def update(self) -> None:
        before, cells = self.store.version, (self.changed, self.columns)
        with self.step(f"Update about {CELLS_UPDATED:,} scattered cells"):
            self.store["X"][cells] = self.values
        with self.step("Read them in the old version"), arraystore.Store(self.path, version=before) as old:
            result = old["X"][cells]
        require(np.array_equal(result, self.model[cells]), "the old version")
        require(np.array_equal(self.store["X"][cells], self.values), "the updated cells")

    def fit(self) -> None:
        with self.step("Linear fit from `x.T @ x`"):
            gram = arraystore.ops.gram(self.store["X"]).astype(float)
            weights = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        expected = self.model.gram()
        for rows in np.array_split(self.changed, 10):
            new, old = self.updated(rows).astype(float), self.model[rows, :].astype(float)
            expected += new.T @ new - old.T @ old
        scale = np.sqrt(expected.diagonal())
        require(np.abs((gram - expected) / np.outer(scale, scale)).max() < 1e-5, "x.T @ x")
        require(
            np.allclose(weights, np.linalg.solve(expected[:-1, :-1], expected[:-1, -1]), atol=1e-2), "the fit"
        )

    def epoch(self) -> None:
        """Its time includes the checks: one column of every batch, and all of every 64th."""
        seen = 0
        with self.step("An epoch in block-shuffled batches of 1,024"):
            loader = arraystore.Loader(
                self.store["X"], self.store["row"], batch_size=1024, shuffle="block", seed=0
            )
            for number, (batch, rows) in enumerate(loader):
                require(np.array_equal(batch[:, 0], self.model[rows, 0]), "a batch")
                if number % 64 == 0:
                    require(np.array_equal(batch, self.updated(rows)), "a batch")
                    require((np.diff(rows) < 0).any() or len(rows) < 20, "a batch was not shuffled")
                seen += digest(rows)
        require((seen - sum(map(digest, bands(self.rows)))) % 2**64 == 0, "the set of rows in the epoch")

    def maintain(self) -> None:
        with self.step("Compact"):
            self.store.compact()
        with self.step("Vacuum"):
            vacuumed = self.store.vacuum(keep=1)
        require(vacuumed.held_version is None, "a handle kept an old version from vacuum")
        with self.step("Verify"):
            verified = self.store.verify()
        require(verified.bytes > 0.95 * self.rows * ROW_BYTES, "verify read too little")
        for rows in self.changed, self.rng.integers(self.rows, size=ROWS_READ):
            require(np.array_equal(self.store["X"][rows], self.updated(rows)), "the compacted matrix")


def run(path: Path, rows: int, memory: int) -> Steps:
    arraystore.configure(memory=memory)
    job = Job(path, rows)
    for part in job.save, job.scan, job.gather, job.update, job.fit, job.epoch, job.maintain:
        part()
    return job.steps


def table(sizes: list[int], small: Steps, large: Steps) -> str:
    names = [format_bytes(rows * ROW_BYTES) for rows in sizes]
    lines = [
        ["Step", *(f"Time, {n}" for n in names), "Ratio", *(f"Peak memory, {n}" for n in names)],
        ["---"] * 6,
    ]
    for title in large:
        seconds, peaks = zip(small[title], large[title], strict=True)
        ratio = f"{seconds[1] / seconds[0]:.1f}"
        lines.append([title, *map(format_seconds, seconds), ratio, *map(format_bytes, peaks)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@click.command()
@click.option("--size", type=parse_bytes, metavar="SIZE", default="30GB", help="Of the larger matrix [30GB].")
@click.option("--memory", type=parse_bytes, metavar="SIZE", default="1GB", help="The budget [1GB].")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=tempfile.gettempdir(),
    help="Where to put the store, which is deleted afterwards. It must be on a disk.",
)
def main(size: int, memory: int, folder: Path) -> None:
    """Store, scan, query, update, fit, train from, compact and verify a float32 matrix of 256 columns.

    It runs at a tenth of the size and then at all of it, each in a new process, and prints a Markdown table.
    """
    if size < 10**7:
        raise click.BadParameter("give at least 10MB", param_hint="--size")
    if (free := shutil.disk_usage(folder).free) < DISK_FACTOR * size:
        raise click.ClickException(
            f"this needs {format_bytes(DISK_FACTOR * size)} but {folder} has {format_bytes(free)} free; "
            "give another --folder or a smaller --size"
        )
    sizes, results = [-(-size // (share * ROW_BYTES)) for share in (10, 1)], []
    for rows in sizes:
        with (
            tempfile.TemporaryDirectory(prefix="arraystore-scale-", dir=folder) as scratch,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            results.append(process.submit(run, Path(scratch, "x.arr"), rows, memory).result())
    click.echo(f"With a budget of {format_bytes(memory)}, and a cold page cache before each step:\n")
    click.echo(table(sizes, *results))
    click.echo("\nEvery answer that was checked matches the generator's.")


if __name__ == "__main__":
    main()
