"""A transactional store for matrices and tensors larger than memory."""

import importlib
from typing import TYPE_CHECKING, Any

from arraystore import ops
from arraystore.array import Array
from arraystore.encodings.lossy import ErrorBound, Lossy
from arraystore.engine.compaction import CompactResult
from arraystore.engine.reports import ArrayStats, StoreStats, VerifyResult, VersionInfo
from arraystore.errors import (
    BudgetError,
    ConflictError,
    CorruptionError,
    Error,
    ExistsError,
    HistoryWarning,
    InvalidError,
    NotFoundError,
    ReadOnlyError,
    StorageError,
    StoreNotFoundError,
    UnsupportedError,
    VersionExpiredError,
)
from arraystore.layouts.atmatrix import ATMatrix
from arraystore.layouts.fragments import Fragments
from arraystore.layouts.trees import BTree, LABTree, register_linearization
from arraystore.ops.lazy.expression import Expression, compute
from arraystore.storage.budget import clear_cache, configure, io_stats
from arraystore.storage.s3.address import S3
from arraystore.storage.sweeping import VacuumResult
from arraystore.store import Store, create, open, save

if TYPE_CHECKING:
    from arraystore import algorithms
    from arraystore.engine.backup import CopyResult
    from arraystore.formats import export_file, import_file
    from arraystore.loader import Loader, LoaderStats

# Rooms that many programs never enter are imported on first use.
_DEFERRED = {
    "algorithms": "algorithms",
    "CopyResult": "engine.backup",
    "export_file": "formats",
    "import_file": "formats",
    "Loader": "loader",
    "LoaderStats": "loader",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'arraystore' has no attribute {name!r}")
    room = importlib.import_module(f"arraystore.{_DEFERRED[name]}")
    return room if name == _DEFERRED[name] else getattr(room, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_DEFERRED})


__all__ = [
    "S3",
    "ATMatrix",
    "Array",
    "ArrayStats",
    "BTree",
    "BudgetError",
    "CompactResult",
    "ConflictError",
    "CopyResult",
    "CorruptionError",
    "Error",
    "ErrorBound",
    "ExistsError",
    "Expression",
    "Fragments",
    "HistoryWarning",
    "InvalidError",
    "LABTree",
    "Loader",
    "LoaderStats",
    "Lossy",
    "NotFoundError",
    "ReadOnlyError",
    "StorageError",
    "Store",
    "StoreNotFoundError",
    "StoreStats",
    "UnsupportedError",
    "VacuumResult",
    "VerifyResult",
    "VersionExpiredError",
    "VersionInfo",
    "algorithms",
    "clear_cache",
    "compute",
    "configure",
    "create",
    "export_file",
    "import_file",
    "io_stats",
    "open",
    "ops",
    "register_linearization",
    "save",
]
