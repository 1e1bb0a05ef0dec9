"""Feeds malformed stores and files, with sound checksums, to the decoders and parsers."""
