"""Writing the entries of sparse arrays."""
