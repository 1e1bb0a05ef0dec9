"""Blocks in segments: sealing them for a `Sink`, and reading them back verified and decoded."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime import allowances
from arraystore.runtime.counters import count
from arraystore.runtime.errors import CorruptionError, InvalidError
from arraystore.storage import entropy, replayed
from arraystore.storage.codecs import Codec, codec_of
from arraystore.storage.disk.files import Files, MissingError
from arraystore.storage.refs import FIELDS, MAX_BLOCK_BYTES, REF, Ref, Refs, segment_name

SegmentId = tuple[int, int]
"""A segment's base and nonce."""

_SEGMENT_NAME = re.compile(r"(0|[1-9][0-9]*)-([0-9a-f]{16})")
_MISSING = "the file is missing"
_DECODED_AT_ONCE = 2 << 20  # bytes; they stay in the processor's cache, and the disk reads ahead meanwhile

rolled_back: deque[tuple[int, int]] = deque(maxlen=1024)
"""The segments that this process last took back. An expression may still name them, and that is no damage."""
_AT_START = np.zeros(1, np.int64)


class BlockError(CorruptionError):
    """Damage in one segment. `file` is its path within the store."""

    file: str
    reason: str


def damaged(files: Files, segment: SegmentId, reason: str) -> BlockError:
    file = segment_name(*segment)
    remedy = "run verify to see what is affected and how to mend it"
    if files.remote and reason == _MISSING:
        remedy = f"if vacuum has removed this handle's version, refresh it, and otherwise {remedy}"
    error = BlockError(f"{files.location}/{file} is damaged: {reason}; {remedy}")
    error.file, error.reason = file, reason
    return error


@dataclass(frozen=True, eq=False)
class Sealed:
    """Blocks as they will be stored, back to back. Offsets in `refs` count from the start of `data`."""

    data: np.ndarray
    refs: Refs


def seal(data: np.ndarray, bounds: np.ndarray, codec: Codec | None) -> Sealed:
    """Compress and checksum the childless blocks `data[bounds[i]:bounds[i + 1]]`.

    The result may be a view of `data`, which must not change until it has been appended.
    """
    bounds = np.ascontiguousarray(bounds, np.int64)
    if len(data) > MAX_BLOCK_BYTES and (largest := np.diff(bounds).max(initial=0)) > MAX_BLOCK_BYTES:
        raise InvalidError(f"a block of {largest:,} bytes is over the limit of {MAX_BLOCK_BYTES:,}")
    refs = np.empty(len(bounds) - 1, REF)
    if codec is None or not len(refs):
        kernels.describe_blocks(data, bounds, refs)
        return Sealed(data[bounds[0] : bounds[-1]], refs)

    sizes = np.diff(bounds)
    if bounds[0] < 0 or bounds[-1] > len(data) or sizes.min() < 0:
        raise kernels.Malformed("a block lies outside its buffer")
    stored, stored_bounds = codec.encode_blocks(data, bounds)
    kernels.describe_blocks(stored, stored_bounds, refs)
    refs["size"] = sizes
    refs["codec"][refs["length"] < sizes] = codec.id
    return Sealed(stored, refs)


def read_blocks(files: Files, refs: Refs, buffer: np.ndarray, offsets: np.ndarray) -> None:
    """Put block i, verified and decoded, at `buffer[offsets[i]:offsets[i] + size]`."""
    refs, offsets = np.ascontiguousarray(refs), np.ascontiguousarray(offsets, np.int64)
    together, plain, stored, grown = kernels.survey_refs(refs)
    if grown >= 0:
        raise _unusable(files, refs[grown:], "it is stored in more bytes than it has")
    if not plain and stored > _DECODED_AT_ONCE and len(refs) > 1:
        for part in fetched_batches(files, refs, _DECODED_AT_ONCE):
            read_blocks(files, refs[part], buffer, offsets[part])
        return
    # A compressed block is read into the start of its own place, and decoded from a copy.
    _read_stored(files, refs, buffer, offsets, together, stored)
    for i, reason in () if plain else kernels.decode_blocks(refs, buffer, offsets):
        if reason:
            raise _unusable(files, refs[i:], f"its entropy data cannot be decoded ({reason})")
        _, _, _, length, size, _, _, codec = refs.item(i)
        block = buffer[(start := offsets.item(i)) : start + size]
        try:
            codec_of(codec).decode(block[:length].tobytes(), block)
        except CorruptionError as error:
            raise _unusable(files, refs[i:], str(error)) from None


