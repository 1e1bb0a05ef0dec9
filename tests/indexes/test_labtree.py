import ml_dtypes
import numpy as np
import pytest
from scipy.stats import hypergeom

from indexes.btree import COUNT, LOW, Capacity
from indexes.splits import STRATEGIES, expected_inserts, pieces
from tests.indexes.btree_store import check, insert_each, leaf_keys, new_tree

ORDERS = {
    "sequential": np.arange(1024),
    "transposed": np.arange(1024).reshape(32, 32).T.ravel(),
    "random": np.random.default_rng(0).permutation(1024),
}


def count_leaves(tree, root):
    return len(list(tree.leaves_in(root)))


def lows(keys, hi, capacity, strategy):
    return [low for low, _ in pieces(np.array(keys), 0, hi, capacity, strategy)]


def expectation(b1, b2, d1, d2):
    t = np.arange(1, min(b1 + b2, d1 + d2) + 1)[:, None]
    j = np.arange(b1 + 1)
    # SciPy's `pmf` takes seconds for large populations, where `logpmf` is quick.
    return np.exp(hypergeom.logpmf(j, d1 + d2, d1, t)).sum(where=j >= t - b2)


@pytest.mark.parametrize(
    ("order", "in_middle"),
    # The random figure depends on the draw.
    [("sequential", 255), ("transposed", 233), ("random", pytest.approx(178, abs=8))],
)
def test_the_worked_leaf_counts(order, in_middle):
    for split, expected in (("aligned", 128), ("middle", in_middle)):
        tree = new_tree(8, split=split)
        assert count_leaves(tree, insert_each(tree, ORDERS[order])) == expected


@pytest.mark.parametrize("batches", [1, 7, 1003])
def test_aligned_cuts_leave_no_dead_space(batches):
    tree, root = new_tree(5, 10, "aligned", size=1003), None
    for keys in np.array_split(np.random.default_rng(0).permutation(1003), batches):
        root = tree.update(root, np.sort(keys), np.ones(len(keys)))
    for version in (root, tree.repack(root)):
        leaves = [tree.store.load_leaf(row) for row in tree.leaves_in(version)]
        assert len(leaves) == 101 and all(leaf.keys is None for leaf in leaves)


def test_a_leaf_switches_format_and_splits_only_when_neither_fits():
    tree = new_tree(4, 8, "aligned")
    root = insert_each(tree, [10, 100])
    assert tree.store.load_leaf(root).keys.tolist() == [10, 100]
    root = insert_each(tree, [11, 13, 14, 16, 9], tree.delete(root, 100))
    leaf = tree.store.load_leaf(root)
    assert (leaf.start, leaf.keys, leaf.values.tolist()) == (9, None, [1, 1, 1, 0, 1, 1, 0, 1])
    assert leaf_keys(tree, tree.insert(root, 17, 1)) == [[9, 10, 11, 13, 14], [16, 17]]
    root = tree.insert(tree.clear(root, 10, 14), 100, 1)
    assert tree.store.load_leaf(root).keys.tolist() == [9, 14, 16, 100]


def test_aligned_takes_the_multiple_nearest_the_median():
    assert lows([1, 9, 17, 25, 33], 99, Capacity(4), "aligned") == [0, 16]
    assert lows([1, 9, 19, 25, 33], 99, Capacity(4), "aligned") == [0, 20]
    assert lows([0, 1, 2, 3, 50], 99, Capacity(4), "aligned") == [0, 4]


def test_off_dense_detaches_a_window_at_either_end():
    capacity = Capacity(10)
    assert lows([*range(7), 20, 30, 40, 50], 100, capacity, "off_dense") == [0, 10]
    assert lows([20, 30, 40, 50, *range(93, 100)], 100, capacity, "off_dense") == [0, 90]
    assert lows([*range(6), 15, 20, 30, 40, 50], 100, capacity, "off_dense") == [0, 5]


