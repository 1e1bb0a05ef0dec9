"""The registry of suites. A new suite is a module here that fits `Suite`, and its name in `SUITES`."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tools.bench.report import Report

SUITES = (
    "main",
    "limits",
    "splits",
    "policies",
    "trees",
    "tables",
    "prices",
    "algebra",
    "engine",
    "dense",
    "functions",
    "pruning",
    "catalog",
    "texts",
    "models",
    "sizes",
    "updates",
    "commits",
    "sparse",
    "spgemm",
    "tensors",
    "loader",
    "windows",
    "cubes",
    "planes",
    "toc",
    "sgd",
    "solvers",
    "s3",
    "cluster",
    "importing",
)


@dataclass(frozen=True)
class Settings:
    folder: Path  # empty, and removed afterwards
    scale: float
    peers: tuple[str, ...]
    works: tuple[str, ...]


class Suite(Protocol):
    PEERS: Sequence[str]
    WORKS: Sequence[str]

    def run(self, settings: Settings) -> Report: ...


def load_suite(name: str) -> Suite:
    return importlib.import_module(f"{__name__}.{name}")