def _unusable(files: Files, refs: Refs, reason: str) -> BlockError:
    return damaged(files, segment_of(refs), f"the block at byte {refs['offset'][0]} is unusable: {reason}")


def codec_like(files: Files, ref: Refs) -> Codec | None:
    """The codec to write a changed copy of this sound block with."""
    number = ref["codec"].item()
    if number != entropy.ID:
        return codec_of(number) if number else None
    return Codec(entropy.NAME, parts=entropy.parts_of(read_sealed(files, ref).data, ref["size"].item()))


def read_sealed(files: Files, refs: Refs) -> Sealed:
    """The blocks verified but still compressed, ready to be appended elsewhere."""
    refs = np.ascontiguousarray(refs)
    together, _, stored, _ = kernels.survey_refs(refs)
    offsets = _back_to_back(files, refs, "length")
    data = np.empty(stored, np.uint8)
    _read_stored(files, refs, data, offsets, together, stored)
    moved = refs.copy()
    moved["offset"] = offsets
    return Sealed(data, moved)


def read_packed(files: Files, refs: Refs) -> tuple[np.ndarray, np.ndarray]:
    """A new buffer with the blocks back to back, and the offset of each."""
    offsets = _back_to_back(files, refs, "size")
    buffer = np.empty(int(refs["size"].sum()), np.uint8)
    read_blocks(files, refs, buffer, offsets)
    return buffer, offsets


def read_block(files: Files, ref: Ref) -> bytes:
    return read_array(files, ref).tobytes()


def read_array(files: Files, ref: Ref) -> np.ndarray:
    """One block, in a buffer of its own."""
    refs = np.frombuffer(ref, REF)
    base, nonce, _, length, size, _, _, codec = FIELDS.unpack(ref)
    if size > MAX_BLOCK_BYTES:
        raise _too_large(files, refs)
    buffer = np.empty(size, np.uint8)
    if codec or length != size:
        read_blocks(files, refs, buffer, _AT_START)
    else:
        _read_segment(files, (base, nonce), refs, buffer, _AT_START)
        count(bytes_read=size, blocks_read=1)
    return buffer


def advise(files: Files, refs: Refs) -> None:
    """Ask the system to start reading these blocks."""
    for segment, chosen in by_segment(refs):
        if segment[0] != replayed.IN_MEMORY:
            files.advise(segment_name(*segment), np.ascontiguousarray(refs[chosen]))


