"""What the operators need of a cluster."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from concurrent.futures import Future
    from pickle import Pickler

import numpy as np

Frames = tuple[bytes, list[np.ndarray]]  # a pickle, and the buffers that were kept out of it


class Cluster(Protocol):
    """Processes that can open the same stores."""

    def size(self) -> int:
        """How many workers there are now: at least one."""

    def pickler(self) -> "type[Pickler]":
        """One that takes closures."""

    def start(self, place: int, function: Callable[[Frames], object], argument: Frames) -> "Future":
        """Call `function` on a worker, and again on another if that one is lost.

        One `place` means one worker for as long as the workers stay the same.
        """
