"""The kinds of work. Each is a generator that does one round at a time, and yields what to log for it."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

import arraystore
from arraystore import ConflictError, Store, VersionExpiredError
from tools.prove.soak import journal, model
from tools.prove.soak.model import require

Rounds = Iterator[tuple[int, int, int]]  # the number, version and extra of a journal entry


@dataclass(frozen=True)
class Actor:
    role: str
    index: int  # among those of its role
    folder: Path
    life: int = 0

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"

    @property
    def store(self) -> Path:
        return self.folder / "soak.arr"


def writer(actor: Actor, rng: Random) -> Rounds:
    store, conflicts = Store(actor.store, "r+"), 0
    while True:
        try:
            with store.transaction():
                number = int(store["ledger"][actor.index]) + 1
                account, giver, taker, amount = model.move_of(actor.index, number)
                x = store[model.ACCOUNTS[account]]
                for row, change in ((giver, -amount), (taker, amount)):
                    # Every cell is written, so two transactions on one row always conflict.
                    x[row] = model.dense(x[row]) + change * model.PATTERN
                store["ledger"][actor.index] = number
        except ConflictError:
            conflicts += 1
            continue
        yield number, store.version, conflicts
        conflicts = 0


def appender(actor: Actor, rng: Random) -> Rounds:
    x = arraystore.open(actor.store, "r+", name="events")
    for number in itertools.count(1):
        start = x.append(model.batch(actor.index, actor.life, number))
        yield number, x.version, start


def _retried(store: Store, work: Callable[[int], int]) -> Rounds:
    for number in itertools.count(1):
        with suppress(ConflictError):
            extra = work(number)
            yield number, store.version, extra


def counter(actor: Actor, rng: Random) -> Rounds:
    """A read and then a write, with no transaction, from a handle that is usually behind."""
    store = Store(actor.store, "r+")

    def draw(_: int) -> int:
        store["counter"][0] = ticket = int(store["counter"][0]) + 1
        return ticket

    return _retried(store, draw)


def ranker(actor: Actor, rng: Random) -> Rounds:
    """Each reads every cell and writes only its own, which invites write skew."""
    store = Store(actor.store, "r+")

    def draw(_: int) -> int:
        with store.transaction():
            store["ranks"][actor.index] = ticket = int(store["ranks"][:].max()) + 1
            time.sleep(rng.random() / 50)
        return ticket

    return _retried(store, draw)


def indexer(actor: Actor, rng: Random) -> Rounds:
    store = Store(actor.store, "r+")

    def add(number: int) -> int:
        with store.transaction():
            store["starts"].append([start := store["tokens"].append(model.document(number))])
            time.sleep(rng.random() / 50)
        return int(start)

    return _retried(store, add)


def reader(actor: Actor, rng: Random) -> Rounds:
    for number in itertools.count(1):
        yield number, _read(actor, rng), 0


def _read(actor: Actor, rng: Random) -> int:
    acknowledged = [
        journal.read(actor.folder, f"writer-{index}", last=True) for index in range(model.WRITERS)
    ]
    with Store(actor.store) as store:
        ledger = model.check_accounts(store)
        for count, last in zip(ledger, acknowledged, strict=True):
            require((last["number"] <= count).all(), f"version {store.version} lacks an acknowledged commit")
        if rng.random() < 0.2:  # outlast a vacuum, and read from the disk again
            time.sleep(0.5)
            if actor.index % 2:
                arraystore.clear_cache()
            require(np.array_equal(model.check_accounts(store), ledger), "a snapshot changed")
        model.check_documents(store)
        x = store["events"]
        start = max(len(x) - 500, 0)
        model.check_events(x[start:], np.arange(start, len(x)))
        older = rng.choice(store["ledger"].history()).version
        with suppress(VersionExpiredError), Store(actor.store, version=older) as old:
            behind = model.check_accounts(old) <= ledger
            require(older > store.version or behind.all(), "an older version is ahead")
        return store.version


def loader(actor: Actor, rng: Random) -> Rounds:
    for number in itertools.count(1):
        yield number, _load(actor, rng), 0


def _load(actor: Actor, rng: Random) -> int:
    with arraystore.open(actor.store, name="events") as x:
        while not len(x):
            time.sleep(0.05)
            x.refresh()
        wanted, seen = sorted(rng.sample(range(len(x)), min(len(x), 1000))), []
        for rows, positions in arraystore.Loader(
            x, np.arange(len(x)), batch_size=100, shuffle=True, indices=wanted
        ):
            model.check_events(rows, positions)
            seen += positions.tolist()
            if rng.random() < 0.05:
                return x.version  # an abandoned epoch must give back its threads and memory too
        require(sorted(seen) == wanted, "an epoch did not give each row once")
        return x.version


def compactor(actor: Actor, rng: Random) -> Rounds:
    for number in itertools.count(1):
        with Store(actor.store, "r+") as store:
            result = store.compact()
        yield number, result.version, result.bytes_written


def vacuum(actor: Actor, rng: Random) -> Rounds:
    """It also keeps a tag for a few rounds at a time, and verifies."""
    for number in itertools.count(1):
        with Store(actor.store, "r+") as store:
            removed = store.vacuum(keep=rng.randint(1, 5)).versions_removed
            if actor.name not in store.tags:
                store.tag(actor.name)
            elif rng.random() < 0.3:
                with Store(actor.store, version=actor.name) as tagged:
                    store.untag(actor.name)
                    removed += store.vacuum(keep=1).versions_removed
                    model.check_accounts(tagged)
            if rng.random() < 0.05:
                store.verify()
            version = store.version
        yield number, version, removed


ROLES: dict[str, tuple[Callable[[Actor, Random], Rounds], float]] = {
    "writer": (writer, 0.02),
    "appender": (appender, 0.04),
    "counter": (counter, 0.1),
    "ranker": (ranker, 0.1),
    "indexer": (indexer, 0.1),
    "reader": (reader, 0.1),
    "loader": (loader, 0.1),
    "compactor": (compactor, 1.0),
    "vacuum": (vacuum, 0.5),
}
"""The work, and the mean pause in seconds after each round."""
