"""A reader of stores, written from docs/format.md alone. It never imports arraystore.

It is slow and holds whole arrays in memory. If it needs a fact that the page lacks, mend the page.
"""

from .arrays import read_cells, read_dense, read_items, tiles_of
from .store import Folder

__all__ = ["Folder", "read_cells", "read_dense", "read_items", "tiles_of"]
