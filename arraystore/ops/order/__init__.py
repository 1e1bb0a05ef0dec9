"""What rests on the order of values: quantiles, sorting, distinct values, counts and searches."""
