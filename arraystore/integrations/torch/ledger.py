"""Which epoch each pass over a dataset is, agreed among processes that PyTorch gives no way to talk.

Workers hold copies of the dataset, and the training process is not told when they start a pass. So the
position lives in a small temporary file, whose lock dies with its holder.

Invariants:
1. The first worker to start a pass takes the next position and moves it on by an epoch. The pass's other
   workers get the same position, even if `seek` has been called since.
2. A pass is known by its workers' base seed and by how many passes they have made. Seeds may repeat, so a
   worker that has already joined such a pass is starting a new one.
3. The process that made the file removes it.
"""

import fcntl
import json
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple

_REMEMBERED = 16  # passes, by which a persistent worker may lag


class Position(NamedTuple):
    epoch: int
    batch: int
    seed: int  # a loaded state may change it under persistent workers


class Ledger:
    def __init__(self, latest: Position | None, position: Position) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="arraystore-epoch-", suffix=".json")
        weakref.finalize(self, _remove, self._path, os.getpid())
        with open(descriptor, "w") as file:
            json.dump({"next": position, "latest": latest, "passes": []}, file)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A worker shares the file. Any other copy goes its own way."""
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (Ledger, self.positions())

    def positions(self) -> tuple[Position | None, Position]:
        """Where the latest pass began, unless `seek` came after it, and where the next will."""
        with self._record() as record:
            return record["latest"] and Position(*record["latest"]), Position(*record["next"])

    def seek(self, position: Position) -> None:
        with self._record() as record:
            record["next"], record["latest"] = position, None

    def begin(self, name: list[int], worker: int) -> Position:
        """Where the pass of this name begins."""
        with self._record() as record:
            found = next((each for each in reversed(record["passes"]) if each["name"] == name), None)
            if found is None or worker in found["workers"]:
                found = {"name": name, "workers": [], "position": record["next"]}
                record["passes"] = [*record["passes"], found][-_REMEMBERED:]
                epoch, _, seed = record["latest"] = record["next"]
                record["next"] = epoch + 1, 0, seed
            found["workers"].append(worker)
            return Position(*found["position"])

    @contextmanager
    def _record(self) -> Iterator[dict[str, Any]]:
        with open(self._path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                record = json.loads(before := file.read())
                yield record
                # One write and no truncation, so a worker that is killed leaves a whole record.
                os.pwrite(file.fileno(), json.dumps(record).encode().ljust(len(before)), 0)
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if another thread has forked


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        Path(path).unlink(missing_ok=True)
