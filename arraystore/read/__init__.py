"""Snapshots, NumPy's indexing rules, and the sources, pieces and parts of a scan."""
