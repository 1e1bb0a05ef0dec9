"""Sparse arrays as lines of text."""
