"""Which epoch each pass over a dataset is, agreed among processes that PyTorch gives no way to talk.

Workers hold copies of the dataset, and the training process is not told when they start a pass. So the
position lives in a small temporary file, whose lock dies with its holder.

Invariants:
1. The first worker to start a pass takes the next position and moves it on by an epoch, unless the
   training process follows the pass and will decide that. The pass's other workers get the same position,
   even if `seek` has been called since.
2. A pass is known by its tap's token or its workers' base seed, and by how many passes they have made. Seeds
   may repeat, so a worker that has already joined such a pass is starting a new one.
3. The process that made the file removes it. A rank that inherits another process's file makes its own.
"""

import fcntl
import json
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, Literal, NamedTuple, SupportsIndex

from arraystore.loader.agreement import doubtful_pass
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.ranks import distributed, loader_workers

_REMEMBERED = 16  # passes, by which a persistent worker may lag

# When a pass uses up its epoch: as it begins, at `advance`, or as it begins but never after a short pass.
Counting = Literal["now", "later", "warily"]


class Position(NamedTuple):
    epoch: int
    batch: int
    seed: int  # a loaded state may change it under persistent workers
    ranks: int = 1  # among which the epoch is divided, and so what `batch` counts
    stride: int = 0  # under Accelerate, the batches that one step of the training loop takes
    number: int = 0  # tells passes from the same place apart
    restored: bool = False  # by torchdata

    def next_epoch(self) -> "Position":
        return Position(self.epoch + 1, 0, self.seed, self.ranks)


class Ledger:
    def __init__(self, latest: Position | None, position: Position) -> None:
        self._create({"next": position, "latest": latest, "passes": [], "begun": 0, "short": False})

    def _create(self, record: dict[str, Any]) -> None:
        self._owner = os.getpid()
        descriptor, self._path = tempfile.mkstemp(prefix="arraystore-epoch-", suffix=".json")
        weakref.finalize(self, _remove, self._path, self._owner)
        with open(descriptor, "w") as file:
            json.dump(record, file)

    def leave_other_ranks(self) -> None:
        """Ranks that were started with one dataset would otherwise use up each other's epochs."""
        if self._owner != os.getpid() and distributed() and not loader_workers():
            with self._locked() as record:
                self._create(record)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """A worker shares the file. Any other copy goes its own way."""
        self.leave_other_ranks()
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (Ledger, self.positions())

    def positions(self) -> tuple[Position | None, Position]:
        """Where the latest pass began, unless `seek` came after it, and where the next will."""
        with self._record() as record:
            return record["latest"] and Position(*record["latest"]), Position(*record["next"])

    def seek(self, position: Position) -> None:
        with self._record() as record:
            record.update(next=position, latest=None, short=False)

    def announce(self, ranks: int, stride: int) -> None:
        """Say how Accelerate divides the next pass. The training loop may ask before a worker has begun it."""
        with self._record() as record:
            record.update(next=_divided(Position(*record["next"]), ranks, stride), latest=None)

    def advance(self, position: Position) -> None:
        """The pass that began there has used up its epoch."""
        with self._record() as record:
            record["next"] = position.next_epoch()

    def note_long_pass(self) -> None:
        with self._record() as record:
            record["short"] = False

    def find(self, name: list[int]) -> Position:
        with self._record() as record:
            return Position(*_named(record, name)["position"])

    def begin(
        self,
        name: list[int],
        worker: int,
        ranks: int = 1,
        stride: int = 0,
        counting: Counting = "now",
        restored: Position | None = None,
    ) -> Position:
        """Where the pass of this name begins. `restored` is this worker's own place, which overrides the record."""
        with self._record() as record:
            found = _named(record, name)
            if not found or worker in found["workers"]:
                if counting == "warily" and record["short"] and not restored:
                    raise doubtful_pass()
                position = _divided(restored or Position(*record["next"]), ranks, stride)
                record["begun"] += 1
                position = position._replace(number=record["begun"], restored=bool(restored))
                found = {"name": name, "workers": [], "position": position}
                record["passes"] = [*record["passes"], found][-_REMEMBERED:]
                record.update(latest=position, short=counting == "warily" and not restored)
                if counting != "later" or restored:
                    record["next"] = position.next_epoch()
            position = Position(*found["position"])
            if restored and restored.epoch != position.epoch:
                raise InvalidError(
                    "this state has workers in different epochs, because a wrapper had not begun the pass in all "
                    "of them; make its __iter__ call iter(dataset) at once, and not inside a generator"
                )
            if restored and restored.batch < position.batch:  # the pass goes on from the earliest
                position = record["latest"] = found["position"] = position._replace(batch=restored.batch)
            found["workers"].append(worker)
            return position

    def _record(self) -> AbstractContextManager[dict[str, Any]]:
        self.leave_other_ranks()
        return self._locked()

    @contextmanager
    def _locked(self) -> Iterator[dict[str, Any]]:
        with open(self._path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                record = json.loads(before := file.read())
                yield record
                # One write and no truncation, so a worker that is killed leaves a whole record.
                os.pwrite(file.fileno(), json.dumps(record).encode().ljust(len(before)), 0)
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if another thread has forked


def _named(record: dict[str, Any], name: list[int]) -> dict[str, Any]:
    return next((each for each in reversed(record["passes"]) if each["name"] == name), {})


def _divided(position: Position, ranks: int, stride: int) -> Position:
    if position.batch and position.ranks != ranks:
        raise InvalidError(
            f"the state was saved in an epoch that was divided into {position.ranks} shares, and this pass has "
            f"{ranks}; use Accelerate's prepare() and dispatch_batches as the saved run did, or call set_epoch "
            "with the next epoch"
        )
    return position._replace(ranks=ranks, stride=stride)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        Path(path).unlink(missing_ok=True)
