"""The fragments layout, after TileDB: every write is a fragment, and the newest wins."""

from arraystore.layouts.fragments.layout import Fragments

__all__ = ["Fragments"]
