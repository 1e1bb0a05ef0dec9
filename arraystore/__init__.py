"""A transactional store for matrices and tensors larger than memory."""

from arraystore import algorithms, ops
from arraystore.array import Array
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
from arraystore.formats import export_file, import_file
from arraystore.layouts.fragments import Fragments
from arraystore.layouts.trees import BTree, LABTree, register_linearization
from arraystore.loader import Loader
from arraystore.ops.lazy.expression import Expression, compute
from arraystore.storage.budget import clear_cache, configure, io_stats
from arraystore.storage.vacuum import VacuumResult
from arraystore.store import Store, create, open, save

__all__ = [
    "Array",
    "ArrayStats",
    "BTree",
    "BudgetError",
    "CompactResult",
    "ConflictError",
    "CorruptionError",
    "Error",
    "ExistsError",
    "Expression",
    "Fragments",
    "HistoryWarning",
    "InvalidError",
    "LABTree",
    "Loader",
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
