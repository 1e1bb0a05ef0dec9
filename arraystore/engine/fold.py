"""`Fold`: a computation as a scan runs it, and the steps of an operator that may take several scans."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from arraystore.engine.sources.source import Source
from arraystore.model.selection import Region
from arraystore.read.parts import Dense, Pages, Sparse
from arraystore.read.pieces import Needs

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

Along = Sequence[tuple[object, int, int]]
"""Arrays that a fold reads only at a piece's own indices: each with its axis, and the source's that it follows."""


class Fold(Needs, ABC, Generic[S, T, R]):
    """Each piece has a state `S`, to which any thread or worker adds its parts. The calling thread merges the
    states into a total `T`, in storage order, and finishes that into the result `R`.

    A fold never changes, and does not refer to its source, so it can be kept for the next call and be pickled.
    NumPy's floating-point warnings are off in all its methods.
    """

    what: str  # for the error that the budget is too small
    shared = 0  # bytes of the total, and of what merging needs, apart from the result
    along: Along = ()
    beside: Sequence[Source] = ()  # other sources that it reads at a piece's rows

    @abstractmethod
    def begin(self) -> T: ...

    @abstractmethod
    def start(self, region: Region, total: T | None) -> S:
        """`total` is None on a cluster. Otherwise the state may be those of its cells that no other piece has."""

    def add(self, state: S, part: Dense) -> None:
        raise NotImplementedError

    def add_pages(self, state: S, part: Pages) -> bool:
        """Only for a fold that needs `encoded`. False, with the state as it was, has the part decoded instead."""
        return False

    def add_cells(self, state: S, part: Sparse) -> None:
        """Only for a sparse source, or a fold that needs `thin`."""
        raise NotImplementedError

    def end(self, state: S) -> S:
        """What goes to `merge`, once all the parts are in."""
        return state

    @abstractmethod
    def merge(self, total: T, state: S) -> None: ...

    @abstractmethod
    def finish(self, total: T) -> R: ...

    def using(self, **operands: object) -> Self:
        """A copy of a prepared fold, with this call's operands."""
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | operands
        return other


class Each(Fold[list[R], None, None]):
    """The plainest fold: `work` makes something of each part, and the calling thread gives it to `combine`.

    With `join`, what one piece makes is joined before it is handed over. `needs` are attributes of a fold.
    """

    def __init__(
        self,
        what: str,
        work: Callable[[Any], R],
        combine: Callable[[R], object] | None = None,
        join: Callable[[R, R], R] | None = None,
        **needs: object,
    ) -> None:
        self.what, self._work, self._combine, self._join = what, work, combine, join
        vars(self).update(needs)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_combine": None}  # it closes over the result, which stays with the caller

    def begin(self) -> None:
        return None

    def start(self, region: Region, total: None) -> list[R]:
        return []

    def add(self, state: list[R], part: Dense | Sparse) -> None:
        made = self._work(part)
        state.append(self._join(state.pop(), made) if self._join and state else made)

    add_cells = add

    def merge(self, total: None, state: list[R]) -> None:
        assert self._combine is not None
        for made in state:
            self._combine(made)

    def finish(self, total: None) -> None:
        return None


class Lane(NamedTuple):
    """A fold on a source. It is `step` of an operator's `steps`, which divide the progress equally."""

    source: Source
    fold: Fold
    step: int = 0
    steps: int = 1
    in_company: bool = (
        False  # other operators began with it, so its pieces stay small after they have finished
    )


Steps = Generator[Lane, Any, R]
"""An operator at work. It yields a lane for each scan that it needs, is sent the fold's result, and returns its own.

So the lanes of several operators can share one scan.
"""
