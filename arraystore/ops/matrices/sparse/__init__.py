"""`matmul` where an operand is sparse."""
