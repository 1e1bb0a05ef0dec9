"""Which pages each flushing policy picks, against its definition."""

import math
from collections import Counter

import numpy as np
import pytest

from arraystore.model.values import Box, Cells
from arraystore.write.buffers.buffer import UpdateBuffer
from arraystore.write.buffers.policies import POLICIES, Load, pick
from arraystore.write.buffers.spill import Spill


def one_pick(policy, waiting):
    """The definition of each policy, on {page: (updates, latest)}."""
    if policy == "all":
        return list(waiting)
    if policy == "largest_group":
        totals = Counter()
        for updates, _ in waiting.values():
            totals[int(math.log2(updates))] += updates
        best = max(totals, key=lambda group: (totals[group], group))
        return [page for page, (updates, _) in waiting.items() if int(math.log2(updates)) == best]
    score = {"lru": lambda u, t: t, "smallest_page": lambda u, t: u, "largest_page": lambda u, t: -u}[policy]
    return [min(waiting, key=lambda page: score(*waiting[page]))]


@pytest.mark.parametrize("policy", [name for name in POLICIES if "probabilistic" not in name])
def test_picks_are_those_of_the_definition(policy):
    rng = np.random.default_rng(0)
    for _ in range(50):
        updates, latest = rng.geometric(0.1, 40), rng.permutation(40)
        wanted = int(rng.integers(1, updates.sum()))
        waiting, expected = dict(enumerate(zip(updates, latest, strict=True))), []
        while updates[expected].sum() < wanted:
            expected += one_pick(policy, waiting)
            waiting = {page: load for page, load in waiting.items() if page not in expected}
        assert pick(policy, Load(np.arange(40), updates, updates, latest), wanted, 0).tolist() == sorted(
            expected
        )


def test_the_probabilistic_policy_draws_in_proportion_and_repeats():
    updates = np.array([1, 3, 6])
    load = Load(np.arange(3), updates, updates, updates)
    draws = [pick("largest_page_probabilistic", load, 1, seed).item() for seed in range(2000)]
    np.testing.assert_allclose(np.bincount(draws) / 2000, [0.1, 0.3, 0.6], atol=0.04)
    assert draws[:50] == [pick("largest_page_probabilistic", load, 1, seed).item() for seed in range(50)]


def test_lru_goes_by_the_latest_update_of_any_kind():
    buffer = UpdateBuffer(np.dtype("f8"), timed=True)
    buffer.add(Cells(np.array([[40, 30, 10]]), np.ones(3)))
    buffer.add(Box((50,), np.ones(2)))
    for cell in (0, 20, 0, 11):
        buffer.singles[(cell,)] = 2.0
    order = []
    while buffer.nbytes:
        spill = Spill(buffer.updates(), lambda coords: coords[0] // 10, "lru", 1, 0)
        (page,) = {int(i) // 10 for update in spill.going() for i in update.as_cells().write.coords[0]}
        order.append(page)
        buffer = buffer.holding(spill.staying())
    assert order == [4, 3, 5, 2, 0, 1]
