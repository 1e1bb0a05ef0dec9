"""The update buffer, and the policies that empty it."""
