"""Moving arrays between a store and other file formats."""

from arraystore.formats.exporter import export_file
from arraystore.formats.importer import import_file

__all__ = ["export_file", "import_file"]
