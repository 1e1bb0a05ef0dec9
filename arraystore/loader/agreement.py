"""Keeping ranks on the same epoch, although each counts its own passes.

Ranks on different epochs take shares of different orders, so some rows come twice and others never.

1. A pass uses up its epoch at its second batch, or at its end. So one rank may peek at a batch.
2. A pass that stops after a few batches may be one rank's longer look, or a short epoch of them all. Unless
   ranks communicated during it, no later pass may go further: short epochs have one length, and a look does not.
3. Ranks that begin passes between the same two collective operations run them together. They compare those
   epochs through the store of `torch.distributed`, for which no rank has to wait.
4. `set_epoch`, or a loaded state, settles all doubt. An order that is not random needs only rule 1.
"""

import math
import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from arraystore.loader.epoch import Sampling
from arraystore.loader.passes import Pass
from arraystore.runtime import ranks
from arraystore.runtime.errors import InvalidError

FEW = 8  # batches in a look, and peeks in a row
REMEDY = "call set_epoch(n) with the same n on every rank before each epoch"

# Ranks know a loader by its order, and by how many with that order were used before it.
_used: Counter[str] = Counter()
_names: "WeakKeyDictionary[Agreement, str]" = WeakKeyDictionary()


@dataclass(slots=True, eq=False)
class _Trial:
    progress: Pass
    sampling: Sampling
    turn: int
    ahead: int  # batches that a wrapper takes before the training loop asks for them
    mark: int | None  # collective operations before the pass, if they can be counted
    chosen: bool = False  # its epoch, by the user
    counted: bool = False
    joint: bool = False  # a collective operation ran during it

    @property
    def doubtful(self) -> bool:
        progress, left = self.progress, self.sampling.batches - self.progress.start
        return not (progress.ended or self.joint) and progress.batches < min(FEW, left)


class Agreement:
    """One loader's part, on one rank."""

    def __init__(self) -> None:
        self._turn = self._peeks = 0
        self._most = math.inf  # batches in a pass, by rule 2
        self._last: _Trial | None = None  # that counted, in this turn
        self._untold: _Trial | None = None  # to the other ranks, since a later pass may share its mark

    def reset(self) -> None:
        """The user has chosen the next epoch, so passes under way must not move it."""
        self._turn += 1
        self._peeks, self._most, self._last, self._untold = 0, math.inf, None, None

    def follow(
        self, progress: Pass, sampling: Sampling, advance: Callable[[], None], ahead: int = 0
    ) -> Callable[[], None]:
        """What to call after each batch and at the end. It calls `advance` once the pass uses up its epoch."""
        trial = _Trial(progress, sampling, self._turn, ahead, _collectives(sampling))
        return partial(self._observe, trial, advance)

    def _observe(self, trial: _Trial, advance: Callable[[], None]) -> None:
        progress = trial.progress
        if trial.turn != self._turn:
            return
        if not (trial.counted or progress.ended or progress.batches > 1 + trial.ahead):
            self._peeks += progress.batches == 1
            if self._peeks > FEW and trial.sampling.shuffle:
                raise InvalidError(
                    f"{FEW} passes in a row took one batch each. Among ranks that is a peek, which gives the "
                    f"same batch every time; keep one iterator and call next() on it, or {REMEDY}"
                )
            return
        self._peeks = 0
        if not trial.counted:
            self._count(trial)
            advance()
        if progress.batches > self._most:
            raise doubtful_pass()
        if self._untold is trial and _collectives(trial.sampling) not in (trial.mark, None):
            trial.joint, self._untold = True, None
            self._compare(trial)

    def _count(self, trial: _Trial) -> None:
        last, untold = self._last, self._untold
        if last and trial.sampling.shuffle:
            if last.progress.epoch == trial.progress.epoch:
                raise InvalidError(f"two passes began together, so both got the same epoch; {REMEDY} or pass")
            if last.doubtful:
                self._most = min(self._most, last.progress.batches)
        trial.counted, trial.chosen = True, last is None and self._turn > 0
        self._last, self._untold = trial, None if trial.mark is None else trial
        if untold and untold.mark != trial.mark:
            self._compare(untold)

    def _compare(self, trial: _Trial) -> None:
        """The first rank leaves its epoch in the store, and each later one checks its own against it."""
        if not (group := ranks.distributed()):
            return
        sampling, epoch = trial.sampling, trial.progress.epoch
        if self not in _names:
            order = f"{sampling.seed}/{sampling.samples}/{sampling.batch_size}"
            _used[order] += 1
            _names[self] = f"{order}/{_used[order]}"
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives its workers
        key = f"arraystore/{restarts}/{_names[self]}/{trial.mark}"
        try:
            store = group.distributed_c10d._get_default_store()
            first = store.compare_set(key, "", f"{sampling.rank} {epoch} {trial.chosen:d}")
        except RuntimeError:  # the rank that serves the store has finished
            return
        rank, theirs, chosen = map(int, first.split())
        if theirs != epoch and not (chosen and trial.chosen):
            raise InvalidError(
                f"rank {sampling.rank} ran epoch {epoch} beside epoch {theirs} of rank {rank}, so rows were "
                f"repeated and missed. One of them has made a pass alone; {REMEDY}"
            )


def doubtful_pass() -> InvalidError:
    return InvalidError(
        "an earlier pass stopped after a few batches. If only this rank made it, the ranks would now shuffle "
        f"differently, and repeat and miss rows; {REMEDY}"
    )


def _collectives(sampling: Sampling) -> int | None:
    """How many this rank has issued. Every rank counts the same at the same point of its main thread."""
    group = ranks.distributed()
    if (
        group
        and sampling.shuffle
        and group.get_world_size() == sampling.world_size
        and threading.current_thread() is threading.main_thread()
    ):
        with suppress(RuntimeError, AttributeError):  # not every backend counts them
            return group.group.WORLD._get_sequence_number_for_group()
    return None
