"""`Aggregate`: a node that gathers many blocks, such as a reduction, a product or a whole result.

It goes over a `domain`. If its `reduced` axes lie within a row, each block of it is complete, and it streams like
any other node. Otherwise it is held: a fold works it out whole, in an earlier pass than any that uses it.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from arraystore.engine.fold import Steps
from arraystore.engine.graph.indices import Dim, Index, Kept, length
from arraystore.engine.graph.nodes import Node
from arraystore.runtime.job import Job

Held = Mapping[Node, np.ndarray]
"""The results of earlier passes."""


class Aggregate(Node):
    domain: tuple[Dim, ...]
    reduced: tuple[int, ...] = ()
    along: int  # the axis of the domain that a pass follows
    domain_tile: tuple[int, ...]
    domain_wide: bool
    label: str
    has_blocks = True  # whether it has block steps, where it does not go through entries
    is_monotone = False  # whether it is exact, and never falls as a value of its child rises
    over_fill = False  # whether it takes a dense child as entries over a fill

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        """The children's blocks for a block of the domain."""
        return [(self.children[0], index)]

    def term(self, blocks: list[np.ndarray]) -> np.ndarray:
        """What its fold is given for those blocks."""
        return blocks[0]

    def known_steps(self, job: Job) -> Steps[object] | None:
        """Steps that take its values from statistics, and read little or nothing."""
        return None

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object] | None:
        """Steps that give its values from a stored array's own parts, where that is faster than from blocks.

        Unless it is `alone` in its pass, blocks that the others decode anyway are better than decoding again.
        """
        return None

    def block_steps(self, held: Held, job: Job) -> Steps[object]:
        """Steps that give its values from the blocks of a pass."""
        raise NotImplementedError

    @property
    def of_entries(self) -> bool:
        """Whether its pass goes through entries. It then has direct steps."""
        return self.over_fill or any(child.sparse for child in self.children)

    @property
    def least_rows(self) -> int:
        """That a block of its pass should have."""
        return 1

    def signature(self) -> Hashable:
        return self.label, self.reduced

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        own = iter(index)
        return self.inputs(
            tuple(range(length(n)) if a in self.reduced else next(own) for a, n in enumerate(self.domain))
        )

    def _place(self, lead: int | None, tile: Sequence[int], *, hold: bool = False) -> None:
        kept = [axis for axis in range(len(self.domain)) if axis not in self.reduced]
        self.shape = tuple(self.domain[axis] for axis in kept)
        self.along, self.domain_tile = lead or 0, tuple(tile)
        self.domain_wide = any(child.wide for child in self.children)
        if hold or self.of_entries or lead not in kept or (self.domain_wide and not self.filtered):
            self.held = True
        else:
            self._follow(kept.index(self.along), [tile[axis] for axis in kept] if tile else ())


class Values(Aggregate):
    """A pass over every cell of its child."""

    label = "values"

    def __init__(self, child: Node) -> None:
        self.children, self.domain, self.dtype = (child,), child.shape, child.dtype
        self._place(child.lead, child.tile, hold=True)
        if any(isinstance(dim, Kept) for dim in self.shape):
            self.domain_wide = False  # the rows that a mask keeps are joined whole
