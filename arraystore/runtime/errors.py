"""Every error derives from `Error` and from the built-in that a Python user would catch."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any


class Error(Exception):
    """Base class of arraystore's errors."""

    def __copy__(self) -> "Error":
        """Without the traceback, whose frames hold pins. The default takes it along once Dask is imported."""
        other = type(self)(*self.args)
        other.__dict__.update(self.__dict__)
        return other


class CorruptionError(Error, OSError):
    """Stored bytes are damaged or missing. The message names the file.

    When `verify` raises it, `regions` gives the keys of the damaged parts of each array in the newest version.
    """

    regions: Mapping[str, list[tuple[slice, ...]]] = MappingProxyType({})


class ConflictError(Error, RuntimeError):
    """Another writer changed what this transaction depends on. Nothing was committed."""


class VersionExpiredError(Error, LookupError):
    """The version was removed by `vacuum`, or its store was replaced."""


class StoreNotFoundError(Error, FileNotFoundError):
    """There is no store at the location."""


class NotFoundError(Error, KeyError):
    """The store has no such array, tag or version."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the sentence in quotes


class ExistsError(Error, FileExistsError):
    """The array, tag or location is already taken."""


class ReadOnlyError(Error, PermissionError):
    """The handle cannot write."""


class StorageError(Error, OSError):
    """The file system failed or refused, as on a full disk. `errno` gives the cause."""


class BudgetError(Error, MemoryError):
    """The work does not fit in the memory budget."""


class ConvergenceError(Error, RuntimeError):
    """A solver did not converge within its default limit, or diverged. `result` holds its last iterate."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class InvalidError(Error, ValueError):
    """An argument or an input file has a value that cannot be used."""


class UnsupportedError(Error, TypeError):
    """A type, dtype, operation or stored format that this release does not handle."""


class HistoryWarning(UserWarning):
    """Old versions take several times the space of the live data."""
