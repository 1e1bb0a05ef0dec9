"""Datasets in a store, and a store as a lazy Dataset. xarray imports `backend` whenever it lists its engines."""
