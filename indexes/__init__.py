"""Index structures. They do no I/O and know nothing of arraystore."""
