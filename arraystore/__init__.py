"""A transactional store for matrices and tensors larger than memory."""

from typing import TYPE_CHECKING

from arraystore import ops
from arraystore.face.array import Array
from arraystore.face.expression import Expression, compute
from arraystore.face.store import Store, create, open, save
from arraystore.layouts.atmatrix import ATMatrix
from arraystore.layouts.fragments import Fragments
from arraystore.layouts.trees import BTree, LABTree
from arraystore.model.lossy import ErrorBound, Lossy
from arraystore.runtime.budget import configure
from arraystore.runtime.errors import (
    BudgetError,
    ConflictError,
    ConvergenceError,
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
from arraystore.runtime.exports import exports
from arraystore.storage.caches import clear_cache, io_stats
from arraystore.storage.s3.address import S3

if TYPE_CHECKING:
    from arraystore import algorithms
    from arraystore.formats import export_file, import_file
    from arraystore.layouts.trees.keyspace import register_linearization
    from arraystore.loader import Loader, LoaderStats
    from arraystore.storage.cleanup.garbage import VacuumResult
    from arraystore.upkeep.backup import CopyResult
    from arraystore.upkeep.compaction import CompactResult
    from arraystore.upkeep.diff import ArrayDiff, StoreDiff
    from arraystore.upkeep.reports import VerifyResult, VersionInfo
    from arraystore.upkeep.stats import ArrayStats, StoreStats
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "algorithms": "arraystore.algorithms",
            "CopyResult": "arraystore.upkeep.backup",
            "CompactResult": "arraystore.upkeep.compaction",
            "ArrayDiff": "arraystore.upkeep.diff",
            "StoreDiff": "arraystore.upkeep.diff",
            "ArrayStats": "arraystore.upkeep.stats",
            "StoreStats": "arraystore.upkeep.stats",
            "VerifyResult": "arraystore.upkeep.reports",
            "VersionInfo": "arraystore.upkeep.reports",
            "export_file": "arraystore.formats",
            "import_file": "arraystore.formats",
            "register_linearization": "arraystore.layouts.trees.keyspace",
            "Loader": "arraystore.loader",
            "LoaderStats": "arraystore.loader",
            "VacuumResult": "arraystore.storage.cleanup.garbage",
        },
    )

__version__ = "1.0.0"

__all__ = [
    "S3",
    "ATMatrix",
    "Array",
    "ArrayDiff",
    "ArrayStats",
    "BTree",
    "BudgetError",
    "CompactResult",
    "ConflictError",
    "ConvergenceError",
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
    "StoreDiff",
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
