"""Following, in the training process, how many batches its loop takes from a DataLoader's workers.

Workers run ahead of the loop, so they cannot tell a peek from a pass, and PyTorch tells the dataset nothing.
So when a DataLoader starts workers for a dataset that has several ranks, two methods of that one iterator are
wrapped. If it cannot be found, the workers count passes themselves, and refuse after a short one.
"""

import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from arraystore.loader.accelerate import sharded
from arraystore.loader.passes import Pass
from arraystore.runtime.callers import callers

_MODULES = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_NEEDED = ("_workers", "_dataset", "_reset", "_next_data")

Following = tuple[Pass, Callable[[], None] | None]  # a pass, and what to call whenever it moves


def launching() -> tuple[Iterator[object], object] | None:
    """The DataLoader's iterator that is starting a worker, or that forked this one, and its dataset."""
    for frame in callers(*_MODULES):
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if owner is not None and all(hasattr(owner, name) for name in _NEEDED):
            return owner, sharded(owner._dataset)
    return None


class Tap:
    """`follow` is given the name of each pass, which is `token` and its number, once a worker has begun it."""

    def __init__(self, iterator: Iterator[object], follow: Callable[[list[int]], Following]) -> None:
        self.token, self._follow = secrets.randbits(63), follow
        self._passes = 0
        self._following: Following | None = None
        # A strong reference would make a cycle, and workers stop only when their iterator is freed.
        self._iterator: Callable[[], Any] = weakref.ref(iterator)
        weakref.finalize(iterator, self._close)
        vars(iterator).update(_arraystore_tap=self, _reset=self._reset, _next_data=self._next_data)

    @staticmethod
    def on(iterator: Iterator[object]) -> "Tap | None":
        return vars(iterator).get("_arraystore_tap")

    def _reset(self, *arguments: object, **options: object) -> None:
        self._close()
        self._passes += 1
        iterator = self._iterator()
        type(iterator)._reset(iterator, *arguments, **options)

    def _next_data(self) -> object:
        iterator = self._iterator()
        try:
            batch = type(iterator)._next_data(iterator)
        except StopIteration:
            self._note(ended=True)
            raise
        self._note(ended=False)
        return batch

    def _note(self, *, ended: bool) -> None:
        self._following = self._following or self._follow([self.token, self._passes])
        progress, observe = self._following
        progress.batches += not ended
        progress.ended = progress.closed = ended
        if observe:
            observe()

    def _close(self) -> None:
        if self._following:
            self._following[0].closed = True
        self._following = None
