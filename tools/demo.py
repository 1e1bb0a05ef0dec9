"""The whole job on a matrix several times the memory budget, with every answer checked against NumPy.

Run it with `make demo`, or on your own data with `make demo DATA=file.npz`. The copy that NumPy checks
against is in memory; the store holds no more than its budget.
"""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np

import arraystore
from arraystore.cli.text import printable
from arraystore.runtime.limits import format_bytes

MIN_BUDGET = 16_000_000
RIDGE = 1e-3  # keeps the fit unique when columns are collinear, as one-hot ones are
BAND_ROWS = 2048


def generate(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Features on differing scales, and a noisy linear target."""
    features = rng.standard_normal((rows, 128), dtype=np.float32)
    features *= rng.uniform(0.5, 20, 128).astype(np.float32)
    return features, features @ rng.standard_normal(128, dtype=np.float32) + rng.standard_normal(rows)


def load(file: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with file.open("rb") as opened, np.lib.npyio.NpzFile(opened) as archive:
            features, target = archive["X"], archive["y"]
    except Exception as error:  # zipfile, zlib and NumPy share no base class
        raise click.ClickException(f"{file} is not an .npz file with arrays X and y: {error}") from error
    if features.ndim != 2 or not features.size or target.shape != features.shape[:1]:
        raise click.ClickException(f"X must be a matrix and y have a value per row of it, in {file}")
    if not all(part.dtype.kind in "biuf" and np.isfinite(part).all() for part in (features, target)):
        raise click.ClickException(f"X and y must hold finite real numbers, in {file}")
    return features, target


@contextmanager
def step(title: str) -> Iterator[None]:
    """Time the store's work. NumPy's checks stay outside."""
    start = time.perf_counter()
    yield
    print(f"{(time.perf_counter() - start) * 1000:>10,.1f} ms  {title}", flush=True)


def note(text: str) -> None:
    print(f"{'':15}  {text}", flush=True)


def require(holds: bool | np.bool_, what: str) -> None:
    if not holds:
        raise click.ClickException(f"{what} differs from NumPy's")


def bands(rows: int) -> Iterator[slice]:
    return (slice(start, start + BAND_ROWS) for start in range(0, rows, BAND_ROWS))


def require_same(x: arraystore.Array, model: np.ndarray, what: str) -> None:
    require(x.shape == model.shape and all(np.array_equal(x[b], model[b]) for b in bands(len(x))), what)


def store_data(path: Path, file: Path | None, features: np.ndarray, target: np.ndarray) -> arraystore.Store:
    if file is None:
        with step("save the matrix and its target, in one commit"):
            store = arraystore.Store(path, mode="a")
            with store.transaction():
                store.save("X", features)
                store.save("y", target)
    else:
        with step(f"import {printable(file.name)}"):
            store = arraystore.import_file(file, path, members=["X", "y"], format="npz")
    stats = store["X"].stats()
    note(f"{format_bytes(stats.raw_bytes)} raw, {format_bytes(stats.stored_bytes)} on disk")
    require_same(store["X"], features, "the stored matrix")
    require_same(store["y"], target, "the stored target")
    return store


def query(x: arraystore.Array, model: np.ndarray, rng: np.random.Generator) -> None:
    rows, columns = model.shape
    keys = {
        "one cell": (rows // 2, columns // 2),
        "a block with steps": np.s_[rows // 4 : rows // 3 : 3, ::2],
        "1,000 random rows": rng.integers(rows, size=1000),
        "a whole column": np.s_[:, columns - 1],
        "the rows of a boolean mask": model[:, 0] > np.quantile(model[:, 0].astype(float), 0.99),
    }
    for title, key in keys.items():
        with step(f"read {title}"):
            result = x[key]
        require(np.array_equal(result, model[key]), title)


def update(store: arraystore.Store, model: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Change the store, check that the old version is intact, and return the new model."""
    x, before, changed = store["X"], store.version, model.copy()
    cells = np.unravel_index(rng.choice(model.size, min(10_000, model.size), replace=False), model.shape)
    values = model[rng.integers(len(model), size=len(cells[0])), cells[1]]  # each stays in its column's range
    with step(f"update {len(values):,} scattered cells, committed"):
        x[cells] = values
    changed[cells] = values
    with step("swap two rows in a transaction"), store.transaction():
        x[0], x[-1] = x[-1], x[0]
    changed[[0, -1]] = changed[[-1, 0]]
    require_same(x, changed, "the updated matrix")

    with step(f"open version {before} and read those cells as they were"):
        old = arraystore.open(store.path, name="X", version=before)
        old_values = old[cells]
    with old:
        require(np.array_equal(old_values, model[cells]), "an old cell")
        require_same(old, model, "the old version")
    return changed


def fit_from_store(x: arraystore.Array, target: np.ndarray) -> tuple[np.ndarray, int]:
    """Ridge regression on standardized columns, by conjugate gradients. Gives predictions and iterations."""
    rows = len(x)
    mean = np.ones(rows) @ x / rows
    scale = np.sqrt(sum(((x[band] - mean) ** 2).sum(axis=0) for band in bands(rows)) / rows)
    scale[scale == 0] = 1

    def forward(weights: np.ndarray) -> np.ndarray:
        return x @ (weights / scale) - mean @ (weights / scale)

    def backward(errors: np.ndarray) -> np.ndarray:
        return (errors @ x - errors.sum() * mean) / scale / rows

    weights = np.zeros(x.shape[1])
    residual = direction = backward(target - target.mean())
    norm = residual @ residual
    goal, iterations = norm * 1e-14, 0
    while norm > goal and iterations < 10 * len(weights):
        curve = backward(forward(direction)) + RIDGE * direction
        length = norm / (direction @ curve)
        weights, residual = weights + length * direction, residual - length * curve
        previous, norm = norm, residual @ residual
        direction = residual + norm / previous * direction
        iterations += 1
    return forward(weights) + target.mean(), iterations


def fit_in_memory(model: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The same predictions by a direct solve."""
    centred = model - model.mean(axis=0, dtype=np.float64)
    gram = centred.T @ centred
    penalty = RIDGE * np.where(gram.diagonal() == 0, 1, gram.diagonal())
    return (
        centred @ np.linalg.solve(gram + np.diag(penalty), (target - target.mean()) @ centred) + target.mean()
    )


def fit(store: arraystore.Store, model: np.ndarray) -> None:
    with step("fit a linear model with x @ v and u @ x"):
        target = store["y"][...].astype(np.float64)
        predictions, iterations = fit_from_store(store["X"], target)
    error = math.sqrt(np.mean((predictions - target) ** 2))
    note(f"{iterations} iterations; RMS error {error:.3g}, against {target.std():.3g} for the mean alone")
    require(np.allclose(predictions, fit_in_memory(model, target), atol=1e-3 * target.std()), "the fit")


def run_epoch(store: arraystore.Store, model: np.ndarray, target: np.ndarray) -> None:
    numbers = store.save("row", np.arange(len(model)))  # tells the check which rows each batch holds
    with step("run a shuffled epoch in batches of 256"):
        batches = list(
            arraystore.Loader(store["X"], store["y"], numbers, batch_size=256, shuffle=True, seed=0)
        )
    for features, labels, rows in batches:
        require(np.array_equal(features, model[rows]) and np.array_equal(labels, target[rows]), "a batch")
    order = np.concatenate([rows for _, _, rows in batches])
    require(np.array_equal(np.sort(order), np.arange(len(model))), "the set of rows in the epoch")
    note(f"{len(batches):,} batches, every row once, starting with rows {order[:4].tolist()}")


def maintain(store: arraystore.Store, model: np.ndarray) -> None:
    with step("compact"):
        compacted = store.compact()
    note(f"{compacted.fragments_before} fragments became {compacted.fragments_after}")
    with step("vacuum all but the newest version"):
        vacuumed = store.vacuum(keep=1)
    note(f"{format_bytes(vacuumed.bytes_freed)} freed")
    with step("verify every checksum"):
        verified = store.verify()
    note(f"{verified.blocks:,} blocks, {format_bytes(verified.bytes)}")
    require_same(store["X"], model, "the compacted matrix")


@click.command()
@click.argument("data", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--rows", type=click.IntRange(min=1), help="Rows to generate without DATA.  [default: 500000]")
def main(data: Path | None, rows: int | None) -> None:
    """Store, query, update, fit, train from, compact and verify a matrix.

    DATA is an .npz file with a matrix X and a target y. Without it, they are generated.
    """
    if data is not None and rows is not None:
        raise click.UsageError("--rows is for generated data; leave out one of it and DATA")
    rng = np.random.default_rng(0)
    model, target = generate(rows or 500_000, rng) if data is None else load(data)
    budget = max(MIN_BUDGET, model.nbytes // 8)
    arraystore.configure(memory=budget)
    print(
        f"A {len(model):,} x {model.shape[1]:,} {model.dtype} matrix of {format_bytes(model.nbytes)}, "
        f"{model.nbytes / budget:.1f} times the memory budget of {format_bytes(budget)}\n"
    )
    with (
        tempfile.TemporaryDirectory(prefix="arraystore-demo-") as folder,
        store_data(Path(folder, "demo.arr"), data, model, target) as store,
    ):
        query(store["X"], model, rng)
        model = update(store, model, rng)
        fit(store, model)
        run_epoch(store, model, target)
        maintain(store, model)
    print("\nEvery answer matches NumPy.")


if __name__ == "__main__":
    main()
