"""Column groups (CLA): correlated columns share a dictionary of tuples, and each group takes the form that suits it."""

from arraystore.tiles.columns.meta import ID, describe, map_values
from arraystore.tiles.columns.planner import Planner, encode

__all__ = ["ID", "Planner", "describe", "encode", "map_values"]
