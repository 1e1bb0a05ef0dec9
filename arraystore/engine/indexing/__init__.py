"""NumPy's indexing rules, reduced to outer reads, point reads, boxes and cells."""

from arraystore.engine.indexing.reading import Reader, read, read_outer
from arraystore.engine.indexing.sources import as_source, is_sliceable
from arraystore.engine.indexing.writing import outer_writes, writes

__all__ = ["Reader", "as_source", "is_sliceable", "outer_writes", "read", "read_outer", "writes"]
