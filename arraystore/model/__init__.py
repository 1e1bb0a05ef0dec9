"""What an array is: schemas, selections and values."""
