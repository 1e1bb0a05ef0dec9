"""Flushing policies: which pages give up their pending updates when the buffer is full.

A policy ranks the pages in the order in which it would pick them, one pick after another. Picks are taken
until enough has been freed, so that a full buffer is examined once for many pages.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from arraystore.layouts.protocol import FlushName
from arraystore.runtime.errors import InvalidError


@dataclass(frozen=True)
class Load:
    """What waits for each of some pages."""

    pages: np.ndarray
    updates: np.ndarray
    nbytes: np.ndarray
    latest: np.ndarray  # the time of the newest update

    @staticmethod
    def total(parts: "list[Load]") -> "Load":
        """One row for each page, in ascending order."""
        pages = np.concatenate([part.pages for part in parts])
        order = pages.argsort()
        pages = pages[order]
        starts = np.append(0, np.flatnonzero(pages[1:] != pages[:-1]) + 1)

        def column(name: str, combine: np.ufunc) -> np.ndarray:
            return combine.reduceat(np.concatenate([getattr(part, name) for part in parts])[order], starts)

        return Load(
            pages[starts], column("updates", np.add), column("nbytes", np.add), column("latest", np.maximum)
        )


def _in_order_of(scores: np.ndarray) -> np.ndarray:
    """A pick of its own for each page, lowest score first."""
    turns = np.empty(len(scores), np.int64)
    turns[scores.argsort(kind="stable")] = np.arange(len(scores))
    return turns


def _probabilistic(load: Load, seed: int) -> np.ndarray:
    # A race of exponential clocks is the same as drawing one pending update at a time from those that are left.
    return _in_order_of(np.random.default_rng(seed).exponential(size=len(load.pages)) / load.updates)


def _largest_group(load: Load, seed: int) -> np.ndarray:
    groups = np.frexp(load.updates)[1]  # floor(log2) + 1
    groups = groups.max() - groups  # so that a tie goes to the larger pages
    return _in_order_of(-np.bincount(groups, load.updates))[groups]


POLICIES: dict[FlushName, Callable[[Load, int], np.ndarray]] = {
    "all": lambda load, seed: np.zeros(len(load.pages), np.int64),
    "lru": lambda load, seed: _in_order_of(load.latest),
    "smallest_page": lambda load, seed: _in_order_of(load.updates),
    "largest_page": lambda load, seed: _in_order_of(-load.updates),
    "largest_page_probabilistic": _probabilistic,
    "largest_group": _largest_group,
}
"""Each gives the number of the pick that takes each page."""


def check_policy(policy: FlushName | None) -> FlushName | None:
    if policy is not None and not (isinstance(policy, str) and policy in POLICIES):
        raise InvalidError(f"unknown flushing policy {policy!r}; choose from {', '.join(POLICIES)}")
    return policy


def pick(policy: FlushName, load: Load, nbytes: int, seed: int) -> np.ndarray:
    """The pages, ascending, of the fewest picks that free `nbytes`."""
    turns = POLICIES[policy](load, seed)
    freed = np.bincount(turns, load.nbytes).cumsum()
    return load.pages[turns <= freed.searchsorted(nbytes)]
