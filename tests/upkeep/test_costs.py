"""What automatic merges and `compact` cost, in bytes read and written."""

import numpy as np
import pytest
import scipy.sparse

import arraystore


def moved(call):
    """The bytes that a call reads, from an empty pool, and writes."""
    arraystore.clear_cache()
    before = arraystore.io_stats()
    call()
    return [arraystore.io_stats()[name] - before[name] for name in ("bytes_read", "bytes_written")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rows", "hot rows", "boxes", "shrinking boxes", "appends", "sparse rows"])
def test_merges_cost_a_bounded_multiple_of_what_is_written(fast_path, kind):
    """The commits write the whole array more than once, so every size of merge takes place."""
    rng, (height, width), commits = np.random.default_rng(0), (12_000, 40), 96

    def values(count):
        return rng.random((count, width)) * (rng.random((count, width)) < (0.2 if "sparse" in kind else 1))

    model = values(height)
    x = arraystore.save(fast_path, model, sparse="sparse" in kind, tile=(1024, width), keep=1)
    before, given, most_fragments = arraystore.io_stats()["bytes_written"], 0, 0
    for commit in range(commits):
        new, start = values(250 - commit if "shrinking" in kind else 200), rng.integers(height - 250)
        if kind == "appends":
            x.append(new)
            model = np.concatenate([model, new])
        else:
            rows = rng.choice(1000 if "hot" in kind else height, len(new), replace=False)
            key = slice(start, start + len(new)) if "boxes" in kind else rows
            x[key] = model[key] = new
        given += np.count_nonzero(new) * (12 if x.sparse else 8)
        most_fragments = max(most_fragments, x.stats().structure["fragments"] if commit % 4 == 2 else 0)
    assert arraystore.io_stats()["bytes_written"] - before < 12 * given
    assert most_fragments <= 10
    np.testing.assert_array_equal(x[...].toarray() if x.sparse else x[...], model)


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
def test_compact_costs_the_part_that_changed(fast_path, sparse):
    rng = np.random.default_rng(0)
    if sparse:
        shape = 100_000, 40
        columns = rng.integers(1, 1000, shape).cumsum(axis=1)
        data = scipy.sparse.csr_array(
            (rng.random(shape).ravel(), columns.ravel(), np.arange(0, 4_000_001, 40))
        )
    else:
        data = rng.random((100_000, 64))
    x = arraystore.save(fast_path, data)
    stored = x.stats().stored_bytes
    for row in (5, 99_000):
        x[row, 3] = 1
        assert max(moved(x.compact)) < stored / 8
        assert x[row, 3] == 1
    read, written = moved(x.compact)
    assert read < stored / 100 and not written
    x.append(data[:100])
    assert max(moved(x.compact)) < stored / 8


@pytest.mark.parametrize("order", ["row", "column"])
def test_compact_takes_default_tiles_under_a_budget_that_cannot_hold_one(fast_path, order):
    model = np.random.default_rng(0).random((9000, 64))
    x = arraystore.save(fast_path, model, order=order)
    arraystore.configure(memory="8MB")
    for row in (5, 8500, 4000):
        x[row, 3] = model[row, 3] = 1
        advice, done = arraystore.Store(fast_path).stats().advice.compact, x.compact()
        assert done.fragments_after == 1 and done.bytes_written <= advice.bytes_to_write
    np.testing.assert_array_equal(x[...], model)
    np.testing.assert_allclose(x @ model[0], model @ model[0])


def test_the_advice_allows_for_the_catalog_that_compact_rewrites(fast_path):
    x = arraystore.save(fast_path, np.eye(20), attrs={"genes": [f"gene{i}" for i in range(9000)]})
    x[3, 4] = 5
    advice = arraystore.Store(fast_path).stats().advice.compact
    assert 90_000 < x.compact().bytes_written <= advice.bytes_to_write
