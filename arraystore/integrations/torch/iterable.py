"""The iterable dataset: a `Loader`, whose batches are dealt out to a DataLoader's workers.

Invariants:
1. Worker w of n yields batches w, w + n, ... of what is left of the epoch. A DataLoader asks its workers in
   turn, so the stream is the loader's own for any n.
2. Passes move the ledger and never the loader, which catches up before it is asked for its position.
3. torchdata saves and restores each worker's copy apart. Such a state holds that worker's next batch.
"""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import repeat
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, Unpack

import torch.utils.data

from arraystore.integrations.torch.allowance import Allowance
from arraystore.integrations.torch.collate import ready_batch
from arraystore.integrations.torch.devices import Device, on_device
from arraystore.integrations.torch.division import Division
from arraystore.integrations.torch.ledger import Counting, Ledger, Position
from arraystore.integrations.torch.tap import Following, Tap, launching
from arraystore.loader import Loader, accelerate
from arraystore.loader.accelerate import Prepared
from arraystore.loader.agreement import FEW
from arraystore.loader.arguments import LoaderOptions, integer
from arraystore.loader.passes import Pass, tracked
from arraystore.model.values import Shaped
from arraystore.runtime.callers import callers
from arraystore.runtime.errors import InvalidError


class _Launch(NamedTuple):
    """What a worker knows of the DataLoader that started it."""

    prepared: Prepared | None
    token: int | None  # of the tap on that DataLoader


