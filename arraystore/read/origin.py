"""Where values came from, so that a write can tell when it is rewriting its own input."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from arraystore.read.catalog.entries import Entry

if TYPE_CHECKING:
    from arraystore.read.snapshot import Snapshot


class Refreshed(Protocol):
    def start_afresh(self) -> None: ...


@dataclass(frozen=True)
class Origin:
    """`entry` is the committed array. `handle` is None if the version was chosen, as with `version=`."""

    store_id: str
    name: str
    entry: Entry | None
    handle: weakref.ref[Refreshed] | None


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
    inputs: Sequence["Snapshot"] = ()
    descent: Callable[["Snapshot"], Descent] = lambda _: Descent()

    def of_array(self, store_id: str, name: str) -> list["Snapshot"]:
        """The inputs that are versions of this array."""
        found = [(each, each.origin) for each in self.inputs if each.origin]
        return [each for each, origin in found if (origin.store_id, origin.name) == (store_id, name)]
