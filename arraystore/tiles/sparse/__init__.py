"""Encodings of scattered cells."""
