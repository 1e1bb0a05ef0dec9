"""Which columns are coded together, when plans are made, and which encoding wins."""

from collections import Counter
from functools import partial
from unittest.mock import Mock

import _arraystore_kernels as kernels
import numpy as np
import pytest

from arraystore.tiles.chooser import Chooser
from arraystore.tiles.columns import Planner, describe, planner
from arraystore.tiles.goals import GOALS
from arraystore.tiles.registry import NAMES
from tests.tiles.columns.forms import planned
from tests.tiles.columns.test_columns import assert_lossless
from tests.tiles.samples import encode_dense

ROWS = 8192


def copies(rng, pattern, rows=ROWS, kinds=100):
    """Columns with the same letter are equal."""
    columns = {letter: rng.integers(0, kinds, rows) + 0.5 for letter in sorted(set(pattern))}
    return np.column_stack([columns[letter] for letter in pattern])


def unsampled(rows):
    return np.setdiff1d(np.arange(rows), planner.sampled_rows(rows))


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("pattern", ["abcabcabc", "abcdefghijkl" * 3])
def test_duplicated_columns_are_coded_together(goal, pattern):
    matrix = copies(np.random.default_rng(0), pattern, kinds=200)
    encoded = planned(matrix, goal)
    assert describe(encoded.shared) == {"ddc1": len(set(pattern))}
    assert_lossless(matrix, encoded)


def test_one_hot_columns_become_one_group():
    matrix = np.eye(40)[np.random.default_rng(1).integers(0, 40, ROWS)]
    assert describe(planned(matrix, "auto").shared) == {"ddc1": 1}


@pytest.mark.parametrize("kinds", [100, 2**40])
def test_columns_that_agree_only_in_the_sample_are_parted(kinds):
    rng = np.random.default_rng(2)
    matrix, others = copies(rng, "aaaa", 100_000), unsampled(100_000)
    matrix[others] = copies(rng, "abcd", len(others), kinds)
    encoded = planned(matrix)
    assert describe(encoded.shared) == {"ddc1" if kinds == 100 else "uncompressed": 4}
    assert_lossless(matrix, encoded)


def test_a_good_group_outlives_a_sample_that_saw_only_constants():
    rng = np.random.default_rng(3)
    matrix = np.zeros((ROWS, 16))
    matrix[unsampled(ROWS)] = copies(rng, "a" * 16, len(unsampled(ROWS)))
    assert describe(planned(matrix, "auto").shared) == {"ddc1": 1}


def test_a_plan_is_reused_until_the_data_drifts():
    rng, shared = np.random.default_rng(4), Planner(GOALS["auto"])
    shared._make_plan = planning = Mock(wraps=shared._make_plan)
    for plans, pattern in enumerate(["aabb", "abab", "abcd"], 1):
        for _ in range(3):
            matrix = copies(rng, pattern)
            encoded, _ = shared.encode(matrix)
            assert_lossless(matrix, encoded)
            assert describe(encoded.shared) == {"ddc1": len(set(pattern))}
        assert planning.call_count == plans


def test_a_plan_for_a_few_rows_is_not_kept_for_many():
    rng, shared = np.random.default_rng(5), Planner(GOALS["auto"])
    shared.encode(copies(rng, "aabb", 20))
    assert describe(shared.encode(copies(rng, "aabb"))[0].shared) == {"ddc1": 2}


def test_a_plan_for_noise_is_not_kept_for_ever(monkeypatch):
    monkeypatch.setattr(planner, "_MAX_USES", 3)
    rng, shared = np.random.default_rng(6), Planner(GOALS["auto"])
    shared.encode(rng.random((ROWS, 4)))
    forms = [describe(shared.encode(copies(rng, "aabb"))[0].shared) for _ in range(3)]
    assert forms[-1] == {"ddc1": 2}


def test_auto_gives_up_on_noise_and_notices_when_it_ends(monkeypatch):
    cells = Counter()

    def counted(name, kernel, data, *arguments):
        cells[name] += data.nbytes // 8
        return kernel(data, *arguments)

    for name in ("survey_columns", "index_values", "write_columns", "pack_bits"):
        monkeypatch.setattr(kernels, name, partial(counted, name, getattr(kernels, name)))
    rng, chooser = np.random.default_rng(7), Chooser("auto")
    noise = rng.random((ROWS, 8))
    assert {NAMES[chooser.encode(noise).header.encoding] for _ in range(80)} == {"plain"}
    assert not cells

    # Too few repeats to pay, but enough to get past the glance.
    noise[:, 0] = np.where(rng.random(ROWS) < 0.1, 1, rng.random(ROWS))
    assert {NAMES[chooser.encode(noise).header.encoding] for _ in range(80)} == {"plain"}
    assert cells == {"survey_columns": 3 * 1024 * 8, "index_values": 3 * noise.size}
    assert NAMES[chooser.encode(copies(rng, "aaaabbbb", kinds=9)).header.encoding] == "columns"


def test_planning_stops_early_on_a_wide_table_that_cannot_win(monkeypatch):
    calls, survey = [], planner.survey
    monkeypatch.setattr(planner, "survey", lambda *arguments: calls.append(1) or survey(*arguments))
    matrix, chooser = np.random.default_rng(10).integers(0, 100, (500, 600)).astype("d"), Chooser("auto")
    assert {NAMES[chooser.encode(matrix).header.encoding] for _ in range(6)} == {"frame"}
    assert 0 < len(calls) < 70


def test_size_does_not_trade_the_disk_for_the_pool():
    rng = np.random.default_rng(11)
    rows = rng.integers(0, 100, (4, 60))  # a codec finds the repeated rows, whatever their columns share
    matrix = rows[rng.integers(0, 4, 500)].astype("d")
    matrix[np.arange(500), rng.integers(0, 60, 500)] = 200
    assert NAMES[encode_dense(matrix, "size").header.encoding] == "frame"


def test_workloads_trade_size_for_speed():
    rng = np.random.default_rng(8)
    rare = (rng.random((40_000, 8)) < 0.05) * rng.integers(1, 4, (40_000, 8)) + 0.5
    listed = {"offsets", "exceptions", "runs"}
    assert listed & set(describe(planned(rare, "size").shared))
    assert not listed & set(describe(planned(rare, "rows").shared))
    assert len({planned(rare, goal).nbytes for goal in GOALS}) >= 3


def test_auto_takes_one_dictionary_for_values_that_all_columns_share():
    rng = np.random.default_rng(9)
    assert (
        NAMES[encode_dense(rng.choice(rng.random(200), (500, 300)), "auto").header.encoding] == "dictionary"
    )
