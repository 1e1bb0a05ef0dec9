"""Compaction, copies, statistics and advice."""
