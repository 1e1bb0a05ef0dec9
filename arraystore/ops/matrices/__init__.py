"""`matmul` of two matrices that may both be larger than memory."""
