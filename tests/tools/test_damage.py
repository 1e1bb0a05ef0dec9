"""A quick part of `tools.prove.damage`, and evidence that it can fail."""

import os
import time
from random import Random

import _arraystore_kernels as kernels
import numpy as np
import pytest

import arraystore
from tools.prove.damage import campaign, harms, trials
from tools.prove.damage.specimens import BLOCK_KINDS, FILE_KINDS, RECIPES, build


@pytest.mark.slow
def test_every_kind_of_file_on_every_layout(fast_folder):
    outcomes = campaign.run(campaign.plan(150, 4), 0, 1, fast_folder)
    assert [each.failure for each in outcomes if each.failure] == []
    assert {each.kind for each in outcomes} == {*FILE_KINDS, *BLOCK_KINDS}
    assert any(each.mended for each in outcomes)
    assert "| all | 150 |" in campaign.table(outcomes)


def test_the_large_store_is_read_past_the_pool(fast_folder):
    recipe = max(RECIPES, key=lambda each: each.shape)
    specimen = build(recipe, fast_folder / "x.arr", np.random.default_rng(0))
    arraystore.clear_cache()
    assert arraystore.open(specimen.path, version="early")[: recipe.shape[0] - 1].nbytes > 16 << 20
    assert arraystore.io_stats()["pool_bytes"] < 1 << 20


def test_it_fails_without_checksums(fast_folder, monkeypatch):
    specimen, rng = build(RECIPES[0], fast_folder / "x.arr", np.random.default_rng(0)), Random(0)
    read_ranges = kernels.read_ranges
    monkeypatch.setattr(kernels, "read_ranges", lambda *arguments: (read_ranges(*arguments)[0], -1))
    chosen = (harms.choose(specimen, rng) for _ in range(60))
    flips = [harm for harm in chosen if harm.kind == "page" and harm.description.startswith("flip")]
    failures = [trials.run_trial(specimen, harm, rng).failure for harm in flips]
    arraystore.clear_cache()
    assert all(failures) and any("wrong values" in failure for failure in failures)


def die_or_hang(specimen, harm, rng):
    if specimen.path.name == "0.arr":
        os._exit(1)
    time.sleep(60)


@pytest.mark.slow
def test_a_crash_and_a_hang_are_failures(fast_folder):
    (crash,) = campaign.run([(0, 0)], 0, 1, fast_folder, judge=die_or_hang)
    (hang,) = campaign.run([(1, 0)], 0, 1, fast_folder, limit=0.1, judge=die_or_hang)
    assert "died" in crash.failure and "no answer" in hang.failure
