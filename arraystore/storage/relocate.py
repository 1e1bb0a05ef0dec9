"""Moving the live blocks out of mostly dead segments, so that vacuum can delete those."""

from collections.abc import Collection, Iterable

import numpy as np

from arraystore.storage.codecs import codec_of
from arraystore.storage.files import Files
from arraystore.storage.refs import REF, Ref, Refs, as_refs, segment_name
from arraystore.storage.repository import Repository
from arraystore.storage.segments import SegmentId, by_segment, fetched_batches, read_block, read_sealed
from arraystore.storage.sink import Sink
from arraystore.storage.walk import BATCH_BYTES, MAX_DEPTH, live_bytes, too_deep, walk

MIN_DEAD_BYTES = 64 << 10

_KEY = np.dtype(f"S{REF.itemsize}")  # sorts and compares whole references


def mostly_dead(repo: Repository, roots: Iterable[Ref]) -> set[SegmentId]:
    """The segments that the roots use, but for less than half, where that wastes enough to matter."""
    sizes = {f"segments/{name}": size for name, size in repo.files.sizes("segments").items()}
    return {
        segment
        for segment, live in live_bytes(repo.files, roots).items()
        if (dead := sizes.get(segment_name(*segment), 0) - live) > live and dead >= MIN_DEAD_BYTES
    }


def relocate(files: Files, root: Ref, segments: Collection[SegmentId], sink: Sink) -> Ref:
    """The same tree with no block in `segments`. Shared blocks stay shared; an untouched root is returned."""
    if not segments:
        return root
    old, new = _copy_leaves(files, root, segments, sink)
    rewritten: dict[Ref, Ref] = {}

    def replace(refs: Refs, depth: int) -> Refs:
        if depth > MAX_DEPTH:
            raise too_deep(files, refs)
        result, inside = refs.copy(), _inside(refs, segments)
        moved = inside & (refs["children"] == 0)
        result[moved] = new[np.searchsorted(old, refs[moved].view(_KEY))]
        for i in np.flatnonzero(refs["children"]).tolist():
            ref = refs[i].tobytes()
            if ref not in rewritten:
                block = read_block(files, ref)
                before = np.frombuffer(block, REF, int(refs["children"][i]))
                after = replace(before, depth + 1)
                rewritten[ref] = ref
                if inside[i] or after.tobytes() != before.tobytes():
                    codec = int(refs["codec"][i])
                    rewritten[ref] = sink.put(
                        block[before.nbytes :], after, codec_of(codec) if codec else None
                    )
            result[i] = as_refs(rewritten[ref])[0]
        return result

    return replace(as_refs(root), 0).tobytes()


def _copy_leaves(
    files: Files, root: Ref, segments: Collection[SegmentId], sink: Sink
) -> tuple[np.ndarray, Refs]:
    """Copy childless blocks as they are stored, in the tree's order. Gives sorted keys and their new refs."""
    old, new = [np.empty(0, REF)], [np.empty(0, REF)]
    for refs in walk(files, [root]):
        leaves = refs[_inside(refs, segments) & (refs["children"] == 0)]
        old.append(leaves)
        new += [
            sink.append(read_sealed(files, leaves[part]))
            for part in fetched_batches(files, leaves, BATCH_BYTES)
        ]
    keys = np.concatenate(old).view(_KEY)
    order = np.argsort(keys)
    return keys[order], np.concatenate(new)[order]


def _inside(refs: Refs, segments: Collection[SegmentId]) -> np.ndarray:
    inside = np.zeros(len(refs), bool)
    for segment, chosen in by_segment(refs):
        inside[chosen] = segment in segments
    return inside
