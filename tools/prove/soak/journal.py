"""The log of what was acknowledged: a file for each actor, which outlasts a kill of its process."""

import os
import time
from pathlib import Path

import numpy as np

ENTRY = np.dtype([("time", "f8"), ("life", "i8"), ("number", "i8"), ("version", "i8"), ("extra", "i8")])
"""`life` counts restarts. `extra` is the conflicts that a writer met, a ticket, or the row where an append landed."""

SAMPLE = np.dtype(
    [
        ("time", "f8"),
        ("memory", "f8"),
        ("allocated", "f8"),
        ("objects", "f8"),
        ("threads", "f8"),
        ("descriptors", "f8"),
    ]
)


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name}.log"


def add(folder: Path, name: str, *fields: float, dtype: np.dtype = ENTRY) -> None:
    with _path(folder, name).open("ab", buffering=0) as file:
        file.truncate(file.tell() - file.tell() % dtype.itemsize)  # what a kill left of an entry
        file.write(np.array((time.time(), *fields), dtype).tobytes())


def read(folder: Path, name: str, *, last: bool = False, dtype: np.dtype = ENTRY) -> np.ndarray:
    """All the entries, or at most the last one."""
    try:
        count = os.path.getsize(_path(folder, name)) // dtype.itemsize
    except FileNotFoundError:
        return np.empty(0, dtype)
    first = max(count - 1, 0) if last else 0
    return np.fromfile(_path(folder, name), dtype, count - first, offset=first * dtype.itemsize)
