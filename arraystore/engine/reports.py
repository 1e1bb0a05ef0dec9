"""`history`, `stats` and `verify`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import reduce
from itertools import islice

import numpy as np

from arraystore.encodings import columns
from arraystore.encodings.registry import NAMES
from arraystore.encodings.tile import HEADER_BYTES, Header
from arraystore.engine.head import Head
from arraystore.engine.statements import Progress
from arraystore.errors import CorruptionError, Error
from arraystore.selection import Region
from arraystore.storage import budget, remedies
from arraystore.storage.codecs import codec_of, describe_codec
from arraystore.storage.refs import REF, Ref, as_refs
from arraystore.storage.repository import Repository
from arraystore.storage.verify import Damage, Findings, find_damage
from arraystore.storage.walk import live_bytes

_LISTED = 10  # files, and regions of an array, that an error spells out


@dataclass(frozen=True)
class VersionInfo:
    """One commit. `time` is the writer's clock, and plays no part in the order of versions."""

    version: int
    time: datetime
    operation: str
    arrays: tuple[str, ...]  # those that it changed
    bytes_written: int
    tags: tuple[str, ...]


@dataclass(frozen=True)
class ArrayStats:
    """Sizes are of this version: raw as NumPy would hold it, encoded as in the pool, stored as on disk."""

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


@dataclass(frozen=True)
class StoreStats:
    """`live_bytes` is what this version needs; `disk_bytes` includes history."""

    path: str
    version: int
    versions: int
    live_bytes: int
    disk_bytes: int
    arrays: list[ArrayStats]


@dataclass(frozen=True)
class VerifyResult:
    """How much was read and found sound."""

    versions: int
    tags: int
    blocks: int
    bytes: int


def history(repo: Repository, name: str | None) -> list[VersionInfo]:
    tags = defaultdict(list)
    for tag, number in repo.tags().items():
        tags[number].append(tag)
    return [
        VersionInfo(
            version.number,
            datetime.fromtimestamp(version.time, UTC),
            version.operation,
            tuple(version.body.get("changes", ())),
            version.body.get("bytes_written", 0),
            tuple(sorted(tags[version.number])),
        )
        for version in repo.history()
        if name is None or name in version.body.get("arrays", ())
    ]


def array_stats(head: Head, name: str) -> ArrayStats:
    snapshot = head.snapshot(name)
    schema, root = snapshot.schema, snapshot.root
    encodings, groups, codecs = Counter[str](), Counter[str](), Counter[int]()
    for header, forms, pages in _headers(head, snapshot.layout.tiles(root) if root else iter(())):
        encodings[NAMES.get(header.encoding, "unknown")] += 1
        groups.update(forms)
        codecs.update(pages["codec"].tolist())
    names = Counter[str]()
    for number, count in codecs.items():
        names[describe_codec(vars(codec_of(number))) if number else "none"] += count
    raw = math.prod(schema.shape) * schema.dtype.itemsize
    stored = sum(live_bytes(head.repo.files, [root] if root else []).values())
    encoded = snapshot.encoded_bytes
    return ArrayStats(
        name=name,
        shape=schema.shape,
        dtype=str(schema.dtype),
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
    )


def _headers(
    head: Head, tiles: Iterator[tuple[Region, Ref]]
) -> Iterator[tuple[Header, Counter[str], np.ndarray]]:
    """Each tile's header, the forms of its column groups, and the references of its pages."""
    sweep = budget.pool().sweep(None)
    sweep.horizon = 0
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


def store_stats(head: Head) -> StoreStats:
    repo = head.repo
    live = sum(live_bytes(repo.files, head.version.roots.values()).values())
    arrays = [array_stats(head, name) for name in head.catalog.arrays]
    return StoreStats(
        repo.location, head.version.number, len(repo.history()), live, repo.disk_bytes(), arrays
    )


def verify(repo: Repository, progress: Progress | None) -> VerifyResult:
    found = find_damage(repo, progress)
    if not found.damage:
        return VerifyResult(found.versions, found.tags, found.blocks, found.bytes)
    by_file = defaultdict(list)
    for damage in found.damage:
        by_file[damage.file].append(damage)
    lines = [f"{repo.location} is damaged in {len(by_file)} file{'s' * (len(by_file) > 1)}:"]
    lines += [_describe(file, damage) for file, damage in islice(by_file.items(), _LISTED)]
    regions = _regions(repo, found, lines)
    lines.append(_remedy(repo, found, regions is not None, bool(regions)))
    raise _damage_error(lines, regions or {})


def _regions(
    repo: Repository, found: Findings, lines: list[str]
) -> dict[str, list[tuple[slice, ...]]] | None:
    """The keys to overwrite in the newest version, also added to `lines`. None if it cannot be opened."""
    try:
        head = Head(repo, repo.newest())
    except Error:
        return None
    regions: dict[str, list[tuple[slice, ...]]] = {}
    with suppress(Error):
        for name, damaged in _damaged_regions(head, {damage.ref for damage in found.damage}).items():
            more = f" and {len(damaged) - _LISTED} more" if len(damaged) > _LISTED else ""
            lines.append(f"array {name!r} is damaged in {', '.join(map(str, damaged[:_LISTED]))}{more}")
            rank = len(head.entry(name).schema.shape)
            regions[name] = [tuple(map(slice, region.lo, region.hi))[:rank] for region in damaged]
        if regions:
            lines.append("Overwrite those regions, in order; vacuum then removes the damaged history.")
        else:
            lines.append("The newest version's arrays are whole.")
    return regions


