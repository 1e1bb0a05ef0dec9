"""The iterable dataset: a `Loader`, whose batches are dealt out to a DataLoader's workers.

Invariants:
1. Worker w of n yields batches w, w + n, ... of what is left of the epoch. A DataLoader asks its workers in
   turn, so the stream is the loader's own for any n.
2. Passes move the ledger and never the loader, which catches up before it is asked for its position.
"""

import copy
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import torch.distributed
import torch.utils.data

from arraystore.errors import InvalidError
from arraystore.integrations.torch.allowance import Allowance
from arraystore.integrations.torch.collating import ready_batch
from arraystore.integrations.torch.ledger import Ledger, Position
from arraystore.loader import Loader
from arraystore.loader.arguments import integer


class IterableDataset(torch.utils.data.IterableDataset):
    """A `Loader`'s batches as tensors. Each pass is a new epoch, the same for any number of workers.

    It takes `Loader`'s arguments, `batch_size` among them, so the DataLoader needs none. `transform` sees NumPy
    and SciPy batches. `rank` and `world_size` default to those of `torch.distributed`.
    """

    def __init__(self, *arrays: Any, batch_size: int, **options: Any) -> None:
        placed = options.keys() >= {"rank", "world_size"} or options.get("world_size") == 1
        self._alone = not placed and not _group()
        self._loader = Loader(*arrays, batch_size=batch_size, **(options if placed else _group() | options))
        self._ledger, self._allowance = Ledger(None, self._next_pass()), Allowance()
        self._passes = 0  # in this worker
        self._taken: dict[Position, int] = {}  # batches of the latest pass in this process, by where it began

    @property
    def seed(self) -> int:
        """The seed given, or the one drawn."""
        return self._loader.seed

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: every worker must join the pass, even one that is never asked for a batch.
        self._check_group()
        self._allowance.take()
        name, first, step = [], 0, 1
        if worker := torch.utils.data.get_worker_info():
            self._passes += 1
            name, first, step = [worker.seed - worker.id, self._passes], worker.id, worker.num_workers
        epoch, start, seed = position = self._ledger.begin(name, first)
        if seed != self.seed:
            self._loader.load_state_dict(self._loader.state_dict() | {"seed": str(seed)})
        self._taken = {position: 0}
        return _counted(self._loader._batches(epoch, start + first, step), self._taken, position)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass the given epoch. A restored place in that same epoch is kept."""
        self._caught_up().set_epoch(epoch)
        self._seek()

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """The state of a `Loader`, as plain JSON.

        Parameters
        ----------
        batches
            How many the training loop has taken in its current pass. It is needed with workers, which run
            ahead of the loop, unless `set_epoch` or `load_state_dict` has been called since that pass.
        """
        loader = copy.copy(self._caught_up())
        latest, following = self._ledger.positions()
        if batches is None and latest and (batches := self._taken.get(latest)) is None:
            raise InvalidError(
                "workers run ahead of the training loop, so say how many batches it has taken in this pass: "
                "state_dict(batches=n)"
            )
        if batches is not None:
            epoch, start, _ = latest or following
            if start + integer("batches", batches, 0) > max(len(self), start):
                raise InvalidError(
                    f"batches is {batches}, but this pass has only {max(len(self) - start, 0)}"
                )
            loader._seek(epoch, start + int(batches))
        return loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state saved by a dataset or a `Loader`, with any number of workers."""
        self._loader.load_state_dict(state)
        self._seek()

    def _seek(self) -> None:
        self._ledger.seek(self._next_pass())
        self._taken = {}

    def _next_pass(self) -> Position:
        return Position(*self._loader._next_pass(), self.seed)

    def _caught_up(self) -> Loader:
        latest, following = self._ledger.positions()
        if latest:
            self._loader._seek(following.epoch, following.batch)
        return self._loader

    def __getstate__(self) -> dict[str, Any]:
        self._check_group()  # a spawned worker cannot see the group
        return self.__dict__

    def _check_group(self) -> None:
        if self._alone and _group().get("world_size", 1) > 1:
            raise InvalidError(
                "this dataset was made before torch.distributed began, so every rank would get the same rows; "
                "make it after init_process_group, or give rank and world_size"
            )


def _counted(
    batches: Generator[Any, None, None], taken: dict[Position, int], position: Position
) -> Iterator[Any]:
    with closing(batches):
        for batch in batches:
            taken[position] += 1
            yield ready_batch(batch)


def _group() -> dict[str, int]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
