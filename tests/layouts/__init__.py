"""A layout listed here inherits every test that takes the `layout` fixture, or `matrix_layout`."""

from arraystore import BTree, LABTree

TREES = {"btree": BTree, "labtree": LABTree}
LAYOUTS = ["fragments", *TREES]
MATRIX_LAYOUTS = [*LAYOUTS, "atmatrix"]
