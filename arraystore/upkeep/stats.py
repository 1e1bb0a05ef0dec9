"""`stats`: the sizes and forms of what is stored."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from arraystore.model.owned import listed
from arraystore.model.selection import Region
from arraystore.read.catalog.entries import family
from arraystore.read.head import Head
from arraystore.read.items import kind_of, nbytes_of
from arraystore.read.sparse.shares import count_entries
from arraystore.storage.codecs import codec_of, describe_codec
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF, Ref, as_refs
from arraystore.storage.walk import live_bytes
from arraystore.tiles import columns
from arraystore.tiles.registry import NAMES
from arraystore.tiles.tile import HEADER_BYTES, Header
from arraystore.upkeep.advice import Advice, advise


@dataclass(frozen=True)
class ArrayStats:
    """Sizes are of this version: raw as NumPy would hold it, encoded as in the pool, stored as on disk.

    The last two take in the array's labels and categories.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    raw_bytes: int
    encoded_bytes: int
    stored_bytes: int
    pool_ratio: float | None  # None if nothing is stored
    disk_ratio: float | None
    tiles: int
    pages: int
    encodings: dict[str, int]  # tiles of each
    groups: dict[str, int]  # column groups of each form, in all the tiles that have them
    codecs: dict[str, int]  # pages of each
    structure: dict[str, int | float]  # depends on the layout
    sparse: bool
    nnz: int | None  # None for a dense array, since counting would read all of it
    bytes_per_entry: float | None  # on disk; None without entries


@dataclass(frozen=True)
class StoreStats:
    """`live_bytes` is what this version needs; `disk_bytes` includes history."""

    path: str
    version: int
    versions: int
    live_bytes: int
    disk_bytes: int
    arrays: list[ArrayStats]
    advice: Advice | None  # about the store as it is now, so None from a handle opened at a given version


def array_stats(head: Head, name: str) -> ArrayStats:
    snapshot = head.snapshot(name)
    schema, root = snapshot.schema, snapshot.root
    encodings, groups, codecs = Counter[str](), Counter[str](), Counter[int]()
    stores = [each for each in map(head.snapshot, family(head.catalog.arrays, name)) if each.root]
    tiles = (tile for each in stores if each.root for tile in each.layout.tiles(each.root))
    for header, forms, pages in _tile_headers(head, tiles):
        encodings[NAMES.get(header.encoding, "unknown")] += 1
        groups.update(forms)
        codecs.update(pages["codec"].tolist())
    names = Counter[str]()
    for number, count in codecs.items():
        names[describe_codec(vars(codec_of(number))) if number else "none"] += count
    raw = nbytes_of(snapshot)
    stored = sum(live_bytes(head.repo.files, [each.root for each in stores if each.root]).values())
    encoded = sum(each.encoded_bytes for each in stores)
    nnz = count_entries(snapshot) if schema.sparse else None
    return ArrayStats(
        name=name,
        shape=schema.shape,
        dtype=kind_of(snapshot),
        layout=schema.layout["name"],
        raw_bytes=raw,
        encoded_bytes=encoded,
        stored_bytes=stored,
        pool_ratio=raw / encoded if encoded else None,
        disk_ratio=raw / stored if stored else None,
        tiles=encodings.total(),
        pages=names.total(),
        encodings=dict(encodings),
        groups=dict(groups),
        codecs=dict(names),
        structure=snapshot.layout.structure(root),
        sparse=schema.sparse,
        nnz=nnz,
        bytes_per_entry=stored / nnz if nnz else None,
    )


def _tile_headers(
    head: Head, tiles: Iterator[tuple[Region, Ref]]
) -> Iterator[tuple[Header, Counter[str], np.ndarray]]:
    """Each tile's header, the forms of its column groups, and the references of its pages."""
    sweep = Sweep(horizon=0)  # it displaces nothing
    while group := list(islice(tiles, 32)):
        refs = as_refs(*(ref for _, ref in group))
        with head.blocks.hold(refs, sweep) as held:
            parsed = [_parse_tile(held.view(i), refs[i : i + 1]) for i in range(len(refs))]
        yield from parsed


def _parse_tile(block: np.ndarray, ref: np.ndarray) -> tuple[Header, Counter[str], np.ndarray]:
    split = int(ref["children"][0]) * REF.itemsize
    header, forms = Header.unpack(block[split:]), Counter[str]()
    if header.encoding == columns.ID:
        forms = columns.describe(block[split + HEADER_BYTES :][: header.meta_size].tobytes())
    return header, forms, block[:split].copy().view(REF) if split else ref


def store_stats(head: Head, *, advised: bool) -> StoreStats:
    repo = head.repo
    live = sum(live_bytes(repo.files, head.version.roots.values()).values())
    arrays = [array_stats(head, name) for name in listed(head.catalog.arrays)]
    advice = advise(head) if advised else None
    return StoreStats(
        repo.location, head.version.number, len(repo.history()), live, repo.disk_bytes(), arrays, advice
    )
