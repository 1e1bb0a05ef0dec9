"""Vacuum: expiring versions, and deleting what nothing needs."""
