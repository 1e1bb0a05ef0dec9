"""A layout listed here inherits every test that takes the `layout` fixture."""

from arraystore import BTree, LABTree

TREES = {"btree": BTree, "labtree": LABTree}
LAYOUTS = ["fragments", *TREES]
