"""Where a write puts its new blocks.

1. The sink pins BASE, which its segments carry in their names, so vacuum leaves them alone.
2. At most one segment is open, and no earlier one is written again. Those are synced, but for the last few
   in a bucket, which are being uploaded.
3. A segment takes nothing more after a failed write, as its length is then unknown.
4. Segments are deleted only while no version can name them.
5. Only the process that made the sink touches its files.
"""

import os
import threading
from collections import deque

import numpy as np

from arraystore.errors import InvalidError, StorageError
from arraystore.storage import budget
from arraystore.storage.codecs import Codec
from arraystore.storage.counters import count
from arraystore.storage.files import Files, MissingError, SyncGuard, Writer, new_nonce
from arraystore.storage.pins import Pinned
from arraystore.storage.refs import MAX_CHILDREN, Ref, Refs, segment_name
from arraystore.storage.segments import Sealed, seal

SEGMENT_BYTES = 256 << 20
_UPLOADS = 3  # under way while the next segment fills


def remote_segment_bytes() -> int:
    """Segments wait in memory for their upload, twice over. Together they take an eighth of the budget."""
    return min(budget.memory_limit() // (16 * (_UPLOADS + 1)), 32 << 20)


class Sink:
    """Appends blocks to new segments. Thread-safe; what it writes can be read at once."""

    def __init__(self, files: Files, base: Pinned, guard: SyncGuard) -> None:
        self.files = files
        self.base = base.share()
        self.bytes_written = 0
        self.maybe_published = False  # set by the commit, around its link
        self._guard = guard
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._nonces: list[int] = []
        self._writer: Writer | None = None
        self._uploading: deque[Writer] = deque()
        self._size = 0
        self._spoiled = self._closed = self._unsynced_bytes = self._unsynced_names = False

    def append(self, sealed: Sealed) -> Refs:
        self._check()  # before the lock, which a fork may have copied while it was held
        refs, length = sealed.refs.copy(), len(sealed.data)
        if not len(refs):
            return refs
        with self._lock:
            self._check()
            writer = self._writer
            limit = remote_segment_bytes() if self.files.remote else SEGMENT_BYTES
            if writer is None or self._spoiled or (self._size and self._size + length > limit):
                writer = self._start_segment()
            nonce, start = self._nonces[-1], self._size
            self._spoiled = self._unsynced_bytes = True
            writer.write(sealed.data)
            self._size += length
            self._spoiled = False
            self.bytes_written += length
        refs["base"] = self.base.version.number
        refs["nonce"] = nonce
        refs["offset"] += start
        count(bytes_written=length, blocks_written=len(refs))
        return refs

    def put(self, payload: bytes, children: Refs | None = None, codec: Codec | None = None) -> Ref:
        """Write one block: the child references, then the payload."""
        if children is not None:
            if len(children) > MAX_CHILDREN:
                raise InvalidError(f"a block has {len(children):,} children; the limit is {MAX_CHILDREN:,}")
            payload = b"".join((children.tobytes(), payload))
        data = np.frombuffer(payload, np.uint8)
        sealed = seal(data, np.array([0, len(data)], np.int64), codec)
        if children is not None:
            sealed.refs["children"] = len(children)
        return self.append(sealed).tobytes()

    def finish(self) -> None:
        """Start the last bytes on their way to a local disk, so that `sync` has less to wait for."""
        self._check()
        with self._lock:
            if self._writer is not None and self._unsynced_bytes and not self.files.remote:
                self._writer.finish()

    def sync(self) -> None:
        """Make everything appended so far durable."""
        self._check()
        with self._lock:
            self._check()
            self._sync_bytes()
            if self._unsynced_names:
                self._guard.run(self.files.sync_folder, "segments")
                self._unsynced_names = False

    def segment_paths(self) -> list[str]:
        return [segment_name(self.base.version.number, nonce) for nonce in self._nonces]

    def abort(self) -> None:
        """Close the sink, and delete its segments unless a version may name them. Never fails."""
        if os.getpid() == self._pid:
            with self._lock:
                self._closed = True
                if self._writer is not None:
                    self._writer.close()
                    self._writer = None
                while self._uploading:
                    self._uploading.pop().close()
                while self._nonces and not self.maybe_published:
                    try:
                        self.files.remove(segment_name(self.base.version.number, self._nonces.pop()))
                    except StorageError:  # vacuum will take it
                        if self.files.remote:
                            self._nonces.clear()  # each would wait out its retries
        self.base.release()

    def _check(self) -> None:
        if os.getpid() != self._pid:
            raise InvalidError("a child process cannot continue its parent's write; start a new transaction")
        if self._closed:
            raise InvalidError("this write was already committed or abandoned; start a new transaction")
        self._guard.check()

    def _sync_bytes(self) -> None:
        if self.files.remote:
            self._upload(0)
        elif self._writer is not None and self._unsynced_bytes:
            self._guard.run(self._writer.sync)
            self._unsynced_bytes = False

    def _upload(self, under_way: int) -> None:
        """End the open segment, and wait for all but the last few. One that fails stays, to be tried again."""
        if self._writer is not None:
            self._uploading.append(self._writer)
            self._writer = None
            self._uploading[-1].finish()
        while len(self._uploading) > under_way:
            self._uploading[0].sync()
            self._uploading.popleft().close()

    def _start_segment(self) -> Writer:
        if self.files.remote:
            self._upload(_UPLOADS)
        elif self._writer is not None:
            self._sync_bytes()
            self._writer.close()
            self._writer = None
        nonce = new_nonce()
        name = segment_name(self.base.version.number, nonce)
        if self.files.remote:  # it makes no file yet, so a refusal leaves nothing to remove
            self._writer = self.files.create(name)
            self._nonces.append(nonce)
            self._size = 0
            return self._writer
        self._nonces.append(nonce)
        self._size, self._unsynced_names = 0, True
        try:
            self._writer = self.files.create(name)
        except MissingError:
            self.base.check_base()
            self.files.make_folder("segments")  # some ways of copying a store drop empty folders
            self._writer = self.files.create(name)
        return self._writer
