"""Split strategies by insertion order, in leaves and pages. These are counts, so they repeat on any machine."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexes.btree import OWN_COLUMNS, BTree, Capacity, Leaf
from indexes.splits import STRATEGIES
from tools.bench import ROOT
from tools.bench.measure import require_equal
from tools.bench.report import Report, Table
from tools.bench.suites import Settings

PEERS: tuple[str, ...] = ()
WORKS = ("sequential", "transposed", "strided", "random")

SIDE, STRIDE = 50, 7
SPARSE, DENSE, FANOUT = 16, 32, 16
CACHE_PAGES = 32
FIGURE = ROOT / "docs" / "splits.png"
TREES = {split: (Capacity(SPARSE, DENSE), split) for split in STRATEGIES} | {
    "B+-tree": (Capacity(SPARSE), "middle")
}


@dataclass(frozen=True)
class Result:
    leaves: int
    fill: float
    read: int
    written: int


class CachedPages:
    """A node store behind a write-back LRU cache. An insert replaces what it loads, so a load frees the page."""

    def __init__(self) -> None:
        self.read = self.written = 0
        self.cached: dict[int, None] = {}
        self._nodes: dict[int, Any] = {}
        self._addresses = itertools.count()

    def load_leaf(self, row: np.ndarray) -> Any:
        address = int(row[OWN_COLUMNS])
        self.read += address not in self.cached
        self.cached.pop(address, None)
        return self._nodes.pop(address)

    def save_leaf(self, node: Leaf | np.ndarray) -> np.ndarray:
        address = next(self._addresses)
        self._nodes[address], self.cached[address] = node, None
        if len(self.cached) > CACHE_PAGES:
            del self.cached[next(iter(self.cached))]
            self.written += 1
        return np.array([address])

    load_inner, save_inner = load_leaf, save_leaf


def _keys(order: str, side: int) -> np.ndarray:
    keys = np.arange(side * side)
    return {
        "sequential": keys,
        "transposed": keys.reshape(side, side).T.ravel(),
        "strided": np.argsort(keys % STRIDE, kind="stable"),
        "random": np.random.default_rng(0).permutation(keys),
    }[order]


def _measure(keys: np.ndarray, capacity: Capacity, split: str) -> Result:
    pages = CachedPages()
    tree, root = BTree(pages, np.array(0.0), capacity, split, FANOUT, len(keys)), None
    for key in keys.tolist():
        root = tree.insert(root, key, key + 1.0)
    read, written = pages.read, pages.written + len(pages.cached)
    leaves = [values for _, values in tree.scan(root)]
    require_equal(np.concatenate(leaves), np.arange(len(keys)) + 1.0, "the tree")
    return Result(len(leaves), len(keys) / (len(leaves) * capacity.unit), read, written)


def _draw(results: dict[str, dict[str, Result]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    space, traffic = figure.subplots(1, 2)
    centres, width = np.arange(len(results)), 0.8 / len(TREES)
    for position, name in enumerate(TREES):
        column = [row[name] for row in results.values()]
        places = centres + (position - (len(TREES) - 1) / 2) * width
        space.bar(places, [result.leaves for result in column], width, label=name)
        traffic.bar(places, [result.read + result.written for result in column], width)
    for axes, title in ((space, "Leaves"), (traffic, "Pages read and written")):
        axes.set(title=f"{title} (fewer is better)", xlabel="Insertion order")
        axes.set_xticks(centres, list(results))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(TREES), frameon=False)
    figure.savefig(FIGURE, dpi=100, metadata={"Software": None})


def run(settings: Settings) -> Report:
    side = max(10, round(SIDE * math.sqrt(settings.scale)))
    results = {
        order: {name: _measure(_keys(order, side), *tree) for name, tree in TREES.items()}
        for order in settings.works
    }
    if settings.scale == 1 and settings.works == WORKS:
        _draw(results)
    rows = [
        [order, name, f"{result.leaves:,}", f"{result.fill:.0%}", f"{result.read:,}", f"{result.written:,}"]
        for order, row in results.items()
        for name, result in row.items()
    ]
    header = ["Order", "Tree", "Leaves", "Fill", "Pages read", "Pages written"]
    summary = (
        f"Every cell of a {side} x {side} matrix, inserted one at a time. A leaf holds {SPARSE} pairs or "
        f"{DENSE} consecutive values, an inner node {FANOUT} children, and the cache {CACHE_PAGES} pages."
    )
    return Report(summary, [Table("Leaves and pages by insertion order", header, rows)])
