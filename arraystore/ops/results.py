"""Handing over an operator's result, in memory or as a stored array."""

from collections.abc import Mapping
from typing import Any

from arraystore.ops import operands
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.progress import Progress
from arraystore.storage.disk.local import Location
from arraystore.storage.s3.address import S3
from arraystore.write.copies import Computed


def check_options(operator: str, out: object, options: Mapping[str, object]) -> None:
    if out is None and options:
        raise UnsupportedError(
            f"{operator} got {next(iter(options))!r}, but options of save need out=, the path of the result"
        )
    if out is not None and not (isinstance(out, str | S3) or hasattr(out, "__fspath__")):
        raise UnsupportedError(f"out must be the path of a store, not {type(out).__name__}")


def deliver(
    result: Computed, like: operands.Inputs, out: Location | None, options: Mapping[str, object]
) -> Any:
    """The result as a NumPy array or, given `out`, stored there in one commit."""
    return result.whole() if out is None else like.save(out, result, options)


def deliver_lazy(
    expression: Any, out: Location | None, progress: Progress | None, options: Mapping[str, object]
) -> Any:
    """The same for an expression, which runs on its arrays' cluster if they have one."""
    if out is None:
        return expression.compute(progress=progress)
    return expression._save_like(out, expression, {**options, "progress": progress}, None)
