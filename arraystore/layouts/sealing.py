"""Compressing a tile for the disk: choosing its codec, and telling the entropy codec where its fields are."""

from dataclasses import replace
from typing import NamedTuple

from arraystore.storage import entropy
from arraystore.storage.codecs import Codec, Spec, choose_codec, share_left
from arraystore.storage.entropy import Part, Parts
from arraystore.storage.refs import REF
from arraystore.storage.segments import Sealed, seal
from arraystore.tiles.tile import HEADER_BYTES, Encoded

_TINY_BYTES = 256  # too little for a codec to save anything
_SMALL_BYTES = 4096  # too little to be worth trying several codecs
_FEW_PAGES = 32  # for so few, choosing costs about as much as compressing, so a choice serves several tiles
_USES = 16
_DRIFT = 1.2  # a tile that compresses so many times better or worse than the one judged is judged itself
_HEADER_SHARE = 128  # a header block under this fraction of its pages' bytes is left as it is


class Packed(NamedTuple):
    """A tile's blocks. Its own is compressed when the references of its pages are known."""

    payload: bytes
    codec: Codec | None
    pages: list[Sealed]  # empty if the only page is in the payload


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
        """Tiles that will soon be merged are not `lasting`, and not worth an automatic codec's time."""
        payload, alone = tile.header.pack() + tile.shared, tile.pages == 1
        auto = self._option == "auto"
        if self._option is None or (auto and (not lasting or tile.nbytes < _TINY_BYTES)):
            codec, pages = None, [] if alone else [seal(tile.data, tile.bounds, None)]
        elif auto and tile.nbytes <= _SMALL_BYTES:
            codec = Codec(entropy.NAME, parts=tile.cuts()[0])
            pages = [] if alone else _seal(tile, codec)
        else:
            codec, pages = self._compress(tile)
        if alone:
            if codec and codec.compressor == entropy.NAME:
                codec = replace(codec, parts=(*_header_parts(tile), *codec.parts))
            return Packed(payload + tile.data.tobytes(), codec, [])
        header_bytes, stored = len(payload) + tile.pages * REF.itemsize, sum(len(some.data) for some in pages)
        ours = codec and (auto or codec.compressor == entropy.NAME)
        if not ours or header_bytes < max(stored / _HEADER_SHARE, _TINY_BYTES):
            return Packed(payload, None, pages)
        parts = Part(entropy.REFERENCE_FIELDS, groups=tile.pages), *_header_parts(tile)
        return Packed(payload, Codec(entropy.NAME, parts=parts), pages)

    def _compress(self, tile: Encoded) -> tuple[Codec, list[Sealed]]:
        kind, cuts = (tile.header.encoding, tile.width), tile.cuts()
        last, tried, pages = self._choices.get(kind), None, []
        if last and last.uses < _USES and last.cut < len(cuts) and tile.pages <= _FEW_PAGES:
            own = last.codec.compressor == entropy.NAME
            tried = replace(last.codec, parts=cuts[last.cut]) if own else last.codec
            pages = _seal(tile, tried)
            share = _share(tile, pages)
            # Long repeats do not show in what the entropy codec leaves, so LZ4 looks for them on one page.
            repeats = (
                own
                and self._option == "auto"
                and share_left(Codec("lz4"), [tile.page(tile.pages // 2)]) < share
            )
            if last.share / _DRIFT <= share <= last.share * _DRIFT and not repeats:
                self._choices[kind] = last._replace(uses=last.uses + 1)
                return tried, pages
        middles = sorted({tile.pages * sixths // 6 for sixths in (1, 3, 5)})  # of each third
        codec = choose_codec(self._option, [tile.page(i) for i in middles], tile.width, cuts)
        assert codec is not None
        if codec != tried:
            pages = _seal(tile, codec)
        cut = cuts.index(codec.parts) if codec.parts else 0
        self._choices[kind] = _Choice(codec, cut, _share(tile, pages), 1)
        return codec, pages


def _seal(tile: Encoded, codec: Codec) -> list[Sealed]:
    """A page that is a single record has as many lanes as rows, and the last may have fewer rows."""
    rows, page_rows = tile.header.rows, tile.header.page_rows
    if tile.lanes or not codec.parts or codec.parts[0].groups != 1 or rows % page_rows == 0:
        return [seal(tile.data, tile.bounds, codec)]
    short = replace(codec, parts=(codec.parts[0]._replace(lanes=rows % page_rows),))
    return [seal(tile.data, tile.bounds[:-1], codec), seal(tile.data, tile.bounds[-2:], short)]


def _share(tile: Encoded, pages: list[Sealed]) -> float:
    return sum(len(some.data) for some in pages) / max(len(tile.data), 1)


def _header_parts(tile: Encoded) -> Parts:
    """They cover the header and what the pages share exactly, so that a page can follow."""
    parts = [Part(b"\1", groups=HEADER_BYTES), *tile.shared_parts]
    left = len(tile.shared) - sum(part.groups * part.lanes * sum(part.widths) for part in parts[1:])
    fields = entropy.item_fields(8 if tile.header.sparse else tile.header.item)
    items, rest = divmod(left, sum(fields))
    return *parts, Part(fields, groups=items), Part(b"\1", groups=rest)
