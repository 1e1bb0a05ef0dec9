"""The nodes of an expression."""
