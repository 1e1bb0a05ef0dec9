"""What a sparse tensor's shares amount to, from which the products size their scratch."""

from dataclasses import dataclass

from arraystore.engine.sources.source import Source
from arraystore.model.selection import Region
from arraystore.read import pieces
from arraystore.read.sparse.shares import shares

_KEY = "sizes of shares"


@dataclass(frozen=True)
class Sizes:
    total: int
    most: int  # entries in one share
    rows: tuple[int, ...]  # for each mode, the most indices that one share can meet
    first: Region | None  # the first share's region, if no other has the same


def survey(source: Source) -> Sizes:
    if (x := source.stored) is None:
        most = min(pieces.PIECE_ENTRIES, source.domain.size)
        return Sizes(source.entries, most, tuple(min(most, length) for length in source.shape), None)
    if (known := x.derived.get(_KEY)) is not None:
        return known
    total, most, rows, first = 0, 0, (0,) * len(x.shape), None
    for number, share in enumerate(shares(x)):
        total, most = total + share.count, max(most, share.count)
        rows = tuple(max(a, min(b, share.count)) for a, b in zip(rows, share.region.shape, strict=True))
        if not number:
            first = share.region
        elif share.region == first:
            first = None
    sizes = Sizes(total, most, rows, first)
    return sizes if x.pending else x.derive(_KEY, sizes, 500)
