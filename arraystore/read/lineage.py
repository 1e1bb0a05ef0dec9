"""Where values came from, so that a write can tell when it is rewriting its own input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from arraystore.read.snapshot import Snapshot

Axis = tuple[int, range | np.ndarray | None] | None
"""The axis of an input that an axis of the values runs along, and the indices that it takes. None is unknown."""


@dataclass(frozen=True)
class Descent:
    """How values relate to one input. With `same_values`, they are some of its values, rearranged at most."""

    axes: Sequence[Axis] = ()
    same_values: bool = False

    @staticmethod
    def permuting(shape: tuple[int, ...], order: Sequence[int]) -> "Descent":
        return Descent([(axis, range(shape[axis])) for axis in order], same_values=True)

    def picks(self, axis: int, of: int) -> range | np.ndarray | None:
        """The indices of the input's axis `of` that our `axis` takes, if that is what it runs along."""
        found = self.axes[axis] if axis < len(self.axes) else None
        return found[1] if found and found[0] == of else None


@dataclass(frozen=True)
class Lineage:
    inputs: Sequence[Snapshot] = ()
    descent: Callable[[Snapshot], Descent] = lambda _: Descent()

    def of_array(self, store_id: str, name: str) -> list[Snapshot]:
        """The inputs that are versions of this array."""
        return [each for each in self.inputs if (each.origin.store_id, each.origin.name) == (store_id, name)]
