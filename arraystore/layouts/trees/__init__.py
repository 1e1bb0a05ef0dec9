"""The "btree" and "labtree" layouts: an array as a tree from linear keys to values."""

from arraystore.layouts.trees.keyspace import register_linearization
from arraystore.layouts.trees.settings import BTree, LABTree

__all__ = ["BTree", "LABTree", "register_linearization"]
