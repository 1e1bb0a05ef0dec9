"""Snapshots and reading them, transactions, and the update buffer."""
