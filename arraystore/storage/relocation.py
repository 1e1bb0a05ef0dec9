"""Copying live blocks to new segments: all of them for a backup, or those beside dead bytes for compaction."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from arraystore.runtime import allowances, budget
from arraystore.runtime.workers import ordered_map
from arraystore.storage.disk.files import Files
from arraystore.storage.receipts import ReceiptSink
from arraystore.storage.refs import REF, Ref, Refs, as_refs
from arraystore.storage.segments import (
    Sealed,
    SegmentId,
    batches,
    by_segment,
    codec_like,
    fetched_batches,
    read_packed,
    read_sealed,
)
from arraystore.storage.sink import Sink
from arraystore.storage.walk import Walker

_BATCH_CHILDREN = 1 << 12
_SHARED_BLOCK_BYTES = 256  # two references, and their place in a dict


class Census(Walker):
    """What some roots keep alive: `live` has the bytes in each segment.

    `shared` has the blocks that are referred to twice, so that a copy remembers the new places of only those.
    Past a share of the budget, such a block is copied once for each reference, which costs space and nothing else.
    """

    def __init__(self, files: Files, roots: Iterable[Ref]) -> None:
        super().__init__(files)
        self.live: Counter[SegmentId] = Counter()
        self.shared: dict[Ref, Ref | None] = {}
        self._parents: dict[SegmentId, set[SegmentId]] = defaultdict(set)  # the segments that point into each
        for refs in self.walk(roots):
            for segment, chosen in by_segment(refs):
                self.live[segment] += int(refs["length"][chosen].sum())

    def spoiled(self, sizes: Mapping[SegmentId, int]) -> set[SegmentId]:
        """The segments to empty so that none in use holds a dead byte.

        A block that moves leaves its parents dead too, so their segments are included.
        """
        waiting = [segment for segment, live in self.live.items() if sizes.get(segment, 0) > live]
        found = set(waiting)
        while waiting:
            above = self._parents[waiting.pop()] - found
            found |= above
            waiting += above
        return found

    def _children(self, parents: Refs) -> Refs:
        children = super()._children(parents)
        owners = parents.repeat(parents["children"])
        apart = owners["nonce"] != children["nonce"]
        owners = owners[apart]
        for segment, chosen in by_segment(children[apart]):
            self._parents[segment].update(owners[chosen][["base", "nonce"]].tolist())
        return children

    def _unseen(self, refs: Refs) -> Refs:
        fresh = super()._unseen(refs)
        room = allowances.SHARED_BLOCKS() // _SHARED_BLOCK_BYTES - len(self.shared)
        if len(fresh) < len(refs) and room > 0:
            self.shared |= dict.fromkeys(list(Counter(_each(refs)) - Counter(_each(fresh)))[:room])
        return fresh


@contextmanager
def copier(
    source: Files, census: Census, sink: Sink, staying: Container[SegmentId], advance: Callable[[int], None]
) -> Iterator["Copier"]:
    """A `Copier` with its share of the budget, for the blocks that `census` has seen."""
    batch_bytes = allowances.BATCH()
    held = 2 * batch_bytes + len(census.shared) * _SHARED_BLOCK_BYTES
    with budget.scratch(batch_bytes, "copying blocks", shared=held) as parallel:
        yield Copier(source, sink, census.shared, staying, advance, batch_bytes, parallel)


@dataclass(frozen=True)
class Copier:
    """Copies children before their parents, and childless blocks as they are stored, without decoding.

    A block in one of the `staying` segments is left where it is, with all that lies under it.
    `advance` is told of the stored bytes copied.
    """

    source: Files
    sink: Sink
    shared: dict[Ref, Ref | None]
    staying: Container[SegmentId]
    advance: Callable[[int], None]
    batch_bytes: int
    parallel: int

    def root(self, root: Ref) -> Ref:
        """The new reference of an index."""
        return self.copy(as_refs(root), roots=True).tobytes()

    def was_copied(self, ref: Ref) -> bool:
        """Whether an earlier copy has left this very block in the sink's store."""
        return isinstance(self.sink, ReceiptSink) and not self.sink.earlier(as_refs(ref))[1][0]

    def copy(self, refs: Refs, *, roots: bool = False) -> Refs:
        """The new references of these blocks."""
        wanted = self._moving(refs)
        keys = _each(refs) if self.shared else []
        shared = [(i, key) for i, key in enumerate(keys) if key in self.shared and wanted[i]]
        first = {key: i for i, key in reversed(shared) if self.shared[key] is None}
        wanted[[i for i, key in shared if first.get(key) != i]] = False
        result, childless = refs.copy(), refs["children"] == 0
        if count := np.count_nonzero(chosen := wanted & childless):
            (result[chosen],) = self._leaves(refs[chosen], [int(count)])
        if (chosen := wanted & ~childless).any():
            result[chosen] = as_refs(*self._parents(refs[chosen], roots))
        self.shared.update({key: result[i].tobytes() for key, i in first.items()})
        for i, key in shared:
            result[i] = as_refs(self.shared[key] or b"")[0]
        return result

    def _moving(self, refs: Refs) -> np.ndarray:
        moving = np.ones(len(refs), bool)
        for segment, chosen in by_segment(refs):
            moving[chosen] = segment not in self.staying
        return moving

    def _leaves(self, refs: Refs, ends: list[int]) -> Generator[Refs, None, None]:
        """The new references of each run up to one of `ends`. A run is appended only when it is asked for."""
        if not isinstance(self.sink, ReceiptSink):
            yield from self._appended(refs, ends)
            return
        copies, lacking = self.sink.earlier(refs)
        self.advance(int(refs["length"][~lacking].sum()))
        stops = sorted({*lacking.cumsum()[np.array(ends) - 1].tolist()} - {0})
        with closing(self._appended(refs[lacking], stops)) as runs:
            for start, stop in pairwise([0, *ends]):
                if len(new := start + np.flatnonzero(lacking[start:stop])):
                    copies[new] = next(runs)
                    self.sink.note(refs[new], copies[new])
                yield copies[start:stop]
            yield from runs  # nothing, but it reports the last batch

    def _appended(self, refs: Refs, ends: list[int]) -> Generator[Refs, None, None]:
        parts = (refs[part] for part in fetched_batches(self.source, refs, self.batch_bytes))
        done, run, stops = 0, [], ends[::-1]
        with closing(ordered_map(lambda some: read_sealed(self.source, some), parts, self.parallel)) as read:
            for sealed in read:
                start = done
                while done < start + len(sealed.refs):
                    stop = min(stops[-1], start + len(sealed.refs))
                    run.append(self.sink.append(_part(sealed, done - start, stop - start)))
                    if (done := stop) == stops[-1]:
                        yield np.concatenate(run)
                        run, _ = [], stops.pop()
                self.advance(len(sealed.data))

    def _parents(self, refs: Refs, roots: bool) -> Iterator[Ref]:
        for part in batches(refs, min(_BATCH_CHILDREN * REF.itemsize, self.batch_bytes // 8)):
            parents = refs[part]
            buffer, starts = read_packed(self.source, parents)
            counts = parents["children"].astype(np.int64)
            splits, stops = starts + counts * REF.itemsize, starts + parents["size"]
            children = np.concatenate([buffer[a:b] for a, b in zip(starts, splits, strict=True)]).view(REF)
            ends, tiles = np.cumsum(counts).tolist(), not roots and self._are_pages(children)
            # Each tile is written as its pages and then its header, as readers of a bucket expect.
            with closing(self._leaves(children, ends) if tiles else self._nodes(children, ends)) as moved:
                for i, (own, split, stop) in enumerate(zip(moved, splits, stops, strict=True)):
                    payload, codec = buffer[split:stop].tobytes(), codec_like(self.source, parents[i : i + 1])
                    yield (ref := self.sink.put(payload, own, codec, index=not tiles))
                    if isinstance(self.sink, ReceiptSink) and not self.was_copied(parents[i].tobytes()):
                        self.sink.note(parents[i : i + 1], as_refs(ref))
            self.advance(int(parents["length"].sum()))

    def _nodes(self, refs: Refs, ends: list[int]) -> Generator[Refs, None, None]:
        yield from np.split(self.copy(refs), ends[:-1])

    def _are_pages(self, refs: Refs) -> bool:
        if refs["children"].any() or not self._moving(refs).all():
            return False
        return not self.shared or self.shared.keys().isdisjoint(_each(refs))


def _part(sealed: Sealed, start: int, stop: int) -> Sealed:
    refs = sealed.refs[start:stop].copy()
    first = int(refs["offset"][0])
    refs["offset"] -= first
    return Sealed(sealed.data[first : first + int(refs["length"].sum())], refs)


def _each(refs: Refs) -> list[Ref]:
    return list(np.ascontiguousarray(refs).view(f"V{REF.itemsize}").tolist())
