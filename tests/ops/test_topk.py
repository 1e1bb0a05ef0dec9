import numpy as np
import pytest

import arraystore
from arraystore import ops
from tests import internals
from tests.ops.stored import TILINGS, assert_nothing_reserved, assert_same, interrupt, patched, whole


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    internals.replace(monkeypatch, ranked_scores=256)
    internals.replace(monkeypatch, ranked_queries=8)


def check(x, model, queries, k, largest=True):
    with np.errstate(invalid="ignore"):
        scores = queries @ model.T
    indices = np.argsort(-scores.astype("d") if largest else scores, kind="stable")[..., :k]
    found = ops.topk(x, queries, k, largest=largest)
    assert_same(found.indices, indices)
    assert_same(found.scores, np.take_along_axis(scores, indices, -1))


@pytest.mark.parametrize("tiling", TILINGS)
def test_ties_go_to_the_lower_row_and_nan_comes_last(fast_path, layout, tiling):
    model = whole((300, 12))
    model[:40, 10], model[150, 11], model[200, 0] = np.nan, np.inf, -np.inf
    x = patched(fast_path, model, layout=layout, **tiling)
    check(x, model, whole(12, seed=1), 7)
    check(x, model, whole((3, 12), seed=2), 280, largest=False)
    check(x, model, whole((11, 12), seed=3), 5)


@pytest.mark.parametrize(("dtype", "wide"), [("u1", "L"), ("i1", "l"), ("e", "f")])
def test_narrow_dtypes_widen(fast_path, dtype, wide):
    model = (abs(whole((200, 9))) * 30).astype(dtype)
    x = arraystore.save(fast_path, model)
    for largest in (True, False):
        check(x, model.astype(wide), model[:10], 4, largest)


@pytest.mark.parametrize(
    ("shape", "queries", "k"),
    [((0, 3), 2, 4), ((5, 0), 2, 3), ((5, 3), 0, 2), ((5, 3), 2, 0), ((5, 3), 2, 9)],
)
def test_small_shapes(fast_path, shape, queries, k):
    check(arraystore.save(fast_path, whole(shape)), whole(shape), whole((queries, shape[1])), k)


def test_bad_arguments_and_interruption(fast_path):
    x = arraystore.save(fast_path, whole((3000, 3)))
    for arguments, message in [
        ((np.ones(4), 1), "queries must have shape"),
        ((np.ones(3), -1), "k must be"),
        ((np.ones(3, "D"), 1), "no order"),
    ]:
        with pytest.raises(arraystore.Error, match=message):
            ops.topk(x, *arguments)
    with pytest.raises(arraystore.Error, match="largest must be"):
        ops.topk(x, np.ones(3), 1, largest="no")
    with pytest.raises(KeyboardInterrupt):
        ops.topk(x, np.ones(3), 2, progress=interrupt)
    assert_nothing_reserved()


def test_progress_ends_at_the_total_without_any_entry(fast_path):
    x, told = arraystore.create(fast_path, (5, 2), sparse=True), []
    ops.topk(x, np.ones(2), 1, progress=lambda *both: told.append(both))
    assert told[-1] == (5, 5)
