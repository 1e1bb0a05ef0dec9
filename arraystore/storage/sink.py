"""Where a write puts its new blocks.

1. The sink pins the version file BASE, which its segments carry in their names, so vacuum leaves them alone.
2. At most two segments are open, and no earlier one is written again. Those are synced, but for the last few,
   which are on their way to the disk or the bucket.
3. A segment takes nothing more after a failed write, as its length is then unknown.
4. Segments are deleted only while no version can name them.
5. Only the process that made the sink touches its files.

Compaction rewrites every segment that holds a dead block, and index nodes die at nearly every commit. So a large
write keeps its index nodes in one segment and its tiles in others. A small write has one segment, and one sync.
Segments grow with what the write has stored so far: each is a small share of a large array, and yet they are few.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime import allowances
from arraystore.runtime.counters import count
from arraystore.runtime.errors import InvalidError, StorageError
from arraystore.storage.codecs import Codec
from arraystore.storage.disk.files import Files, MissingError, SyncGuard, Writer, new_nonce
from arraystore.storage.history.pins import Pinned
from arraystore.storage.refs import FIELDS, MAX_CHILDREN, REF, Ref, Refs, as_refs, segment_name
from arraystore.storage.replayed import IN_MEMORY, MemorySegment, in_memory
from arraystore.storage.segments import (
    Sealed,
    SegmentId,
    codec_like,
    read_block,
    read_sealed,
    rolled_back,
    seal,
)

SEGMENT_BYTES = 256 << 20
_SMALL_WRITE = 1 << 20
_LEAST_SEGMENT_BYTES, _SHARE = 1 << 20, 16
_UPLOADS = 3  # under way while the next segment fills
_UNSYNCED = 32  # likewise on a disk

_IN_MEMORY = IN_MEMORY.to_bytes(8, "little")
_Lane = Literal["index", "tiles"]
_Data = (
    bytes | np.ndarray | Callable[[SegmentId, int], bytes]
)  # or what makes them, once their place is known


def remote_segment_bytes() -> int:
    """Segments wait in memory for their upload, twice over."""
    return allowances.UPLOADS() // (2 * (_UPLOADS + 1))


@dataclass(slots=True)
class _OpenSegment:
    id: SegmentId
    writer: Writer
    size: int = 0
    spoiled: bool = False
    unsynced: bool = False


class Sink:
    """Appends blocks to new segments. Thread-safe; what it writes can be read at once."""

    def __init__(self, files: Files, base: Pinned, guard: SyncGuard) -> None:
        self.files = files
        self.base = base.share()
        self.bytes_written = 0
        self.sizes: dict[SegmentId, int] = {}  # of every segment that it has started
        self.maybe_published = False  # set by the commit, around its link
        self._guard = guard
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._open: dict[_Lane, _OpenSegment] = {}
        self._tile_lane: _Lane = "index"
        self._ended: deque[Writer] = deque()
        self._closed = self._unsynced_names = False
        self._copies: dict[Ref, Ref] = {}

    def append(self, sealed: Sealed, *, index: bool = False) -> Refs:
        return self._append(sealed, index=index)

    def put(
        self, payload: bytes, children: Refs | None = None, codec: Codec | None = None, *, index: bool = False
    ) -> Ref:
        """Write one block: the child references, then the payload. `index` marks a node of an index."""
        if children is not None:
            if len(children) > MAX_CHILDREN:
                raise InvalidError(f"a block has {len(children):,} children; the limit is {MAX_CHILDREN:,}")
            payload = b"".join((self.stored(children).tobytes(), payload))
        data = np.frombuffer(payload, np.uint8)
        sealed = seal(data, np.array([0, len(data)], np.int64), codec)
        if children is not None:
            sealed.refs["children"] = len(children)
        return self._append(sealed, index=index, header=children is not None and not index).tobytes()

    def put_under(self, pairs: Sequence[tuple[bytes, bytes]]) -> list[Ref]:
        """Write each block as it is, and beside it a parent with a payload, in one system call. Returns the parents."""
        parents: list[Ref] = []

        def joined(segment: SegmentId, start: int) -> bytes:
            blocks: list[bytes] = []
            for child, payload in pairs:
                size, own = len(child), FIELDS.size + len(payload)
                parent = FIELDS.pack(*segment, start, size, size, kernels.crc32c(child), 0, 0) + payload
                parents.append(FIELDS.pack(*segment, start + size, own, own, kernels.crc32c(parent), 1, 0))
                blocks += child, parent
                start += size + own
            return b"".join(blocks)

        length = sum([len(child) + FIELDS.size + len(payload) for child, payload in pairs])
        self._place(joined, length, 2 * len(pairs), index=False, header=False)
        return parents

    def stored(self, refs: Refs) -> Refs:
        """The same blocks, with a copy in place of each that is only in memory."""
        if len(places := in_memory(refs)):
            refs = refs.copy()
            for place in places.tolist():
                refs[place] = as_refs(self._copy(refs[place : place + 1]))[0]
        return refs

    def stored_root(self, root: Ref) -> Ref:
        return self._copy(as_refs(root)) if root.startswith(_IN_MEMORY) else root

    def _copy(self, ref: Refs) -> Ref:
        if (copy := self._copies.get(key := ref.tobytes())) is None:
            if split := int(ref["children"][0]) * REF.itemsize:
                block = read_block(self.files, key)
                children = np.frombuffer(block[:split], REF)
                copy = self.put(block[split:], children, codec_like(self.files, ref), index=True)
            else:
                copy = self.append(read_sealed(self.files, ref), index=True).tobytes()
            self._copies[key] = copy
        return copy

    def expect(self, nbytes: int) -> None:
        """Hint that about so many bytes of tiles are coming, so that a large write's first tiles lie with the rest."""
        self._check()
        with self._lock:
            self._expect(nbytes)

    def divide(self) -> None:
        """Put later blocks in new segments, and tiles apart from index nodes however few they are."""
        self._check()
        with self._lock:
            self._tile_lane = "tiles"
            for lane in list(self._open):
                self._end_segment(lane)

    def finish(self) -> None:
        """Start the last bytes on their way to a local disk, so that `sync` has less to wait for."""
        self._check()
        with self._lock:
            for segment in self._open.values():
                if segment.unsynced and not self.files.remote:
                    segment.writer.finish()

    def sync(self) -> None:
        """Make everything appended so far durable."""
        self._check()
        with self._lock:
            self._check()
            if self.files.remote:
                for lane in list(self._open):
                    self._end_segment(lane)
            self._await_ended(0)
            for segment in self._open.values():
                self._sync_bytes(segment)
            if self._unsynced_names:
                self._guard.run(self.files.sync_folder, "segments")
                self._unsynced_names = False

    def segment_paths(self) -> list[str]:
        return [segment_name(*segment) for segment in self.sizes]

    def abort(self) -> None:
        """Close the sink, and delete its segments unless a version may name them. Never fails."""
        if os.getpid() == self._pid:
            with self._lock:
                self._closed = True
                while self._open:
                    self._open.popitem()[1].writer.close()
                while self._ended:
                    self._ended.pop().close()
                rolled_back.extend(() if self.maybe_published else self.sizes)
                while self.sizes and not self.maybe_published:
                    try:
                        self.files.remove(segment_name(*self.sizes.popitem()[0]))
                    except StorageError:  # vacuum will take it
                        if self.files.remote:
                            self.sizes.clear()  # each would wait out its retries
        self.base.release()

    def _append(self, sealed: Sealed, *, index: bool, header: bool = False) -> Refs:
        self._check()
        refs = sealed.refs.copy()
        if len(refs):
            (refs["base"], refs["nonce"]), start = self._place(
                sealed.data, len(sealed.data), len(refs), index=index, header=header
            )
            refs["offset"] += start
        return refs

    def _place(
        self, data: _Data, length: int, blocks: int, *, index: bool, header: bool
    ) -> tuple[SegmentId, int]:
        """A tile's `header` stays with its pages, or moving one segment's blocks would spoil the next."""
        self._check()  # before the lock, which a fork may have copied while it was held
        with self._lock:
            self._check()
            if not (index or header):
                self._expect(length)
            lane = "index" if index else self._tile_lane
            segment = self._open.get(lane)
            if (
                segment is None
                or segment.spoiled
                or (segment.size and segment.size + length > self._segment_bytes() and not header)
            ):
                segment = self._open[lane] = self._start_segment(lane)
            start = segment.size
            segment.spoiled = segment.unsynced = True
            segment.writer.write(data(segment.id, start) if callable(data) else data)
            self.sizes[segment.id] = segment.size = start + length
            segment.spoiled = False
            self.bytes_written += length
        count(bytes_written=length, blocks_written=blocks)
        return segment.id, start

    def _segment_bytes(self) -> int:
        if self.files.remote:
            return remote_segment_bytes()
        return min(max(self.bytes_written // _SHARE, _LEAST_SEGMENT_BYTES), SEGMENT_BYTES)

    def _expect(self, nbytes: int) -> None:
        if self.bytes_written + nbytes > _SMALL_WRITE:
            self._tile_lane = "tiles"

    def _check(self) -> None:
        if os.getpid() != self._pid:
            raise InvalidError("a child process cannot continue its parent's write; start a new transaction")
        if self._closed:
            raise InvalidError("this write was already committed or abandoned; start a new transaction")
        self._guard.check()

    def _sync_bytes(self, segment: _OpenSegment) -> None:
        if segment.unsynced:
            self._guard.run(segment.writer.sync)
            segment.unsynced = False

    def _await_ended(self, under_way: int) -> None:
        """Wait for all but the last few. An upload that fails stays, to be tried again."""
        while len(self._ended) > under_way:
            if self.files.remote:
                self._ended[0].sync()
            else:
                self._guard.run(self._ended[0].sync)
            self._ended.popleft().close()

    def _end_segment(self, lane: _Lane) -> None:
        segment = self._open.pop(lane)
        if segment.unsynced or self.files.remote:
            self._ended.append(segment.writer)
            segment.writer.finish()
        else:
            segment.writer.close()

    def _start_segment(self, lane: _Lane) -> _OpenSegment:
        if lane in self._open:
            self._end_segment(lane)
        segment = self.base.version.file, new_nonce()
        name = segment_name(*segment)
        self._await_ended((_UPLOADS if self.files.remote else _UNSYNCED) - len(self._open))
        if self.files.remote:
            writer = self.files.create(name)  # it makes no file yet, so a refusal leaves nothing to remove
            self.sizes[segment] = 0
            return _OpenSegment(segment, writer)
        self.sizes[segment], self._unsynced_names = 0, True
        try:
            return _OpenSegment(segment, self.files.create(name))
        except MissingError:
            self.base.check_base()
            self.files.make_folder("segments")  # some ways of copying a store drop empty folders
            return _OpenSegment(segment, self.files.create(name))


class MemorySink(Sink):
    """For one thread's replay of a log. Its blocks can be read for as long as it lives."""

    def __init__(self, files: Files) -> None:
        self.files, self._segment = files, MemorySegment()

    def stored(self, refs: Refs) -> Refs:
        return refs

    def expect(self, nbytes: int) -> None:
        pass

    def _append(self, sealed: Sealed, *, index: bool, header: bool = False) -> Refs:
        refs, segment = sealed.refs.copy(), self._segment
        refs["base"], refs["nonce"] = IN_MEMORY, segment.nonce
        refs["offset"] += len(segment.data)
        segment.data += sealed.data.data
        return refs
