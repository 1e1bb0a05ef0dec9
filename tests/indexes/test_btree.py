import tracemalloc

import numpy as np
import pytest

from indexes.btree import LEVEL, LOW, Builder, Capacity
from indexes.splits import STRATEGIES
from tests.indexes.btree_store import ADDRESS, FIRST, LAST, check, insert_each, leaf_keys, new_tree

SHAPES = [(4, 0, "middle"), (5, 0, "aligned"), (1, 3, "aligned"), *((4, 8, split) for split in STRATEGIES)]


def packed(tree, keys):
    return tree.bulk_load([(keys, keys + 1)])


def within(lo, hi):
    return lambda row: lo <= row[FIRST] and row[LAST] < hi


def random_step(tree, root, rng, base, span):
    """Change the tree in some way. Returns the new root and the writes, in which 0 deletes."""
    lo = base + int(rng.integers(span))
    hi = min(lo + 1 + int(rng.integers(rng.choice([3, 30, span]))), base + span)
    values = rng.integers(1, 99, span) * (rng.random(span) < rng.choice([0, 0.2, 0.8, 1]))
    doomed = within(lo, hi) if rng.random() < 0.5 else None
    kind = rng.integers(8)
    if kind == 0:
        return tree.clear(root, lo, hi, doomed=doomed), dict.fromkeys(range(lo, hi), 0)
    if kind == 1:
        root = tree.remove(
            root,
            lambda table: np.flatnonzero((table[:, LAST] >= lo) & (table[:, FIRST] < hi)),
            lambda keys: (keys >= lo) & (keys < hi) & (keys % 3 > 0),
        )
        return root, {key: 0 for key in range(lo, hi) if key % 3}
    if kind == 2:
        return tree.repack(root), {}
    if kind == 3:
        keys = lo + np.arange(hi - lo)
        root = tree.update_run(root, lo, values[: len(keys)], doomed=doomed)
    else:
        keys = base + np.unique(rng.integers(span, size=rng.choice([1, 10, span // 3, 3 * span])))
        root = tree.update(root, keys, values[: len(keys)])
    return root, dict(zip(keys.tolist(), values.tolist(), strict=False))


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("base", [0, 2**63 - 400])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_changes_match_a_dict_and_spare_old_versions(shape, base):
    rng, tree = np.random.default_rng(shape[0] + len(shape[2])), new_tree(*shape, fanout=4)
    root, model, versions = None, {}, []
    for _ in range(120):
        root, writes = random_step(tree, root, rng, base, 400)
        model = {key: value for key, value in (model | writes).items() if value}
        assert check(tree, root) == model
        versions.append((root, model))
        keys = base + rng.integers(400, size=20)
        assert tree.lookup(root, keys).tolist() == [model.get(key, 0) for key in keys.tolist()]
        lo, hi = sorted(keys[:2].tolist())
        scanned = [key for part, _ in tree.scan(root, lo, hi) for key in part.tolist()]
        assert scanned == sorted(key for key in model if lo <= key < hi)
    assert all(check(tree, root) == model for root, model in versions[::10])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(16, 0, "middle"), (16, 32, "aligned")], ids=str)
def test_any_changes_match_lmdb(shape, tmp_path):
    lmdb = pytest.importorskip("lmdb")
    rng, tree, root = np.random.default_rng(0), new_tree(*shape, fanout=5), None
    with lmdb.open(str(tmp_path), sync=False) as env:
        for _ in range(60):
            root, writes = random_step(tree, root, rng, 2**40, 3000)
            with env.begin(write=True) as txn:
                for key, value in writes.items():
                    if value:
                        txn.put(key.to_bytes(8, "big"), bytes([value]))
                    else:
                        txn.delete(key.to_bytes(8, "big"))
                theirs = [(int.from_bytes(key, "big"), value[0]) for key, value in txn.cursor()]
            assert [pair for part in tree.scan(root) for pair in zip(*part, strict=True)] == theirs


def test_the_worked_insertion():
    tree = new_tree(4)
    root = insert_each(tree, [41, 42, 45, 46, 47])
    # A B+-tree copies the separator up, where a B-tree moves it.
    assert leaf_keys(tree, root) == [[41, 42], [45, 46, 47]]
    assert [row[LOW] for row in tree.leaves_in(root)] == [0, 45]


def test_a_short_leaf_borrows_and_then_merges():
    tree = new_tree(4)
    root = tree.delete(insert_each(tree, range(10, 70, 10)), 10)
    assert leaf_keys(tree, root) == [[20, 30], [40, 50, 60]]
    root = tree.delete(root, 20)
    assert leaf_keys(tree, root) == [[30, 40, 50, 60]] and root[LEVEL] == 0


@pytest.mark.parametrize("order", ["random", "up", "down"])
def test_nodes_stay_half_full_until_nothing_is_left(order):
    rng, tree = np.random.default_rng(0), new_tree(4, fanout=4)
    keys = (10 * rng.permutation(200)).tolist()
    root = insert_each(tree, keys)
    keys = keys if order == "random" else sorted(keys, reverse=order == "down")
    while keys:
        assert set(check(tree, root, half_full=True)) == set(keys)
        root = tree.delete(root, keys.pop(0))
    assert root is None


def test_reads_take_one_node_for_each_level():
    tree = new_tree(4, fanout=4)
    root, loaded = packed(tree, np.arange(0, 2048, 2)), tree.store.loaded
    assert tree.get(root, 1000) == 1001 and len(loaded) == root[LEVEL] + 1 == 5
    for find in (tree.leaves(root, np.array([1001])), tree.leaves_in(root, 1001, 1002)):
        loaded.clear()
        assert len(list(find)) == 1 and len(loaded) == 4
    loaded.clear()
    keys = np.random.default_rng(0).integers(2048, size=500)
    assert (tree.home(root, keys) == keys // 8 * 8).all() and len(loaded) == len(set(loaded))
    assert all(isinstance(tree.store.nodes[address], np.ndarray) for address in loaded)
    rows = tree.leaves_in(root, wanted=lambda table: np.flatnonzero(table[:, LAST] > 2035))
    assert [row[LOW] for row in rows] == [2032, 2040]


def test_a_batch_loads_and_saves_each_node_once():
    tree = new_tree(4, fanout=4)
    root = packed(tree, np.arange(0, 2048, 2))
    before = len(tree.store.nodes)
    root = tree.update(root, np.arange(1, 2048, 6), np.ones(342))
    assert sorted(tree.store.loaded) == list(range(before))
    tree.store.loaded.clear()
    list(tree.scan(root))
    assert sorted(tree.store.loaded) == list(range(before, len(tree.store.nodes)))


def test_deleting_what_is_absent_writes_nothing():
    tree = new_tree(4, fanout=4)
    root = packed(tree, np.arange(0, 200, 2))
    before = len(tree.store.nodes)
    assert tree.update(root, np.arange(1, 200, 2), np.zeros(100)) is root
    assert tree.delete(root, 7) is root and len(tree.store.nodes) == before


@pytest.mark.parametrize("kept", [0, 1, 1000])
@pytest.mark.parametrize("form", ["keys", "run", "doomed"])
@pytest.mark.parametrize(("lo", "hi"), [(40, 48), (32, 64), (128, 264), (0, 512)])
def test_overwritten_nodes_are_not_loaded_and_need_no_neighbour(lo, hi, form, kept):
    tree = new_tree(4, fanout=4, size=512)
    root = packed(tree, np.arange(0, 512, 2))
    model = check(tree, root)
    tables = [node for node in tree.store.nodes if isinstance(node, np.ndarray)]
    rows = np.concatenate([root[None], *tables])
    tree.store.damaged = {row[ADDRESS] for row in rows if within(lo, hi)(row)}
    keys = np.arange(lo, hi, 2 if form == "doomed" else 1)
    values = 7 * (np.arange(len(keys)) < kept)
    if form == "run":
        root = tree.update_run(root, lo, values)
    else:
        root = tree.update(root, keys, values, doomed=within(lo, hi) if form == "doomed" else None)
    assert not tree.store.damaged & set(tree.store.loaded)
    assert all(isinstance(tree.store.nodes[address], np.ndarray) for address in tree.store.loaded)
    model.update(zip(keys.tolist(), values.tolist(), strict=True))
    assert check(tree, root) == {key: value for key, value in model.items() if value}


def test_a_damaged_neighbour_is_left_alone_but_never_read_as_fill():
    tree = new_tree(4)
    root = packed(tree, np.arange(0, 16, 2))
    tree.store.damaged = {list(tree.leaves_in(root))[1][ADDRESS]}
    root = tree.clear(root, 0, 5)
    assert tree.get(root, 6) == 7
    with pytest.raises(OSError, match="damaged"):
        tree.get(root, 8)
    with pytest.raises(OSError, match="damaged"):
        tree.insert(root, 9, 1)


@pytest.mark.parametrize("count", [1, 4, 5, 16, 17, 64, 65, 1000])
def test_bulk_loading_fills_every_leaf_but_the_last(count):
    tree, keys = new_tree(4, fanout=4), 3 * np.arange(count)
    root = tree.bulk_load((part, part + 1) for part in np.array_split(keys, 7))
    assert check(tree, root) == dict(zip(keys, keys + 1, strict=True))
    assert all(len(leaf) == 4 for leaf in leaf_keys(tree, root)[:-1])


@pytest.mark.parametrize("work", ["repack", "thin"])
def test_a_pass_holds_only_a_few_leaves(work):
    tree = new_tree(1000)
    keys = np.arange(200_000)
    root = packed(tree, keys)
    keys = keys[keys % 5 < 3]
    zeros = np.zeros_like(keys)
    tree.store.save_leaf = lambda leaf: np.zeros(3, np.int64)
    tracemalloc.start()
    tree.repack(root) if work == "repack" else tree.update(root, keys, zeros)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 16_000


def test_bad_batches_and_settings_are_refused():
    tree = new_tree(4, size=10)
    for keys, message in (
        ([2, 1], "increase"),
        ([1, 1], "increase"),
        ([-1, 1], "0 to 9"),
        ([1, 10], "0 to 9"),
    ):
        with pytest.raises(ValueError, match=message):
            tree.update(None, keys, [1, 1])
    with pytest.raises(ValueError, match="one value for each key"):
        tree.update(None, [1, 2], [1])
    with pytest.raises(ValueError, match="0 to 9"):
        tree.update_run(None, 9, [1, 1])
    builder = Builder(tree)
    builder.add([5], [1])
    with pytest.raises(ValueError, match="from each batch to the next"):
        builder.add([5], [1])
    with pytest.raises(ValueError, match="use one of aligned"):
        new_tree(4, split="left")
    with pytest.raises(ValueError, match="fanout"):
        new_tree(4, fanout=1)
    with pytest.raises(ValueError, match="dense capacity"):
        Capacity(8, 4)
