"""Lossy encodings.

Values are rounded once, as they enter a transaction (`rounder`). Tiles then store exactly what they are
given (`pages`), so merging, compacting and rebasing cannot add error.
"""

from arraystore.tiles.lossy.pages import NAMES, Placement, encode

__all__ = ["NAMES", "Placement", "encode"]
