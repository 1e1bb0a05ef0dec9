"""The engine. An expression runs as scans, and a scan hands the parts of a source to folds."""
