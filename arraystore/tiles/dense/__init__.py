"""Encodings of boxes of values."""
