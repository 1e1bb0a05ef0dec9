"""The benchmarks. `python -m tools.bench --help` says how to run them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
