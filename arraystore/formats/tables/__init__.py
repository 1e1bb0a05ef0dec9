"""Tables of named columns: delimited text and Parquet."""
