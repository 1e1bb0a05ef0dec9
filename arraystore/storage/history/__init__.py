"""The chain of versions: finding, pinning, tagging and adding to it."""
