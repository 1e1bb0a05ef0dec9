"""File access, blocks, versions, the pool and vacuum. Knows nothing of arrays."""
