"""A transactional store for matrices and tensors larger than memory."""

from typing import TYPE_CHECKING

from arraystore import ops
from arraystore.array import Array
from arraystore.deferring import exports
from arraystore.encodings.lossy import ErrorBound, Lossy
from arraystore.errors import (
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
from arraystore.layouts.atmatrix import ATMatrix
from arraystore.layouts.fragments import Fragments
from arraystore.layouts.trees import BTree, LABTree
from arraystore.ops.lazy.expression import Expression, compute
from arraystore.storage.budget import clear_cache, configure, io_stats
from arraystore.storage.s3.address import S3
from arraystore.store import Store, create, open, save

if TYPE_CHECKING:
    from arraystore import algorithms
    from arraystore.engine.backup import CopyResult
    from arraystore.engine.compaction import CompactResult
    from arraystore.engine.reports import VerifyResult, VersionInfo
    from arraystore.engine.stats import ArrayStats, StoreStats
    from arraystore.formats import export_file, import_file
    from arraystore.layouts.trees.keyspace import register_linearization
    from arraystore.loader import Loader, LoaderStats
    from arraystore.storage.sweeping import VacuumResult
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "algorithms": "arraystore.algorithms",
            "CopyResult": "arraystore.engine.backup",
            "CompactResult": "arraystore.engine.compaction",
            "ArrayStats": "arraystore.engine.stats",
            "StoreStats": "arraystore.engine.stats",
            "VerifyResult": "arraystore.engine.reports",
            "VersionInfo": "arraystore.engine.reports",
            "export_file": "arraystore.formats",
            "import_file": "arraystore.formats",
            "register_linearization": "arraystore.layouts.trees.keyspace",
            "Loader": "arraystore.loader",
            "LoaderStats": "arraystore.loader",
            "VacuumResult": "arraystore.storage.sweeping",
        },
    )

__version__ = "1.0.0"

__all__ = [
    "S3",
    "ATMatrix",
    "Array",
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
