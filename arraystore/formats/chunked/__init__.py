"""Chunked array formats: HDF5 and its relatives, Zarr and TileDB."""