def _remedy(repo: Repository, found: Findings, opens: bool, regions: bool) -> str:
    """The steps after which `verify` passes, giving up as little as they can."""
    files = repo.files
    versions = {number for damage in found.damage for number in damage.versions}
    numbers = [name for name in found.whole if isinstance(name, int)]
    keep = remedies.commits_after(files, max(versions)) if versions else 0
    aims, steps = [], []
    if not opens or (versions and not keep):
        source: int | str | None
        if opens and not regions:  # only the record of what it wrote is damaged, and a restore drops that
            source = repo.newest().version.number
            aims.append("commit them again")
        else:
            tags = [name for name in found.whole if isinstance(name, str)]
            source = numbers[-1] if numbers and numbers[-1] else remedies.newest_tag(files, tags)
            if source is None and (opens or not numbers):
                return "No earlier version with data, and no tag, is whole. A backup has the damaged files."
            source = source or 0
            aims.append(f"go back to {remedies.describe_source(source)}, the last that is whole")
        steps.append(remedies.restore_step(files, source))
        keep = 1
        if not opens:  # the restore abandons the unreadable files at the end of the chain
            last = remedies.last_readable(files)
            versions = {number for number in versions if isinstance(last, int) and number <= last}
    for tag in sorted({tag for damage in found.damage for tag in damage.tags}):
        aims.append(f"remove tag {tag!r}")
        steps.append(remedies.untag_step(files, tag))
    if versions:
        aims.append(f"remove all versions but the last {keep}, once no handle has them open")
        steps.append(remedies.vacuum_step(files, keep))
    return remedies.recipe(f"{'Or, to' if regions else 'To'} {'; then '.join(aims)}", steps)


def _damage_error(lines: list[str], regions: dict[str, list[tuple[slice, ...]]]) -> CorruptionError:
    # Named in the frame that raises it, the error would form a cycle that keeps a version from vacuum.
    error = CorruptionError("\n".join(lines))
    error.regions = regions
    return error


def _describe(file: str, damage: list[Damage]) -> str:
    versions = sorted({number for each in damage for number in each.versions})
    tags = sorted({tag for each in damage for tag in each.tags})
    users = (
        [f"version {versions[0]}" if len(versions) == 1 else f"versions {versions[0]} to {versions[-1]}"]
        if versions
        else []
    )
    users += [f"tag {tag!r}" for tag in tags[:_LISTED]]
    more = f" (and {len(damage) - 1} more)" if len(damage) > 1 else ""
    return f"  {file}: {damage[0].reason}{more}" + (f"; needed by {', '.join(users)}" if users else "")


def _damaged_regions(head: Head, bad: set[Ref | None]) -> dict[str, list[Region]]:
    budget.clear_cache()  # or a copy from before the damage would hide it
    found = {name: _regions_to_overwrite(head, name, bad) for name in head.catalog.arrays}
    return {name: regions for name, regions in found.items() if regions}


def _regions_to_overwrite(head: Head, name: str, bad: set[Ref | None]) -> list[Region]:
    """Boxes that, written in this order, replace every damaged block without reading one."""
    snapshot = head.snapshot(name)
    if hasattr(snapshot.layout, "regions_to_overwrite"):  # its tiles do not follow the grid
        return snapshot.layout.regions_to_overwrite(snapshot.root, bad) if snapshot.root else []
    grid, domain = snapshot.layout.grid, snapshot.schema.domain
    unindexed: list[Region] = []
    rows = []
    for region, ref in snapshot.layout.tiles(snapshot.root, unindexed.append) if snapshot.root else ():
        if ref in bad or any(
            page.tobytes() in bad for page in next(_headers(head, iter([(region, ref)])))[2]
        ):
            # Less than whole rows of a tile may be stored as a patch, over the damaged block.
            rows.append(grid.aligned(region).meet(domain).along(0, region.lo[0], region.hi[0]))
    if snapshot.schema.sparse:  # a write reads the tiles that it cuts across, and their boxes may overlap
        return _disjoint([*unindexed, *rows])
    # A write reads the parts of the index that it meets but does not cover, so these go first, and whole.
    first = _disjoint([grid.aligned(region).meet(domain) for region in unindexed])
    return first + _coalesced([row for row in rows if not any(box.contains(row) for box in first)])


def _disjoint(regions: list[Region]) -> list[Region]:
    """Replace regions that meet by the box around them."""
    result: list[Region] = []
    for region in regions:
        while met := [other for other in result if other.meet(region).size]:
            result = [other for other in result if other not in met]
            region = reduce(Region.join, met, region)
        result.append(region)
    return result


def _coalesced(regions: list[Region]) -> list[Region]:
    result: list[Region] = []
    for region in sorted(set(regions), key=lambda each: (each.lo[1:], each.lo[0])):
        if result and result[-1].along(0, result[-1].hi[0], region.hi[0]) == region:
            region = result.pop().join(region)
        result.append(region)
    return result
