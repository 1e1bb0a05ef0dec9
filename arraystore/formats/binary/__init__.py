"""NumPy's files, raw bytes and LMDB."""
