"""Coordinates to tiles."""
