"""The demo, the benchmarks and other programs for developers. They are not installed."""
