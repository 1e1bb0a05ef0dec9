"""The "btree" and "labtree" layouts: an array as a tree from linear keys to values.

Only the settings are imported here. The rest waits until a tree is used.
"""

from arraystore.layouts.trees.settings import BTree, LABTree

__all__ = ["BTree", "LABTree"]
