"""What a scan can read: stored arrays, and dense or sparse expressions."""
