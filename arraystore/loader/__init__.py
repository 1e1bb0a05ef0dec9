"""Mini-batches from stored arrays."""

from arraystore.loader.loader import Loader

__all__ = ["Loader"]