class IterableDataset(torch.utils.data.IterableDataset):
    """A `Loader`'s batches as tensors. Each pass is a new epoch, the same for any number of workers.

    It takes `Loader`'s arguments, `batch_size` among them, so the DataLoader needs none. `transform` sees NumPy
    and SciPy batches. `rank` and `world_size` default to those of `torch.distributed`. In a DataLoader that
    Accelerate has prepared, the rows are divided among Accelerate's ranks, once. With `device`, each batch is
    copied there from pinned memory while the one before it is in use.
    """

    def __init__(
        self, *arrays: Shaped, batch_size: int, device: Device = None, **options: Unpack[LoaderOptions]
    ) -> None:
        self._device = None if device is None else torch.device(device)
        self._division = division = Division.of(options)
        options["rank"], options["world_size"] = division.rank, division.world_size
        self._loader = Loader(*arrays, batch_size=batch_size, **options)
        self._ledger, self._allowance = Ledger(None, self._next_pass()), Allowance()
        self._passes = 0  # in this worker
        self._followed: tuple[Position, Pass] | None = None  # the latest pass that this process has seen
        self._restored: Position | None = None  # by torchdata, for this copy's next pass
        self._launch: _Launch | None = None  # only in a worker that was not forked

    @property
    def seed(self) -> int:
        """The seed given, drawn or restored."""
        return self._ledger.positions()[1].seed

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        prepared = self._prepared()
        rank, world_size = self._division.under(prepared)
        return replace(self._loader._sampling, rank=rank, world_size=world_size).batches * _copies(prepared)

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: every worker must join the pass, even one that is never asked for a batch.
        loader, (prepared, token) = self._loader, self._launch or _Launch(self._prepared(), self._token())
        self._division.check(prepared, loader)
        self._allowance.take()
        rank, ranks = self._division.under(prepared)
        name, first, step = [], 0, 1
        counting: Counting = "later" if ranks > 1 else "now"
        if worker := torch.utils.data.get_worker_info():
            self._passes += 1
            name, first, step = (
                [token or worker.seed - worker.id, self._passes],
                worker.id,
                worker.num_workers,
            )
            if token is None:
                counting = "warily" if ranks > 1 and loader._sampling.shuffle else "now"
        restored, self._restored = self._restored, None
        stride = prepared.stride if prepared else 0
        position = self._ledger.begin(name, first, ranks, stride, counting, restored)
        loader._adopt(rank, ranks, position.seed)
        start = restored.batch if restored else position.batch + first
        observe: Callable[[], None] | None
        if worker:
            progress = Pass(position.epoch, start)
            observe = partial(self._note_length, progress) if counting == "warily" else None
            self._followed = position, progress
        else:
            progress, observe = self._follow(position)
        batches = loader._batches(position.epoch, start, step)
        batches = batches if self._device is None else on_device(batches, self._device)
        return _ready(tracked(batches, progress, observe), _copies(prepared))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass the given epoch. A restored place in that same epoch is kept."""
        loader = self._caught_up()
        if (prepared := self._prepared()) and accelerate.beginning_pass():
            # This is Accelerate's own count. It starts from 0 in a resumed run, and skips unfinished passes.
            self._division.check(prepared, loader)
            self._ledger.announce(self._division.under(prepared)[1], prepared.stride)
        else:
            loader.set_epoch(epoch)
            self._seek()

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """The state of a `Loader`, as plain JSON.

        Parameters
        ----------
        batches
            How many the training loop has taken in its current pass. It is needed with workers or Accelerate,
            which run ahead of the loop, unless `set_epoch` or `load_state_dict` has been called since that pass.
        """
        if batches is None and (worker := torch.utils.data.get_worker_info()):
            return self._worker_state(worker.id, worker.num_workers)
        if batches is None and _in_torchdata():
            return self._worker_state(0, 1)
        loader = self._caught_up()
        latest, following = self._ledger.positions()
        position = latest or following
        seen = self._followed[1].current() if self._followed and self._followed[0] == latest else None
        epoch, start = (seen.epoch, seen.start) if seen else (position.epoch, position.batch)
        if batches is not None:
            left, stride = max(loader._sampling_of(epoch).batches - start, 0), position.stride or 1
            if integer("batches", batches, 0) > (most := -(-left // stride)):
                raise InvalidError(f"batches is {batches}, but this pass has only {most}")
            state = loader._state(epoch, start + min(int(batches) * stride, left))
        elif (latest and not seen) or position.stride:
            raise InvalidError(
                "workers and Accelerate run ahead of the training loop, so say how many batches it has taken "
                "in this pass: state_dict(batches=n)"
            )
        else:
            state = loader._state(epoch, start + seen.batches) if seen else loader.state_dict()
        # A resumed run loads the state before the dataset can know that Accelerate will divide it.
        return state | ({"prepared": True} if position.ranks != self._division.world_size else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state saved by a dataset or a `Loader`, with any number of workers."""
        loader, ranks = self._loader, self._division.world_size
        if isinstance(state, Mapping) and state.get("prepared") and isinstance(state.get("order"), Mapping):
            ranks = integer("the state's world_size", state["order"].get("world_size"), 1)
        self._divide(ranks)
        order = state.get("order") if isinstance(state, Mapping) else None
        is_redivided = isinstance(order, Mapping) and order.get("world_size") != ranks
        if is_redivided and _in_torchdata():
            raise InvalidError(
                "a StatefulDataLoader resumes only with the world_size that its state was saved with"
            )
        if (is_redivided or (order and state.get("earlier"))) and self._has_run():
            raise InvalidError(
                "this state began with another world_size, so load it before the dataset's first pass"
            )
        if _in_torchdata():
            loader.load_state_dict(_of_this_worker(state))
            # Even a finished pass is restored, as torchdata decides for itself whether to begin the next.
            self._restored = Position(*loader._position(), loader.seed, ranks)
            self._ledger.advance(self._restored)
        else:
            loader.load_state_dict(state)
            self._seek()

    def _worker_state(self, worker: int, workers: int) -> dict[str, Any]:
        """This copy's place in its own pass, even if the next epoch has been set since the pass began."""
        inherited = torch.utils.data.get_worker_info() and not self._passes
        if self._restored:
            position, batch = self._restored, self._restored.batch
        elif self._followed and not inherited:
            progress = self._followed[1].current()
            position = self._followed[0]._replace(epoch=progress.epoch)
            batch = progress.start + progress.batches * workers
        else:  # a wrapper has not begun the pass yet
            position = self._ledger.positions()[1]
            batch = position.batch + worker
        state = self._loader._state(
            position.epoch, min(batch, replace(self._loader._sampling_of(position.epoch), rank=0).batches)
        )
        return state | {"seed": str(position.seed), "worker": [worker, workers]}

    def _follow(self, position: Position) -> Following:
        """Count the batches of a pass in the training process. Among ranks, that decides if it is an epoch."""
        loader, before = self._loader, self._followed
        progress = (before[1] if before else Pass()).followed_by(position.epoch, position.batch)
        self._followed = position, progress
        if position.ranks == 1:
            return progress, None
        if position.restored:
            loader._agreement.reset()
        advance = partial(self._ledger.advance, position)
        return progress, loader._agreement.follow(
            progress, loader._sampling_of(position.epoch), advance, ahead=position.stride
        )

    def _follow_workers(self, rank: int, name: list[int]) -> Following:
        position = self._ledger.find(name)
        self._loader._adopt(rank, position.ranks, position.seed)
        return self._follow(position)

    def _has_run(self) -> bool:
        """Then workers may live on, and they learn only the epoch and the batch of a state."""
        return self._ledger.positions()[0] is not None and not _in_torchdata()

    def _note_length(self, progress: Pass) -> None:
        if progress.ended or progress.batches == FEW:
            self._ledger.note_long_pass()

    def _prepared(self) -> Prepared | None:
        return accelerate.prepared(self if self._is_plain() else None)

    def _is_plain(self) -> bool:
        """A subclass's own `__iter__` may filter, split or repeat batches, as any wrapper may."""
        return type(self).__iter__ is IterableDataset.__iter__

    def _token(self) -> int | None:
        """That of the tap on the DataLoader that is starting workers for this dataset, if it needs one."""
        iterator, dataset = launching() or (None, None)
        if iterator is None or dataset is not self or not self._is_plain():
            return None
        rank, ranks = self._division.under(self._prepared())
        if (tap := Tap.on(iterator)) is None and ranks > 1 and not torch.utils.data.get_worker_info():
            tap = Tap(iterator, partial(self._follow_workers, rank))
        return tap.token if tap else None

    def _seek(self) -> None:
        self._ledger.seek(self._next_pass())
        if self._followed:
            self._followed[1].closed = True  # so that no later pass is taken for a peek inside it

    def _next_pass(self) -> Position:
        return Position(*self._loader._next_pass(), self._loader.seed, self._loader._sampling.world_size)

    def _divide(self, ranks: int, seed: int | None = None) -> None:
        own = self._division
        self._loader._adopt(
            own.rank if ranks == own.world_size else 0, ranks, self.seed if seed is None else seed
        )

    def _caught_up(self) -> Loader:
        latest, following = self._ledger.positions()
        self._divide((latest or following).ranks, following.seed)
        if latest:
            self._loader._seek(following.epoch, following.batch)
        return self._loader

    def __getstate__(self) -> dict[str, object]:
        # A spawned worker sees neither the process group nor the frames of the DataLoader.
        self._division.check(prepared := self._prepared(), self._loader)
        for_worker = get_spawning_popen() and launching()
        return self.__dict__ | {"_launch": _Launch(prepared, self._token()) if for_worker else None}


