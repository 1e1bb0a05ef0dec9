"""Where the public operators meet arrays and expressions. This room lies below those, and knows them as `Operand`."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.ops.reductions.reducers import Reducer
from arraystore.read.indexing.masks import unmasked
from arraystore.read.lineage import Descent, Lineage
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.write.copies import Computed
from arraystore.write.sparse.batches import Batches

T = TypeVar("T")


class Operand(Protocol):
    """A stored array, its transpose `x.T`, or an expression."""

    _is_lazy: ClassVar[bool]

    def lazy(self) -> Any: ...

    @property
    def _turned(self) -> "Operand | None":
        """The matrix of which this is the transpose, if it is one."""

    def _source(self, client: object = None) -> Source: ...

    def _reduced(self, make: Callable[[np.dtype], Reducer], axis: int | None, keepdims: bool) -> Any: ...

    def _save_like(
        self, path: Any, data: object, options: dict[str, Any], made_from: Lineage | None
    ) -> Any: ...


def is_operand(value: object) -> TypeGuard[Operand]:
    return hasattr(value, "_save_like")


def source(x: Operand | Source, operator: str, client: object = None) -> Source:
    """An operand as this thread sees it now, on a Dask client if one is given."""
    if isinstance(x, Source):
        return x
    if not is_operand(x):
        raise UnsupportedError(
            f"{operator} takes a stored array or an expression, not {type(x).__name__}; "
            "store it with arraystore.save first"
        )
    return x._source(client)


def matrix(x: Operand | Source, operator: str, client: object = None) -> Source:
    found = source(x, operator, client)
    if len(found.shape) != 2:
        raise InvalidError(f"{operator} takes a matrix, not an array of shape {found.shape}")
    return found


def local(x: Operand | Source, operator: str) -> Source:
    """For an operator that does not run as scans."""
    found = source(x, operator)
    if found.cluster:
        raise UnsupportedError(
            f"{operator} cannot run on a Dask client; use the array without on(), or its to_dask()"
        )
    return found


def any_source(x: Operand | ArrayLike, operator: str) -> Source:
    """For labels and targets, which may also be in memory."""
    return source(x, operator) if is_operand(x) else InMemory(unmasked(x))


class Inputs(NamedTuple):
    """What an operator's result is made from. `handle` is any one of its operands."""

    handle: Operand
    lineage: Lineage

    @staticmethod
    def of(handle: Operand, *operands: object, descent: Descent | None = None) -> "Inputs":
        """`descent` holds for the operands that are stored arrays as they are."""
        sources = [x for x in operands if isinstance(x, Source)]
        known = descent if descent and all(x.stored or not x.snapshots for x in sources) else Descent()
        return Inputs(
            handle, Lineage([snapshot for x in sources for snapshot in x.snapshots], lambda _: known)
        )

    def save(self, out: object, data: object, options: Mapping[str, object]) -> Any:
        """`arraystore.save(out, data, **options)`."""
        with ExitStack() as started:
            if isinstance(data, Computed):
                data = replace(data, writes=_closed_with(started, data.writes))
            elif isinstance(data, Batches):
                data = replace(data, batches=_closed_with(started, data.batches))
            return self.handle._save_like(out, data, dict(options), self.lineage)


def _closed_with(stack: ExitStack, start: Callable[..., Iterator[T]]) -> Callable[..., Iterator[T]]:
    """After an error, the traceback would keep a generator, and with it its reservations."""

    def started(*arguments: object) -> Iterator[T]:
        found = start(*arguments)
        if isinstance(found, Generator):
            stack.callback(found.close)
        return found

    return started
