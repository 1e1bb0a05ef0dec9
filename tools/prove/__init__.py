"""Long runs that put the promises to the test. Each module is a command: `python -m tools.prove.NAME --help`."""
