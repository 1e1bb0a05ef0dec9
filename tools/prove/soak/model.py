"""What the store must hold, in a form that lets anyone check any snapshot without knowing its history.

Writer w's commit number s moves an amount between two rows of one of the account arrays, and sets `ledger[w]`
to s. The move depends only on w and s, so the ledger gives every balance. An appended row holds its own
author and number, and the rest of it follows from those.

Three more kinds of work write what rests on a read. Counters and rankers draw tickets, which must all differ,
and indexers append a document and the index at which it starts.
"""

from pathlib import Path
from typing import Any

import numpy as np

import arraystore

WRITERS = 8
BATCH = 4  # rows in one append
_ACCOUNTS: dict[str, dict[str, Any]] = {
    "fragments": {"tile": (4, 64)},
    "btree": {"layout": arraystore.BTree(capacity=128, fanout=4)},
    "labtree": {"layout": arraystore.LABTree(capacity=128, fanout=4)},
    "atmatrix": {"layout": arraystore.ATMatrix(block=8, fanout=4)},
    "sparse": {"sparse": True},
}
ACCOUNTS = list(_ACCOUNTS)
ROWS = 12  # few, so that writers conflict
PATTERN = np.arange(64) % 7  # a row is its balance times this
_PERIOD = 509
_EVENT_COLUMNS = 16


class BrokenError(Exception):
    """The store broke a promise."""


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise BrokenError(complaint)


def create(path: Path) -> None:
    with arraystore.Store(path, "a") as store, store.transaction():
        for name, options in _ACCOUNTS.items():
            store.create(name, (ROWS, len(PATTERN)), "int64", **options)
        store.create("ledger", (WRITERS,), "int64")
        store.create("events", (0, _EVENT_COLUMNS), "int64", tile=(1024, _EVENT_COLUMNS))
        store.create("counter", (1,), "int64")
        store.create("ranks", (WRITERS,), "int64")
        store.create("tokens", (0,), "int64")
        store.create("starts", (0,), "int64")


def _moves() -> tuple[np.ndarray, np.ndarray]:
    """Each writer's cycle of moves, and what it has added to the balances before each and after the last."""
    rng, shape = np.random.default_rng(0), (WRITERS, _PERIOD)
    account, giver, amount = (rng.integers(*span, shape) for span in ((0, len(ACCOUNTS)), (0, ROWS), (1, 4)))
    taker = (giver + rng.integers(1, ROWS, shape)) % ROWS
    changes = np.zeros((WRITERS, _PERIOD + 1, len(ACCOUNTS), ROWS), np.int64)
    writer, step = np.indices(shape)
    changes[writer, step + 1, account, giver] = -amount
    changes[writer, step + 1, account, taker] = amount
    return np.stack([account, giver, taker, amount], axis=-1), changes.cumsum(axis=1)


_MOVES, _TOTALS = _moves()


def move_of(writer: int, number: int) -> list[int]:
    """An account array, the rows that give and take, and the amount."""
    return _MOVES[writer, (number - 1) % _PERIOD].tolist()


def balances(ledger: np.ndarray) -> np.ndarray:
    cycles, steps = np.divmod(ledger, _PERIOD)
    return (cycles[:, None, None] * _TOTALS[:, -1] + _TOTALS[np.arange(WRITERS), steps]).sum(axis=0)


def dense(values: Any) -> np.ndarray:
    return values.toarray() if hasattr(values, "toarray") else values


def check_accounts(store: arraystore.Store) -> np.ndarray:
    """Check that this snapshot holds whole transactions, and return its ledger."""
    ledger = store["ledger"][:]
    for name, expected in zip(ACCOUNTS, balances(ledger), strict=True):
        where = f"array {name!r} in version {store.version}"
        require(np.array_equal(dense(store[name][...]), np.outer(expected, PATTERN)), f"{where} is torn")
        require(
            np.array_equal(store[name] @ PATTERN, expected * (PATTERN @ PATTERN)), f"{where}: wrong product"
        )
    return ledger


def document(number: int) -> np.ndarray:
    """Each token is the document's length."""
    return np.full(number % 3 + 1, number % 3 + 1)


def check_documents(store: arraystore.Store) -> None:
    tokens, starts = store["tokens"][:], store["starts"][:]
    lengths = np.diff([*starts, len(tokens)])
    whole = (lengths > 0).all() and np.array_equal(tokens, lengths.repeat(lengths))
    require(whole, f"a document's start is wrong in version {store.version}")


def events(keys: np.ndarray) -> np.ndarray:
    """The rows with these keys: appender, life, number of the append, and place in it."""
    mixed = (keys @ np.array([7_368_787, 104_729, 7_919, 31]))[:, None]
    return np.hstack([keys, mixed * np.arange(1, _EVENT_COLUMNS - 3) * 2_654_435 % 1_000_003])


def batch(appender: int, life: int, number: int) -> np.ndarray:
    return events(np.array([(appender, life, number, place) for place in range(BATCH)]))


def check_events(rows: np.ndarray, positions: np.ndarray) -> None:
    require(np.array_equal(rows, events(rows[:, :4])) and rows[:, 2].all(), "an appended row is garbled")
    require(np.array_equal(rows[:, 3], positions % BATCH), "an append is torn")
