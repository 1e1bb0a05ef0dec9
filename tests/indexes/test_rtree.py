import numpy as np
import pytest

from indexes.rtree import Builder, RTree

# A row is two lows, two highs, the item count, one more weight, and a pointer.
COUNT, WEIGHT, POINTER = 4, 5, 6


class Nodes:
    def __init__(self):
        self.saved, self.loads = [], 0

    def load(self, entry):
        self.loads += 1
        return self.saved[entry[POINTER]]

    def refusal(self, entry, reason):
        return RecursionError(reason)

    def save(self, node):
        node = node.copy()
        node.flags.writeable = False
        self.saved.append(node)
        return np.array([len(self.saved) - 1])


def meeting(lo, hi):
    return lambda table: np.flatnonzero(((table[:, :2] < hi) & (table[:, 2:4] > lo)).all(axis=1))


def built(lo, hi, fanout):
    count = len(lo)
    items = np.column_stack([lo, hi, np.ones(count, int), np.arange(count) % 7, np.arange(count)])
    tree = RTree(Nodes(), rank=2, weights=2, fanout=fanout)
    builder = Builder(tree)
    for item in items:
        builder.add(item)
    root = builder.finish()
    return tree, items[:0] if root is None else root[None], items


def checked_items(tree, entries):
    """The items under the entries, checking each node against its entry on the way."""
    items = []
    for entry in entries.tolist():
        if entry[COUNT] == 1:
            items.append(entry)
            continue
        node = tree.nodes.saved[entry[POINTER]]
        assert 2 <= len(node) <= tree.fanout
        assert entry[:POINTER] == [*node[:, :2].min(0), *node[:, 2:4].max(0), *node[:, COUNT:POINTER].sum(0)]
        items += checked_items(tree, node)
    return items


@pytest.mark.parametrize("count", [0, 1, 2, 4, 5, 16, 17, 63, 200])
@pytest.mark.parametrize("fanout", [2, 4, 256])
def test_searches_and_edits_match_a_list(count, fanout):
    rng = np.random.default_rng(count)
    lo = rng.integers(0, 100, (count, 2))
    tree, first, items = built(lo, lo + rng.integers(1, 15, lo.shape), fanout)
    root, model = first, items

    def change(row):
        kind = row[POINTER] % 3
        return row if kind == 0 else None if kind == 1 else row + np.array([0, 0, 1, 0, 0, 5, 2])

    for _ in range(12):
        corner = rng.integers(0, 100, 2)
        wanted = meeting(corner, corner + rng.integers(1, 50, 2))
        assert checked_items(tree, root) == model.tolist()
        assert np.array_equal(tree.search(root, wanted), model[wanted(model)])
        root = tree.edit(root, wanted, change)
        rows = [change(row) if len(wanted(row[None])) else row for row in model]
        model = np.array([row for row in rows if row is not None], int).reshape(-1, 7)
    assert checked_items(tree, first) == items.tolist()


def test_only_the_paths_needed_are_read_and_copied():
    lo = np.repeat(np.arange(256), 2).reshape(-1, 2)
    tree, root, items = built(lo, lo + 1, 4)
    nodes, one = tree.nodes, meeting(100, 101)
    before = len(nodes.saved)
    assert np.array_equal(tree.search(root, one), items[100:101])
    assert nodes.loads == 4
    assert tree.edit(root, one, lambda row: row) is root
    tree.edit(root, one, lambda row: None)
    assert len(nodes.saved) == before + 4
    nodes.loads = 0
    rest = tree.edit(root, meeting(0, 128), lambda row: row, doomed=lambda row: row[2] <= 128)
    assert nodes.loads == 1
    assert checked_items(tree, rest) == items[128:].tolist()


def test_a_cycle_raises():
    tree = RTree(Nodes(), rank=2, weights=2)
    root = np.array([[0, 0, 9, 9, 2, 0, 0]])
    tree.nodes.save(root)
    with pytest.raises(RecursionError):
        tree.search(root, meeting(0, 9))
    with pytest.raises(RecursionError, match="node twice"):
        tree.edit(root, meeting(0, 9), lambda row: None)
