"""NumPy's indexing rules, reduced to outer reads, point reads, boxes and cells."""
