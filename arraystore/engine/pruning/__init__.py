"""What the statistics in the index settle, so that a pass need not read it."""
