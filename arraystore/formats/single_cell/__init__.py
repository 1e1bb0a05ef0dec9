"""AnnData, in HDF5 and Zarr, and the files of 10x Genomics."""
