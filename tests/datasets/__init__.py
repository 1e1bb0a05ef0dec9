"""Text and ragged arrays, axis names, labels and categories."""
