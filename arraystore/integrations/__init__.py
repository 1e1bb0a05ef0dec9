"""Other frameworks' ways of reading a store. Each is an extra, imported only by name."""
