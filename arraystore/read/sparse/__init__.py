"""Sparse arrays: listing their entries, reading them as SciPy arrays, and writing them."""
