"""What a handle stands on: its version, its transactions and its reads."""
