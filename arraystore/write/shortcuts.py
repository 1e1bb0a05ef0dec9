"""Appending a few rows, and writing one cell, without a transaction, which would cost more than their sync.

Each makes the record that its statement would, or returns None for the statement to be run. A cast that fails
is left to the statement too, since the array may have another dtype by now.
"""

import operator
from typing import Any

import numpy as np

from arraystore.model.dtypes import exact_cast
from arraystore.model.owned import labels_role
from arraystore.read.catalog.logged import Edit, takes_writes
from arraystore.read.head import Head
from arraystore.read.resident import INTEGERS
from arraystore.write import small
from arraystore.write.draft import SMALL_BYTES
from arraystore.write.sessions.retention import after_commit
from arraystore.write.sessions.session import Session


def append(session: Session, name: str, rows: Any, at: int | None) -> int | None:
    if type(rows) is not np.ndarray or not 0 < rows.size <= SMALL_BYTES or not _is_free(session):
        return None
    schema = session.head.entry(name).schema
    row, dtype, start, file = schema.shape[1:], schema.dtype, 0, session.head.version.file
    count = 1 if rows.shape == row else len(rows) if rows.ndim and rows.shape[1:] == row else 0
    if not (count and schema.shape) or schema.sparse or rows.size * dtype.itemsize > SMALL_BYTES:
        return None
    if schema.holds or labels_role(0) in schema.owns:
        return None
    try:
        data = (rows if rows.dtype is dtype else exact_cast(rows, dtype)).tobytes()
    except Exception:
        return None

    def plan(head: Head) -> list[Edit] | None:
        nonlocal start
        now = head.catalog.arrays[name].schema
        start = now.shape[0]
        is_alike = (now.shape[1:], now.dtype, now.owns) == (row, dtype, schema.owns)
        if now.sparse or not (is_alike and takes_writes(now)):
            return None
        if schema.owns and head.version.file != file:  # its categories may have been replaced
            return None
        where = [start, *[0] * len(row), start + count, *row]
        return [Edit(name, count, [(where, data)])] if at is None or operator.index(at) == start else None

    return start if takes_writes(schema) and _commit(session, "append", plan) else None


def assign_cell(session: Session, name: str, key: Any, value: object) -> bool:
    """`value` is a scalar."""
    if not _is_free(session):
        return False
    schema, key = session.head.entry(name).schema, key if type(key) is tuple else (key,)
    if schema.holds or not (key and len(key) == len(schema.shape) and INTEGERS.issuperset(map(type, key))):
        return False
    if min(key) < 0 or not all(map(operator.lt, key, schema.shape)) or not takes_writes(schema):
        return False
    cell, reads = np.empty(1, schema.dtype), session.remembered.newest.get(name)
    try:
        cell[0] = value
    except Exception:
        return False
    write = [0, len(key), 1], np.array(key, np.int64).tobytes() + cell.tobytes()

    def plan(head: Head) -> list[Edit] | None:
        now = head.catalog.arrays[name]
        if reads and (reads.earlier or not reads.entry or reads.entry.content != now.content):
            return None  # the write may rest on a read that has changed
        return [Edit(name, 0, [write])] if now.schema is schema or now.schema == schema else None

    return _commit(session, "write", plan)


def _is_free(session: Session) -> bool:
    return session.writable and not session.transactions


def _commit(session: Session, operation: str, plan: small.Plan) -> bool:
    if (head := small.commit(session.head, plan, {"operation": operation})) is None:
        return False
    session.settle(head)
    after_commit(head)
    return True
