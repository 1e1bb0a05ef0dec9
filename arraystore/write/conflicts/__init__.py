"""Finding out whether a write rests on something that has changed."""
