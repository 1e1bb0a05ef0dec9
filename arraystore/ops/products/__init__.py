"""Products of a source with vectors in memory, and with itself."""
