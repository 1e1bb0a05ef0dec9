"""A node store in memory that records its traffic, and a checker of the tree's invariants."""

import numpy as np

from indexes.btree import COUNT, LEVEL, LOW, OWN_COLUMNS, BTree, Capacity

FIRST, LAST, ADDRESS = range(OWN_COLUMNS, OWN_COLUMNS + 3)


def frozen(array):
    if array is not None:
        array = array.copy()
        array.flags.writeable = False
    return array


class MemoryStore:
    """Its columns are the first and last stored key, as a layout keeps a bounding box, and an address."""

    def __init__(self):
        self.nodes, self.loaded, self.damaged = [], [], set()

    def load_leaf(self, row):
        address = int(row[ADDRESS])
        self.loaded.append(address)
        if address in self.damaged:
            raise OSError(f"node {address} is damaged")
        return self.nodes[address]

    load_inner = load_leaf

    def save_leaf(self, leaf):
        self.nodes.append(type(leaf)(leaf.start, frozen(leaf.keys), frozen(leaf.values)))
        last = leaf.start + len(leaf.values) - 1 if leaf.keys is None else leaf.keys[-1]
        return np.array([leaf.start, last, len(self.nodes) - 1])

    def save_inner(self, table):
        self.nodes.append(frozen(table))
        return np.array([table[0, FIRST], table[-1, LAST], len(self.nodes) - 1])


def new_tree(sparse, dense=0, split="middle", fill=None, **settings):
    fill = np.array(0) if fill is None else fill
    return BTree(MemoryStore(), fill, Capacity(sparse, dense), split, **settings)


def insert_each(tree, keys, root=None):
    for key in keys:
        root = tree.insert(root, int(key), 1)
    return root


def leaf_keys(tree, root):
    return [keys.tolist() for keys, _ in tree.scan(root)]


def check(tree, root, half_full=False):
    """Assert every invariant, reading the nodes directly. Returns the contents of a tree with fill 0."""
    contents = {}

    def visit(row, lo, hi):
        node, before = tree.store.nodes[row[ADDRESS]], len(contents)
        assert lo <= int(row[FIRST]) <= int(row[LAST]) < hi
        if row[LEVEL]:
            size, room = len(node), tree.fanout
            assert (node[:, LEVEL] == row[LEVEL] - 1).all() and size <= room
            assert size > 1 or row is not root
            bounds = [lo, *node[1:, LOW].tolist(), hi]
            for position, child in enumerate(node):
                visit(child, bounds[position], bounds[position + 1])
        else:
            values = node.values.tolist()
            size, room = len(values), tree.capacity.sparse
            if node.keys is None:
                assert size <= tree.capacity.dense and values[0] and values[-1]
                contents.update((node.start + i, value) for i, value in enumerate(values) if value)
            else:
                assert size == len(node.keys) <= room and all(values) and (np.diff(node.keys) > 0).all()
                contents.update(zip(node.keys.tolist(), values, strict=True))
            assert tree.split != "aligned" or lo % tree.capacity.unit == 0
        assert row[COUNT] == len(contents) - before > 0
        assert not half_full or row is root or size >= room // 2

    if root is not None:
        assert root[LOW] == 0
        visit(root, 0, tree.size)
    return contents