def request_bytes() -> int:
    """The usual size of a read from a bucket."""
    return min(allowances.FETCHED_AHEAD() // 8, 4 << 20)


def hints(refs: Refs, parts: list[slice]) -> dict[int, slice]:
    """For reading `parts` in order from a bucket: the blocks to ask for before some of them.

    Each hint makes about one request, and together they keep three quarters of `FETCHED_AHEAD` on the way.
    """
    ends = np.cumsum(refs["length"].reshape(len(refs), -1).sum(axis=1, dtype=np.int64))
    found, asked = {}, 0
    for index, part in enumerate(parts):
        done = int(ends[part.start - 1]) if part.start else 0
        stop = max(int(np.searchsorted(ends, done + allowances.FETCHED_AHEAD() * 3 // 4, "right")), part.stop)
        more = int(ends[stop - 1]) - (int(ends[asked - 1]) if asked else 0)
        if stop > asked and (more >= request_bytes() or stop == len(refs) or asked < part.stop):
            found[index], asked = slice(asked, stop), stop
    return found


def fetched_batches(files: Files, refs: Refs, limit: int) -> Iterator[slice]:
    """`batches` for a caller that reads each, which a bucket is asked for ahead."""
    parts = list(batches(refs, limit))
    ahead = hints(refs, parts) if files.remote and len(parts) > 1 else {}
    for index, part in enumerate(parts):
        if index in ahead:
            advise(files, refs[ahead[index]])
        yield part


def _back_to_back(files: Files, refs: Refs, field: str) -> np.ndarray:
    sizes = refs[field].astype(np.int64)
    if sizes.max(initial=0) > MAX_BLOCK_BYTES:
        raise _too_large(files, refs[sizes > MAX_BLOCK_BYTES])
    return np.cumsum(sizes) - sizes


def _too_large(files: Files, refs: Refs) -> BlockError:
    reason = f"the block at byte {refs['offset'][0]} claims more than {MAX_BLOCK_BYTES:,} bytes"
    return damaged(files, segment_of(refs), reason)


def _read_stored(
    files: Files, refs: Refs, buffer: np.ndarray, offsets: np.ndarray, together: bool, stored: int
) -> None:
    if not len(refs):
        return
    if together:
        _read_segment(files, segment_of(refs), refs, buffer, offsets)
    else:
        if files.remote:
            advise(files, refs)  # all segments at once
        for segment, chosen in by_segment(refs):
            _read_segment(files, segment, refs[chosen], buffer, offsets[chosen])
    count(bytes_read=stored, blocks_read=len(refs))


def _read_segment(
    files: Files, segment: SegmentId, refs: Refs, buffer: np.ndarray, offsets: np.ndarray
) -> None:
    if segment[0] == replayed.IN_MEMORY and replayed.read_ranges(segment[1], refs, buffer, offsets):
        return
    try:
        bad = files.read_ranges(segment_name(*segment), refs, buffer, offsets)
    except MissingError:
        if segment in rolled_back:
            raise InvalidError(
                "these values were written by a transaction that was rolled back, and are gone; "
                "build the expression again from the array as it is now"
            ) from None
        raise damaged(files, segment, _MISSING) from None
    if bad is None:
        raise damaged(files, segment, "the file is truncated")
    if bad >= 0:
        raise damaged(files, segment, f"the block at byte {refs['offset'][bad]} fails its checksum")


def segment_of(refs: Refs) -> SegmentId:
    """The segment of the first block."""
    return refs.item(0)[:2]


def by_segment(refs: Refs) -> Iterator[tuple[SegmentId, np.ndarray]]:
    """Each segment, with the positions in `refs` of its blocks, in order."""
    if not len(refs):
        return
    order = np.lexsort((refs["nonce"], refs["base"]))
    bases, nonces = refs["base"][order], refs["nonce"][order]
    starts = [0, *(np.flatnonzero((bases[1:] != bases[:-1]) | (nonces[1:] != nonces[:-1])) + 1).tolist()]
    for start, stop in zip(starts, [*starts[1:], len(refs)], strict=True):
        yield (int(bases[start]), int(nonces[start])), order[start:stop]


def batches(refs: Refs, limit: int) -> Iterator[slice]:
    """Cut `refs` into runs of at most `limit` bytes, or of one block."""
    ends = np.cumsum(np.maximum(refs["size"], refs["length"]), dtype=np.int64)
    start = done = 0
    while start < len(refs):
        stop = max(start + 1, int(np.searchsorted(ends, done + limit, "right")))
        yield slice(start, stop)
        start, done = stop, int(ends[stop - 1])


def segment_sizes(files: Files) -> dict[SegmentId, int]:
    found = ((_SEGMENT_NAME.fullmatch(name), size) for name, size in files.sizes("segments").items())
    return {(int(match[1]), int(match[2], 16)): size for match, size in found if match}


def list_segments(files: Files) -> list[SegmentId]:
    """The segments on disk. Other files in their folder are not ours, and are left out."""
    matches = map(_SEGMENT_NAME.fullmatch, files.names("segments"))
    return sorted((int(match[1]), int(match[2], 16)) for match in matches if match)
