"""Stores in S3 buckets. Only `address` is imported before one is opened."""
