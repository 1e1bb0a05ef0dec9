"""Moving arrays from other file formats into a store."""

from arraystore.formats.importing import import_file

__all__ = ["import_file"]
