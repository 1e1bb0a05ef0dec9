"""Compressing a tile for the disk: choosing its codec, and telling the entropy codec where its fields are."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from arraystore.storage import entropy
from arraystore.storage.codecs import Codec, Spec, choose_codec, share_left
from arraystore.storage.entropy import Part, Parts
from arraystore.storage.refs import REF
from arraystore.storage.segments import Sealed, seal
from arraystore.tiles.tile import HEADER_BYTES, Encoded

_TINY_BYTES = 256  # too little for a codec to save anything
_SMALL_BYTES = 4096  # too little to be worth trying several codecs
_USES = 16  # tiles that one choice serves, as choosing costs about as much as compressing ten pages
_DRIFT = 1.2  # a tile that compresses so many times better or worse than the one judged is judged itself
_HEADER_SHARE = 128  # a header block under this fraction of its pages' bytes is left as it is


class Packed(NamedTuple):
    """A tile's blocks. If there is no `header`, the only block is the tile's own, with its page inside."""

    blocks: list[Sealed]
    header: bytes = b""
    codec: Codec | None = None  # for the header's block, which waits for the references of the pages

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(len(some.data) for some in self.blocks)


class _Choice(NamedTuple):
    codec: Codec
    cut: int  # which of the tile's cuts, for the entropy codec
    share: float  # of the bytes, that it left
    uses: int


class Sealer:
    """Compresses the tiles of one write. Threads may share it: what it remembers affects only size and speed."""

    def __init__(self, option: Spec) -> None:
        self._option = option
        self._choices: dict[tuple[int, int], _Choice] = {}

    def pack(self, tile: Encoded, *, lasting: bool) -> Packed:
        """A tile that a merge will soon take is not `lasting`: cells then get no codec, and a box no trials."""
        auto = self._option == "auto"
        is_passing = tile.header.sparse and not lasting
        if self._option is None or (auto and (is_passing or tile.nbytes < _TINY_BYTES)):
            codec, blocks = None, _seal(tile, None)
        elif auto and (not lasting or tile.nbytes <= _SMALL_BYTES or (tile.is_noise and not _repeats(tile))):
            codec, blocks = _first_codec(tile), unsurveyed(tile)
        else:
            codec, blocks = self._compress(tile)
        if tile.pages == 1:
            return Packed(blocks)
        packed = Packed(blocks, tile.header.pack() + tile.shared)
        ours = codec and (auto or codec.compressor == entropy.NAME)
        header_bytes = len(packed.header) + tile.pages * REF.itemsize
        if not ours or header_bytes < max(packed.nbytes / _HEADER_SHARE, _TINY_BYTES):
            return packed
        parts = Part(entropy.REFERENCE_FIELDS, groups=tile.pages), *_header_parts(tile)
        return packed._replace(codec=Codec(entropy.NAME, parts=parts))

    def _compress(self, tile: Encoded) -> tuple[Codec | None, list[Sealed]]:
        kind, cuts, auto = (tile.header.encoding, tile.width), tile.cuts(), self._option == "auto"
        last, tried, blocks = self._choices.get(kind), None, []
        if last and last.uses < _USES and last.cut < len(cuts):
            own = last.codec.compressor == entropy.NAME
            tried = replace(last.codec, parts=cuts[last.cut]) if own else last.codec
            blocks = _seal(tile, tried)
            share = _share(blocks)
            # Long repeats do not show in what the entropy codec leaves, so LZ4 looks for them on one page.
            repeats = own and auto and share_left(Codec("lz4"), [tile.page(tile.pages // 2)]) < share
            if last.share / _DRIFT <= share <= last.share * _DRIFT and not repeats:
                self._choices[kind] = last._replace(uses=last.uses + 1)
                return tried, blocks
        middles = sorted({tile.pages * sixths // 6 for sixths in (1, 3, 5)})  # of each third
        sample = [tile.page(i) for i in middles]
        # The fields of a sparse page are not known, so there is more to decode and less to save.
        codec = choose_codec(self._option, sample, tile.width, cuts, sparingly=bool(tile.header.sparse))
        if codec is None:
            self._choices.pop(kind, None)
            return None, _seal(tile, None)
        if codec != tried:
            blocks = _seal(tile, codec)
        self._choices[kind] = _Choice(codec, cuts.index(codec.parts) if codec.parts else 0, _share(blocks), 1)
        return codec, blocks


def unsurveyed(tile: Encoded) -> list[Sealed]:
    """A tile's blocks under the likeliest codec, with no other tried."""
    return _seal(tile, _first_codec(tile))


def _repeats(tile: Encoded) -> bool:
    return share_left(Codec("lz4"), [tile.page(tile.pages // 2)]) < 0.9


def _first_codec(tile: Encoded) -> Codec:
    return Codec(entropy.NAME, parts=tile.cuts()[0])


def _seal(tile: Encoded, codec: Codec | None) -> list[Sealed]:
    if tile.pages == 1:
        if codec and codec.parts:
            codec = replace(codec, parts=(*_header_parts(tile), *codec.parts))
        block = np.frombuffer(b"".join((tile.header.pack(), tile.shared, tile.data.data)), np.uint8)
        return [seal(block, np.array([0, len(block)]), codec)]
    # A page that is a single record has as many lanes as rows, and the last page may have fewer rows.
    if not tile.lanes and codec and codec.parts and codec.parts[0].groups == 1:
        rows = (tile.header.rows - 1) % tile.header.page_rows + 1
        short = replace(codec, parts=(codec.parts[0]._replace(lanes=rows),))
        if short != codec:
            return [seal(tile.data, tile.bounds[:-1], codec), seal(tile.data, tile.bounds[-2:], short)]
    return [seal(tile.data, tile.bounds, codec)]


def _share(blocks: list[Sealed]) -> float:
    return sum(len(some.data) for some in blocks) / max(
        sum(int(some.refs["size"].sum()) for some in blocks), 1
    )


def _header_parts(tile: Encoded) -> Parts:
    """They cover the header and what the pages share exactly, so that a page can follow."""
    parts = [Part(b"\1", groups=HEADER_BYTES), *tile.shared_parts]
    left = len(tile.shared) - sum(part.groups * part.lanes * sum(part.widths) for part in parts[1:])
    fields = entropy.item_fields(8 if tile.header.sparse else tile.header.item)
    items, rest = divmod(left, sum(fields))
    return *parts, Part(fields, groups=items), Part(b"\1", groups=rest)