def test_the_expected_inserts_are_the_hypergeometric_sum():
    assert expected_inserts(*np.array([[2], [3], [5], [6]])) == pytest.approx(4.12987, abs=1e-5)
    cases = np.random.default_rng(0).integers(9, size=(4, 200))
    assert expected_inserts(*cases) == pytest.approx([expectation(*case) for case in cases.T])
    large = np.array([[60], [80], [40_000], [55_000]])
    assert expected_inserts(*large) == pytest.approx(expectation(*large[:, 0]))


def ratio(b1, b2, d1, d2):
    return min(b / d if d else np.inf for b, d in ((b1, d1), (b2, d2)))


@pytest.mark.parametrize(("strategy", "score"), [("balanced_ratio", ratio), ("defer_next", expectation)])
def test_the_optimizing_strategies_match_a_search_of_every_cut(strategy, score):
    rng = np.random.default_rng(0)
    for hi in range(7, 40):
        keys = np.sort(rng.choice(hi, 7, replace=False))
        scores = {}
        for cut in range(keys[0] + 1, keys[-1] + 1):
            left = int((keys < cut).sum())
            scores[cut] = score(6 - left, 6 - (7 - left), cut - left, hi - cut - (7 - left))
        assert scores[lows(keys, hi, Capacity(6), strategy)[1]] == pytest.approx(max(scores.values()))


def test_the_shortlist_of_defer_next_loses_little():
    rng = np.random.default_rng(0)
    for power in (1, 2, 4):
        keys = np.sort(
            rng.choice(np.unique((3000 * rng.random(9000) ** power).astype(int))[:-500], 201, False)
        )
        cuts = np.arange(keys[0] + 1, keys[-1] + 1)
        left = keys.searchsorted(cuts)
        scores = expected_inserts(200 - left, left - 1, cuts - left, 3000 - cuts - (201 - left))
        assert scores[lows(keys, 3000, Capacity(200), "defer_next")[1] - cuts[0]] >= 0.99 * scores.max()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_real_capacities_and_batches_that_overflow_many_times(strategy):
    rng, tree, root = np.random.default_rng(0), new_tree(2048, 4096, strategy, size=2**40), None
    model = {}
    for span, count in ((2**40, 40_000), (60_000, 30_000), (2**40, 500), (60_000, 90_000), (2**40, 30_000)):
        keys = np.unique(rng.integers(span, size=count))
        root = tree.update(root, keys, keys + 1)
        model.update(zip(keys.tolist(), (keys + 1).tolist(), strict=True))
    assert check(tree, root) == model
    assert count_leaves(tree, root) < 2 * len(model) / 2048


def test_small_leaves_merge_at_aligned_bounds():
    tree = new_tree(4, 8, "aligned")
    root = tree.update_run(None, 0, np.ones(32))
    keys = np.flatnonzero(np.arange(32) % 8)
    root = tree.update(root, keys, np.zeros(len(keys)))
    assert [(row[LOW], row[COUNT]) for row in tree.leaves_in(root)] == [(0, 2), (16, 2)]


@pytest.mark.parametrize("dense", [0, 8])
@pytest.mark.parametrize("dtype", ["i1", "f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "c16", "M8[s]"], ids=str)
@pytest.mark.parametrize("fill_byte", [0, 0xFF])
def test_every_bit_survives_and_only_the_fills_bits_delete(dtype, fill_byte, dense):
    # For floats, the fill is 0.0 or a NaN, and the values include -0.0 and other NaNs.
    width = np.dtype(dtype).itemsize
    raw = np.full((3 * width + 3, width), fill_byte, np.uint8)
    raw[1 + 2 * np.arange(width), np.arange(width)] ^= 0x80
    raw[-1, 0] ^= 1
    values = raw.view(dtype)[:, 0]
    tree, keys = new_tree(4, dense, "aligned", fill=values[:1].reshape(())), np.arange(len(values))
    for root in (tree.update(None, keys, values), tree.update_run(None, 0, values)):
        assert root[COUNT] == width + 1
        assert tree.lookup(tree.repack(root), keys).tobytes() == raw.tobytes()
