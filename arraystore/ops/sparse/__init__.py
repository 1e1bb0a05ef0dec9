"""Operators on sparse arrays, at a cost that follows their entries."""
