"""Handing over an operator's result, in memory or as a stored array."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from arraystore.model.schema import Schema
from arraystore.model.values import Write
from arraystore.ops import operands
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.progress import Advance
from arraystore.storage.s3.address import S3
from arraystore.write.copies import Computed


def check_options(operator: str, out: Any, options: dict[str, Any]) -> None:
    if out is None and options:
        raise UnsupportedError(
            f"{operator} got {next(iter(options))!r}, but options of save need out=, the path of the result"
        )
    if out is not None and not (isinstance(out, str | S3) or hasattr(out, "__fspath__")):
        raise UnsupportedError(f"out must be the path of a store, not {type(out).__name__}")


def deliver(result: Computed, like: operands.Inputs, out: Any, options: dict[str, Any]) -> Any:
    """The result as a NumPy array or, given `out`, stored there in one commit."""
    if out is None:
        return result.whole()
    with ExitStack() as started:

        def writes(schema: Schema, folder: str, advance: Advance) -> Iterator[Write]:
            # After an error, the traceback would keep the generator, and with it its reservations.
            found = result.writes(schema, folder, advance)
            if isinstance(found, Generator):
                started.callback(found.close)
            return found

        return operands.save(like, out, replace(result, writes=writes), options)
