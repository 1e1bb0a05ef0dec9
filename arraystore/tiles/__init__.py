"""Values to page bytes and back. Each encoding's loops are in the file of the same name in kernels/."""
