"""Whether each workload picks the encoding that measures cheapest at that workload's own prices."""

import timeit
from pathlib import Path

import numpy as np

import arraystore
from arraystore.tiles.goals import GOALS
from arraystore.tiles.names import EncodingName
from tools.bench import corpus, datasets
from tools.bench.measure import log, require_equal
from tools.bench.report import Report, Table
from tools.bench.suites import Settings

PEERS = ()
WORKS = ("prices",)

_FORCED: tuple[EncodingName, ...] = ("plain", "frame", "scaled", "columns", "dictionary")
_WORKLOADS: tuple[EncodingName, ...] = ("auto", "products", "rows")
_BYTES = 32 << 20


def measured(table: np.ndarray, path: Path, encoding: EncodingName) -> tuple[str, tuple[float, float, float]]:
    """The commonest encoding, and for one row: its bytes in the pool, and nanoseconds in a product and a gather."""
    rng = np.random.default_rng(0)
    u, batches = rng.random(len(table)), rng.integers(len(table), size=(20, 256))
    with arraystore.save(path, table, encoding=encoding, codec=None) as x:
        np.testing.assert_allclose(u @ x, u @ table, 1e-8, 1e-6)
        require_equal(x[batches[0]].view("u8"), table[batches[0]].view("u8"), "a gather")
        product = min(timeit.repeat(lambda: u @ x, number=1, repeat=3)) / len(table)
        gather = (
            min(timeit.repeat(lambda: [x[rows].shape for rows in batches], number=1, repeat=3)) / batches.size
        )
        stats = x.stats()
    arraystore.clear_cache()
    name = max(stats.encodings, key=stats.encodings.__getitem__)
    return name, (stats.encoded_bytes / len(table), product * 1e9, gather * 1e9)


def _row(name: str, settings: Settings) -> list[str]:
    log(f"prices: {name}")
    table = corpus.resampled(corpus.load(name), int(_BYTES * settings.scale))
    found = {each: measured(table, settings.folder / f"{name}-{each}", each) for each in _FORCED + _WORKLOADS}
    row = [name]
    for workload in _WORKLOADS:
        cost = GOALS[workload].cost
        least = min(cost(*figures) for _, figures in found.values())
        row.append(f"`{found[workload][0]}`, {cost(*found[workload][1]) / least:.2f}")
    return row


def run(settings: Settings) -> Report:
    datasets.require(datasets.FILES)
    arraystore.configure(threads=1)
    rows = [_row(name, settings) for name in corpus.NAMES]
    header = ["Table", *(f'`"{workload}"`' for workload in _WORKLOADS)]
    summary = "What each workload picks, and its measured cost over the least that any encoding has. 1.00 is the best."
    return Report(summary, [Table("Choices and their costs", header, rows)])
