"""The seam to the operating system, and its local form."""
