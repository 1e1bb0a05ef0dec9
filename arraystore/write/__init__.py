"""Transactions, the update buffer, conflicts and rebasing."""
