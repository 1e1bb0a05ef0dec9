"""Lossy encodings.

Values are rounded once, as they enter a transaction (`rounding`). Tiles then store exactly what they are
given (`pages`), so merging, compacting and rebasing cannot add error.
"""

from arraystore.model.lossy import FORMATS, ErrorBound, Lossy, error_bound, option
from arraystore.tiles.lossy.pages import ENCODINGS, Placement, encode

__all__ = ["ENCODINGS", "FORMATS", "ErrorBound", "Lossy", "Placement", "encode", "error_bound", "option"]
