"""A layout listed here inherits every test that takes the `layout` fixture."""

LAYOUTS = ["fragments", "btree", "labtree"]
