"""Receipts: where a backup has put each block, so that the next copy to it sends only what it lacks.

1. A receipt maps a key to a block of the backup. The key is the block's address in the source, which spares
   reading it, or else a SHA-256 of its bytes, which still finds it after the source has moved it.
2. A receipt is written only once its block is durable, and its segment is then no longer the writer's to delete.
3. Receipts are hints. One that is torn, lost or beyond the budget costs only the sending of its block.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from arraystore.runtime import allowances, budget
from arraystore.storage.disk.files import Files, MissingError, SyncGuard, new_nonce
from arraystore.storage.history.pins import Pinned
from arraystore.storage.refs import Refs
from arraystore.storage.segments import Sealed, SegmentId, by_segment, segment_sizes
from arraystore.storage.sink import Sink

RECEIPTS = "receipts"

_RECEIPT = np.dtype([("key", "S16"), ("base", "<u8"), ("nonce", "<u8"), ("offset", "<u8")])
_PLACE = "base", "nonce", "offset"
_IN_A_FILE = 8192
_CHECKPOINTS, _LEAST_STEP = 32, 1 << 20  # a kill loses at most this share of a copy, or this many bytes
_SPARE_FILES = 64


class ReceiptSink(Sink):
    """A sink that answers with an earlier block of the same bytes, in a segment that is `safe` from vacuum."""

    def __init__(
        self, files: Files, base: Pinned, guard: SyncGuard, safe: Callable[[SegmentId], bool]
    ) -> None:
        super().__init__(files, base, guard)
        self._names = files.names(RECEIPTS)
        self.reusable = {each: size for each, size in segment_sizes(files).items() if safe(each)}
        known = np.concatenate([np.empty(0, _RECEIPT), *self._read()])
        self._known = known[known["key"].argsort(kind="stable")]
        self._keys, self._used = self._known["key"].copy(), np.zeros(len(known), bool)
        self._reservation = budget.Reservation(self._known.nbytes + self._keys.nbytes)
        self._waiting: list[np.ndarray] = []
        self._written: list[str] = []
        self._promised: set[SegmentId] = set()
        self._count = self._checked = 0  # receipts that are waiting; bytes written at the last checkpoint
        self._step = _LEAST_STEP

    def expect(self, nbytes: int) -> None:
        self._step = max(nbytes // _CHECKPOINTS, _LEAST_STEP)
        super().expect(nbytes)

    def earlier(self, source: Refs) -> tuple[Refs, np.ndarray]:
        """The copies of these blocks of the source, and which of them are lacking instead."""
        return self._find(_addresses(source), source)

    def note(self, source: Refs, copies: Refs) -> None:
        self._add(_addresses(source), copies)

    def checkpoint(self) -> None:
        """Make what has been written durable, and write its receipts."""
        self.sync()
        self._promised.update(self.sizes)
        if self._waiting:
            self._write(np.concatenate(self._waiting))
        self._waiting, self._count, self._checked = [], 0, self.bytes_written

    def tidy(self) -> None:
        """After a whole copy: once the files are many, keep only the receipts that it used."""
        if len(self._names) > 2 * np.count_nonzero(self._used) // _IN_A_FILE + _SPARE_FILES:
            self._write(self._known[self._used])
            for name in self._names:
                self.files.remove(f"{RECEIPTS}/{name}")

    def withdraw(self, is_relied_on: Callable[[], bool]) -> bool:
        """Delete all that was written, unless another copy may have read its receipts before they went."""
        while self._written:
            self.files.remove(self._written.pop())
        if is_relied_on():
            return False
        self._promised.clear()
        self.maybe_published = False
        self.abort()
        return True

    def abort(self) -> None:
        self.sizes = {each: size for each, size in self.sizes.items() if each not in self._promised}
        self._reservation.release()
        super().abort()

    def _append(self, sealed: Sealed, *, index: bool, header: bool = False) -> Refs:
        if not header and (self._count >= _IN_A_FILE or self.bytes_written - self._checked >= self._step):
            self.checkpoint()
        blocks = [sealed.data[start : start + n] for start, n in sealed.refs[["offset", "length"]].tolist()]
        keys = np.array(list(map(_digest, blocks, sealed.refs)), "S16")
        refs, lacking = self._find(keys, sealed.refs)
        if not lacking.any():
            return refs
        if not lacking.all():
            own = sealed.refs[lacking]
            own["offset"] = own["length"].cumsum() - own["length"]
            sealed = Sealed(np.concatenate([blocks[i] for i in np.flatnonzero(lacking)]), own)
        refs[lacking] = super()._append(sealed, index=index, header=header)
        self._add(keys[lacking], refs[lacking])
        return refs

    def _find(self, keys: np.ndarray, like: Refs) -> tuple[Refs, np.ndarray]:
        refs = like.copy()
        if not len(self._keys):
            return refs, np.ones(len(refs), bool)
        places = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        for field in _PLACE:
            refs[field] = self._known[field][places]
        found = self._keys[places] == keys
        for segment, chosen in by_segment(refs):  # a segment that has been cut short is not trusted
            found[chosen] &= refs["offset"][chosen] + refs["length"][chosen] <= self.reusable.get(segment, -1)
        self._used[places[found]] = True
        return refs, ~found

    def _add(self, keys: np.ndarray, copies: Refs) -> None:
        receipts = np.empty(len(keys), _RECEIPT)
        receipts["key"] = keys
        for field in _PLACE:
            receipts[field] = copies[field]
        self._waiting.append(receipts)
        self._count += len(keys)

    def _read(self) -> Iterator[np.ndarray]:
        room = allowances.RECEIPTS.count(3 * _RECEIPT.itemsize)
        nonces = np.array([nonce for _, nonce in self.reusable], np.uint64)
        for name in self._names:
            with suppress(MissingError, zlib.error, ValueError):
                unpacker = zlib.decompressobj(wbits=31)
                data = unpacker.decompress(
                    self.files.read(f"{RECEIPTS}/{name}"), 2 * _IN_A_FILE * _RECEIPT.itemsize
                )
                receipts = np.frombuffer(data if unpacker.eof else b"", _RECEIPT)
                yield (receipts := receipts[np.isin(receipts["nonce"], nonces)][:room])
                if not (room := room - len(receipts)):
                    return

    def _write(self, receipts: np.ndarray) -> None:
        self.files.make_folder(RECEIPTS)
        for start in range(0, len(receipts), _IN_A_FILE):
            self._written.append(path := f"{RECEIPTS}/{new_nonce():016x}")
            self.files.note(path, zlib.compress(receipts[start : start + _IN_A_FILE].tobytes(), 1, wbits=31))


def remove_receipts(files: Files) -> None:
    for path in (*(f"{RECEIPTS}/{name}" for name in files.names(RECEIPTS)), RECEIPTS):
        files.remove(path)


def _addresses(refs: Refs) -> np.ndarray:
    """The checksum tells an empty block from the one that starts at the same offset."""
    words = np.column_stack([refs["nonce"], refs["offset"] ^ (refs["checksum"].astype(np.uint64) << 32)])
    return words.view("S16").ravel()


def _digest(block: np.ndarray, ref: np.void) -> bytes:
    """Of the stored bytes, and of the fields that say how to unpack them."""
    digest = hashlib.sha256(block.data)
    digest.update(ref.tobytes()[8 * len(_PLACE) :])
    return digest.digest()[:16]
