"""`x.cells()`: the cells that differ from the fill value, in storage order or another."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.layouts.trees import BTree
from arraystore.layouts.trees.keyspace import Order
from arraystore.model.schema import ORDERS, Schema
from arraystore.model.values import Cells
from arraystore.read.external_sort import Key, sort_cells
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import CorruptionError, InvalidError, UnsupportedError
from arraystore.write.sessions import access
from arraystore.write.sessions.session import Session
from arraystore.write.transaction import Transaction
from indexes.linearizations import MAX_KEYS, Checked


def cells(session: Session, name: str, order: object) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Not a generator, so that the order is checked and the version fixed before the first batch is asked for."""
    key = None if order is None else _key(order, session.entry(name).schema)
    txn = session.current()
    with txn.turn() if txn else nullcontext():
        draft = txn.drafts.get(name) if txn else None
        if draft:
            draft.flush()  # so that the layout holds every cell; others still cannot see them
        return _batches(access.whole(session, name), order, key, txn if draft else None)


def _batches(
    snapshot: Snapshot, order: object, key: Key | None, txn: Transaction | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    schema, root, layout = snapshot.schema, snapshot.root, snapshot.layout
    if root is None or not schema.domain.size:
        return
    scratch = budget.reserve(allowances.WORKSPACE())
    try:
        # A cell is held as read, joined, sorted and handed out, beside its keys.
        limit = max(scratch.nbytes // (4 * schema.cell_bytes + 32), 256)
        found = layout.ordered_cells(root, order, limit) if isinstance(order, str | None) else None
        if found is None:
            stored = layout.ordered_cells(root, None, limit // 2)
            assert stored is not None and key is not None
            found = sort_cells(stored, key, schema.dtype, limit)
        try:
            for batch in _while_valid(found, txn):
                yield np.array(batch.coords[: len(schema.shape)].T, order="C"), batch.values.copy()
        except CorruptionError:
            snapshot.pin.check()  # if the store was replaced, report that instead of damage
            raise
    finally:
        del scratch  # not `release`: after a `break` this runs as a finalizer, where Ctrl-C in a call is lost


def _while_valid(batches: Iterable[Cells], txn: Transaction | None) -> Iterator[Cells]:
    batches = iter(batches)
    while not (txn and txn.abandoned and txn.sink.bytes_written):
        if (batch := next(batches, None)) is None:
            return
        yield batch
    raise InvalidError("the transaction whose cells were being listed was not committed; call cells() again")


def _key(order: Any, schema: Schema) -> Key:
    extent = schema.extent
    if isinstance(order, BTree):
        space = order._least_space(schema)
        order = space.order.over(space.shape)
    elif not isinstance(order, str):
        if not all(hasattr(order, part) for part in ("size", "keys", "coords")):
            raise UnsupportedError(
                'order must be None, "row", "column", "z", a registered name, a BTree or a linearization, '
                f"not {order!r}"
            )
    elif order in ORDERS:
        return partial(Grid.of_cells(schema.rank, order).keys, hi=extent)
    elif order in ("blocked", "interleaved"):
        raise InvalidError(
            f"order {order!r} has settings; pass arraystore.BTree(linearization={order!r}, ...)"
        )
    else:
        order = Order(order, (), "row", "row", ()).over(tuple(max(length, 1) for length in extent))
    if order.size > MAX_KEYS:
        raise InvalidError(
            'this order needs keys of over 63 bits; only "row", "column" and "z" have no limit'
        )
    return partial(_linear, Checked(order))


def _linear(order: Checked, coords: np.ndarray) -> np.ndarray:
    try:
        return order.keys(coords).view(np.uint64)
    except (ValueError, IndexError) as error:
        raise InvalidError(f"the order does not suit this array's shape: {error}") from None
