"""Damage stores in many ways, and check that each read gives the right data or names the damaged file."""
