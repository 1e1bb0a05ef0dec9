"""Mini-batches from stored arrays."""

from arraystore.loader.loader import Loader, LoaderStats

__all__ = ["Loader", "LoaderStats"]
