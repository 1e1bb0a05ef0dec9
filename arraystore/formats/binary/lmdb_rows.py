"""The values of an LMDB database as numbered rows.

Invariants:
1. The database is mapped for one batch of rows at a time, so its pages do not pile up in this process.
2. No lock file is made or used. Instead, a batch counts only if no commit has happened since the first.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import lmdb

from arraystore.runtime.errors import ConflictError, InvalidError, UnsupportedError

KEY_ORDERS = ("bytes", "decimal", "little")

_STEP_BYTES = 256 << 10
_NODE_BYTES = 32  # about what a key and its bookkeeping take
_MAX_NAMED = 256
_NUMBERED = re.compile(rb"(.*?)(0|[1-9]\d{0,18})", re.DOTALL)


class Environment:
    def __init__(self, source: Path) -> None:
        self.source = source
        self._commit: int | None = None

    @contextmanager
    def mapped(self) -> Iterator[lmdb.Environment]:
        is_folder = self.source.is_dir()
        with lmdb.open(
            str(self.source), subdir=is_folder, readonly=True, lock=False, readahead=False, max_dbs=_MAX_NAMED
        ) as env:
            self._check_unchanged(env)
            needed = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
            size = (self.source / "data.mdb" if is_folder else self.source).stat().st_size
            if size < needed:  # touching a mapped page past the end would kill the process
                raise InvalidError(f"{self.source} is truncated: it has {size:,} of {needed:,} bytes")
            yield env
            self._check_unchanged(env)

    def named_databases(self) -> tuple[list[bytes], int]:
        """The names of the databases that the main one lists, and how many other keys it has."""
        with self.mapped() as env:
            with env.begin() as txn:
                keys = list(islice(txn.cursor().iternext(values=False), _MAX_NAMED))
            names = [key for key in keys if b"\0" not in key and _is_database(env, key)]
            return names, env.stat()["entries"] - len(names)

    def _check_unchanged(self, env: lmdb.Environment) -> None:
        commit = env.info()["last_txnid"]
        if self._commit not in (None, commit):
            raise ConflictError(
                f"{self.source} was written to during the import; stop its writer and try again"
            )
        self._commit = commit


def _is_database(env: lmdb.Environment, key: bytes) -> bool:
    try:
        env.open_db(key, create=False)
    except (lmdb.IncompatibleError, lmdb.NotFoundError):
        return False
    return True


class Rows:
    """One database, checked from end to end: `count` values of `size` bytes, cheapest read `step` at a time."""

    def __init__(
        self, environment: Environment, database: bytes | None, key_order: str | None, label: str
    ) -> None:
        if key_order not in (None, *KEY_ORDERS):
            raise InvalidError(f"unknown key_order {key_order!r}; choose from {', '.join(KEY_ORDERS)}")
        self._environment, self._database, self._label = environment, database, label
        self.count, self.size, self.step = 0, 0, 1
        self._marks: list[bytes] = []  # the key of every `step`th row
        self._key_of: Callable[[int], bytes] | None = None
        if key_order in (None, "bytes"):
            self._check_plain_order(self._scan(), trusted=key_order == "bytes")
        else:
            self._key_of = self._numbering(self._scan(), key_order)

    def read(self, start: int, stop: int) -> bytes:
        """Rows that lie between two neighbouring multiples of `step`."""
        with self._cursor() as cursor:
            if self._key_of is not None:
                return b"".join(map(cursor.get, map(self._key_of, range(start, stop))))  # type: ignore[arg-type]
            mark, skipped = divmod(start, self.step)
            cursor.set_key(self._marks[mark])
            return b"".join(islice(cursor.iternext(keys=False), skipped, skipped + stop - start))

    @contextmanager
    def _cursor(self) -> Iterator[lmdb.Cursor]:
        with self._environment.mapped() as env:
            database = None if self._database is None else env.open_db(self._database, create=False)
            with env.begin(db=database) as txn:
                yield txn.cursor()

    def _scan(self) -> Iterator[bytes]:
        """Every key, in the database's order."""
        with self._cursor() as cursor:
            if not cursor.first():
                return
            first, self.size = bytes(cursor.key()), len(cursor.value())
        self.step = 1 << max((_STEP_BYTES // (self.size + _NODE_BYTES)).bit_length() - 1, 0)
        mark, last = first, None
        while mark:
            self._marks.append(mark)
            with self._cursor() as cursor:
                cursor.set_key(mark)
                batch = [(bytes(key), len(value)) for key, value in islice(cursor.iternext(), self.step + 1)]
            mark = batch.pop()[0] if len(batch) > self.step else b""
            for key, size in batch:
                if key == last:
                    raise UnsupportedError(f"{self._label} has several values for the key {key!r}")
                if size != self.size:
                    raise InvalidError(
                        f"the values in {self._label} are uneven, so they are not rows of one array: "
                        f"the key {first!r} has {self.size:,} bytes, and {key!r} has {size:,}"
                    )
                last = key
                yield key
            self.count += len(batch)

    def _check_plain_order(self, keys: Iterator[bytes], *, trusted: bool) -> None:
        """The database's order is beyond doubt for text of one length, and for integers that count up."""
        last, text, big, little = None, True, True, True
        for key in keys:
            if trusted:
                continue
            text = text and key.isascii() and key.decode().isprintable()
            if last is not None:
                big = big and int.from_bytes(key, "big") == int.from_bytes(last, "big") + 1
                little = little and int.from_bytes(key, "little") == int.from_bytes(last, "little") + 1
                if len(key) != len(last) or not (text or big or little):
                    raise InvalidError(
                        f"the order of the rows in {self._label} is ambiguous: LMDB puts the key {last!r} "
                        f"before {key!r}. Give key_order= (--key-order): 'decimal' for numbers written as text, "
                        "'little' for little-endian integers, or 'bytes' for LMDB's own order"
                    )
            last = key

    def _numbering(self, keys: Iterator[bytes], key_order: str) -> Callable[[int], bytes]:
        """The key of each row. The numbers must have no gaps, so that no list of keys need be sorted."""
        prefix, width, low, high = b"", 0, 0, -1

        def spell(number: int) -> bytes:
            return b"%s%d" % (prefix, number) if key_order == "decimal" else number.to_bytes(width, "little")

        for key in keys:
            if key_order == "decimal":
                match = _NUMBERED.fullmatch(key)
                start, number = (match[1], int(match[2])) if match else (None, 0)
            else:
                start, number = b"", int.from_bytes(key, "little")
            if not width:
                prefix, width, low, high = start or b"", len(key), number, number
            if start != prefix or (key_order == "little" and len(key) != width):
                raise InvalidError(
                    f"the key {key!r} in {self._label} does not fit key_order={key_order!r}; "
                    "for numbers padded with zeros, use 'bytes'"
                )
            low, high = min(low, number), max(high, number)
        if high - low + 1 != self.count:
            raise InvalidError(
                f"the {self.count:,} keys in {self._label} run from {low} to {high}, so rows are missing; "
                f"key_order={key_order!r} needs every number in between"
            )
        return lambda row: spell(low + row)
