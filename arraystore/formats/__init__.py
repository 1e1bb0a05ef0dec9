"""Moving arrays between a store and other file formats."""

from arraystore.formats.exporting import export_file
from arraystore.formats.importing import import_file

__all__ = ["export_file", "import_file"]
