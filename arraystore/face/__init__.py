"""What users hold: arrays, stores and expressions."""
