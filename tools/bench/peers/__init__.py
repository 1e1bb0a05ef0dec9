"""The systems that are raced. Each is a module here with `SYSTEMS`, a list of its configurations."""

import importlib

from tools.bench.peers.system import System

PEERS = ("zarr", "tiledb", "tensorstore", "h5py", "blosc2", "lance", "memmap")


def load_systems(peer: str) -> list[System]:
    return importlib.import_module(f"{__name__}.{peer}").SYSTEMS
