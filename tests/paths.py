"""Where the checkout is, and the real data sets beside it. Tests of a data set skip if it is missing."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
DATASETS = ROOT.parent / "shared" / "data"