def _copies(prepared: Prepared | None) -> int:
    """Where Accelerate keeps one item in n, each batch is offered n times. So a rank reads only its own rows."""
    return prepared.ranks if prepared and prepared.picks else 1


def _ready(batches: Generator[object, None, None], copies: int) -> Iterator[object]:
    with closing(batches):
        for batch in batches:
            yield from repeat(ready_batch(batch), copies)


def _in_torchdata() -> bool:
    """Whether a StatefulDataLoader is saving or restoring the caller, and not merely running its worker."""
    return any(
        frame.f_code.co_name.startswith("try_to_")
        for frame in callers("torchdata.stateful_dataloader.worker")
    )


def _of_this_worker(state: Mapping[str, Any]) -> Mapping[str, Any]:
    worker = torch.utils.data.get_worker_info()
    own = [worker.id, worker.num_workers] if worker else [0, 1]
    if list(state.get("worker", [0, 1])) != own:
        raise InvalidError(
            f"a StatefulDataLoader with {own[1]} workers resumes only from a state that was saved with as many, "
            "and not by arraystore 1.0. Use that number, or go on with dataset.set_epoch(n) and no state"
        )
    return {key: value for key, value in state.items() if key != "worker"}


def _tap_before_fork() -> None:
    if (found := launching()) and isinstance(dataset := found[1], IterableDataset):
        dataset._ledger.leave_other_ranks()
        dataset._token()


os.register_at_fork(before=_tap_before_fork)
