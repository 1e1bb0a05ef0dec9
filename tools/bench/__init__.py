"""The benchmarks. `python -m tools.bench --help` says how to run them."""
