"""Reductions along any axes."""
