"""The nodes through which an expression makes a temporary file, and reads it."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from arraystore.engine.fold import Steps
from arraystore.engine.graph.aggregates import Aggregate, Held, Values
from arraystore.engine.graph.indices import Index, length
from arraystore.engine.graph.nodes import Constant, Node
from arraystore.engine.graph.sparse_nodes import whole_values
from arraystore.engine.sources.evaluated import Evaluated
from arraystore.engine.sources.of_nodes import direct, feed_of
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.runtime.job import Job


class OfSources(Aggregate):
    """A held aggregate whose steps read its children as sources. They have no uncounted mask."""

    has_blocks = False

    def __init__(self, children: Sequence[Node], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.children, self.domain, self.dtype = children, children[0].shape, dtype
        self.reduced = tuple(range(len(self.domain)))
        self._place(children[0].lead, children[0].tile, hold=True)
        self.shape = shape

    @property
    def of_entries(self) -> bool:
        return self.children[0].sparse

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object]:
        return self.steps([_source(child, held) for child in self.children], job)

    def steps(self, sources: Sequence[Source], job: Job) -> Steps[object]:
        raise NotImplementedError


def _source(node: Node, held: Held) -> Source:
    if node.sparse:
        return feed_of(node, held)
    if node.held or isinstance(node, Constant):
        return InMemory(whole_values(node, held))
    return direct(node) or Evaluated(Values(node), held, counted=True)


class Spooling(OfSources):
    """Its one cell is the spool, or the spilled feed, that `make` gives for its sources. It keeps that for life."""

    def __init__(
        self,
        label: str,
        children: Sequence[Node],
        make: Callable[..., Steps[object]],
        options: tuple[Hashable, ...],
    ) -> None:
        super().__init__(children, (), np.dtype(object))
        self.label, self._make, self._options = label, make, options
        self._spool: object = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_spool": None}

    def signature(self) -> Hashable:
        return self.label, self._options

    def known_steps(self, job: Job) -> Steps[object] | None:
        return self.steps((), job) if self._spool else None

    def steps(self, sources: Sequence[Source], job: Job) -> Steps[object]:
        if self._spool is None:
            self._spool = yield from self._make(*sources, job, *self._options)
        return self._spool


class Spooled(Node):
    """The values in a `Spooling`'s spool, which has the shape of its first child."""

    def __init__(self, spooling: Spooling, dtype: np.dtype) -> None:
        self.children, self.shape, self.dtype = (spooling,), spooling.domain, dtype
        self._follow(0, tuple(map(length, self.shape)))
        self.streams = True

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        return [(self.children[0], ())]

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        return blocks[0].item().read(index)
