"""Tables from any source, as Arrow batches, and the arrays that hold them in a store."""
