"""Flushing policies by workload, in pages read and written. These are counts, so they repeat on any machine."""

import math
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import arraystore
from arraystore.layouts.protocol import FlushName
from arraystore.layouts.registry import LayoutName
from arraystore.runtime import budget
from arraystore.runtime.limits import format_bytes
from arraystore.write.buffers.policies import POLICIES
from tools.bench import ROOT
from tools.bench.measure import require_equal
from tools.bench.report import Report, Table
from tools.bench.suites import Settings

PEERS: tuple[str, ...] = ()
WORKS = ("uniform", "skewed", "lu")

LAYOUTS: tuple[LayoutName, ...] = ("fragments", "btree", "labtree")
SIDE, BLOCK = 384, 64
UPDATES, BATCH = 50_000, 1000
BUDGET, BUFFER = 1_200_000, 600_000
FIGURE = ROOT / "docs" / "policies.png"

Counts = dict[tuple[str, str, str], tuple[int, int]]  # (layout, work, policy): pages read and written


def _scatter(x: Any, weights: np.ndarray) -> None:
    """Updates to random cells, whose rows are drawn with the given weights."""
    rng = np.random.default_rng(1)
    batches = UPDATES * len(x) ** 2 // SIDE**2 // BATCH
    for rows in rng.choice(len(x), (batches, BATCH), p=weights / weights.sum()):
        x[rows, rng.integers(len(x), size=BATCH)] = rng.random(BATCH)


def _uniform(x: Any) -> None:
    _scatter(x, np.ones(len(x)))


def _skewed(x: Any) -> None:
    _scatter(x, 1 / np.arange(1, len(x) + 1))


def _lu(x: Any) -> None:
    """Right-looking block LU in place, without pivoting."""
    spans = [slice(start, start + BLOCK) for start in range(0, len(x), BLOCK)]
    for step, k in enumerate(spans):
        inverse = np.linalg.inv(x[k, k])
        for i in spans[step + 1 :]:
            x[i, k] = factor = x[i, k] @ inverse
            for j in spans[step + 1 :]:
                x[i, j] = x[i, j] - factor @ x[k, j]


_WORKS: dict[str, Callable[[Any], None]] = {"uniform": _uniform, "skewed": _skewed, "lu": _lu}


def _count(original: Path, work: str, policy: FlushName, expected: np.ndarray) -> tuple[int, int]:
    path = shutil.copytree(original, original.with_suffix(".copy"))
    with arraystore.open(path, mode="r+") as x:
        arraystore.clear_cache()
        before = arraystore.io_stats()
        with x.transaction(flush=policy, buffer=BUFFER):
            _WORKS[work](x)
        after = arraystore.io_stats()
        np.testing.assert_allclose(x[...], expected, rtol=1e-9, atol=1e-12)
    shutil.rmtree(path)
    return after["blocks_read"] - before["blocks_read"], after["blocks_written"] - before["blocks_written"]


def _measure(settings: Settings, side: int) -> Counts:
    data = np.random.default_rng(0).random((side, side)) + side * np.eye(side)  # needs no pivoting
    counts: Counts = {}
    for layout in LAYOUTS:
        path = settings.folder / f"{layout}.arr"
        tile = (BLOCK, BLOCK) if layout == "fragments" else None
        with arraystore.save(path, data, layout=layout, tile=tile, codec=None) as x:
            require_equal(x[...], data, "the matrix")
        for work in settings.works:
            expected = data.copy()
            _WORKS[work](expected)
            counts |= {(layout, work, policy): _count(path, work, policy, expected) for policy in POLICIES}
    return counts


def _excess(counts: Counts, layout: str, policy: str, works: tuple[str, ...]) -> float:
    """The geometric mean, over the workloads, of the policy's pages over the best policy's."""
    ratios = [
        sum(counts[layout, work, policy]) / min(sum(counts[layout, work, other]) for other in POLICIES)
        for work in works
    ]
    return math.prod(ratios) ** (1 / len(ratios))


def _draw(counts: Counts) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    centres, width = np.arange(len(WORKS)), 0.8 / len(POLICIES)
    for axes, layout in zip(figure.subplots(1, len(LAYOUTS)), LAYOUTS, strict=True):
        for position, policy in enumerate(POLICIES):
            pages = [sum(counts[layout, work, policy]) for work in WORKS]
            label = policy if layout == LAYOUTS[0] else None
            axes.bar(centres + (position - (len(POLICIES) - 1) / 2) * width, pages, width, label=label)
        axes.set_title(layout)
        axes.set_xticks(centres, ["uniform", "skewed", "blocked LU"])
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Pages read and written (fewer is better)")
    figure.legend(loc="outside lower center", ncols=len(POLICIES), frameon=False)
    figure.savefig(FIGURE, dpi=100, metadata={"Software": None})


def run(settings: Settings) -> Report:
    side = BLOCK * max(2, round(SIDE * math.sqrt(settings.scale) / BLOCK))
    memory, threads = budget.memory_limit(), budget.thread_limit()
    arraystore.configure(memory=BUDGET, threads=1)  # one thread, so that evictions repeat
    try:
        with warnings.catch_warnings(action="ignore", category=arraystore.HistoryWarning):
            counts = _measure(settings, side)
    finally:
        arraystore.configure(memory=memory, threads=threads)
    if settings.scale == 1 and settings.works == WORKS:
        _draw(counts)
    rows = [
        [
            layout,
            f"`{policy}`",
            *("{:,} + {:,}".format(*counts[layout, work, policy]) for work in settings.works),
            f"{_excess(counts, layout, policy, settings.works):.2f}x",
        ]
        for layout in LAYOUTS
        for policy in POLICIES
    ]
    summary = (
        f"One transaction on a full {side} x {side} float64 matrix ({format_bytes(8 * side**2)}), with a budget "
        f"of {format_bytes(BUDGET)}, of which the buffer takes {format_bytes(BUFFER)}."
    )
    note = "The last column is the geometric mean, over the workloads, of a policy's pages over the best policy's."
    header = ["Layout", "Policy", *settings.works, "Over the best"]
    return Report(summary, [Table("Pages read + pages written", header, rows, note)])
