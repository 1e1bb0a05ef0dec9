"""`history` and `verify`."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice

from arraystore.model.owned import owner_of, owners
from arraystore.model.selection import Region
from arraystore.read.catalog.catalog import Catalog
from arraystore.read.catalog.commits import with_changes
from arraystore.read.head import Head
from arraystore.runtime.errors import CorruptionError, Error
from arraystore.runtime.progress import Progress
from arraystore.storage import caches, remedies
from arraystore.storage.history.repository import Repository
from arraystore.storage.refs import Ref
from arraystore.storage.verify import Damage, Findings, find_damage
from arraystore.upkeep.audit import false_statistics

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
    message: str | None


@dataclass(frozen=True)
class VerifyResult:
    """How much was read and found sound."""

    versions: int
    tags: int
    blocks: int
    bytes: int


def history(repo: Repository, name: str | None) -> list[VersionInfo]:
    """The versions that can be opened: by number, or after a vacuum only by tag."""
    tags, versions = defaultdict(list), {}
    for tag, version in repo.tagged().items():
        tags[version.number].append(tag)
        versions[version.number] = version
    versions |= {version.number: version for version in repo.history()}
    return [
        VersionInfo(
            version.number,
            datetime.fromtimestamp(version.time, UTC),
            version.operation,
            tuple(owners(with_changes(version, repo.files).body.get("changes", ()))),
            version.body.get("bytes_written", 0),
            tuple(sorted(tags[version.number])),
            version.body.get("message"),
        )
        for _, version in sorted(versions.items())
        if name is None or name in Catalog.stored(version, repo.files).arrays
    ]


def verify(repo: Repository, progress: Progress | None) -> VerifyResult:
    found = find_damage(repo, progress, false_statistics)
    if not found.damage:
        return VerifyResult(found.versions, found.tags, found.blocks, found.bytes)
    by_file = defaultdict(list)
    for damage in found.damage:
        by_file[damage.file].append(damage)
    lines = [f"{repo.location} is damaged in {len(by_file)} file{'s' * (len(by_file) > 1)}:"]
    lines += [_describe(file, damage) for file, damage in islice(by_file.items(), _LISTED)]
    regions, is_whole = _regions(repo, found, lines)
    lines.append(_remedy(repo, found, regions is not None, is_whole, bool(regions)))
    raise _damage_error(lines, regions or {})


def _regions(
    repo: Repository, found: Findings, lines: list[str]
) -> tuple[dict[str, list[tuple[slice, ...]]] | None, bool]:
    """The keys to overwrite in the newest version, or None if it cannot be opened; and whether it is whole.

    What is damaged is also added to `lines`.
    """
    try:
        head = Head(repo, repo.newest())
    except Error:
        return None, False
    regions: dict[str, list[tuple[slice, ...]]] = {}
    caches.clear_cache()  # or a copy from before the damage would hide it
    lost: list[str] = []
    with suppress(Error):
        names, lost = head.catalog.losses()
        lines += lost[:_LISTED]
        for name, damaged in _damaged_regions(head, names, {damage.ref for damage in found.damage}).items():
            if name != owner_of(name):
                lines.append(f"array {owner_of(name)!r} has lost items, labels or categories; save it anew")
                regions.setdefault(owner_of(name), [])
                continue
            more = f" and {len(damaged) - _LISTED} more" if len(damaged) > _LISTED else ""
            lines.append(f"array {name!r} is damaged in {', '.join(map(str, damaged[:_LISTED]))}{more}")
            rank = len(head.entry(name).schema.shape)
            regions[name] = [tuple(map(slice, region.lo, region.hi))[:rank] for region in damaged]
        if regions:
            lines.append("Overwrite those regions, in order; vacuum then removes the damaged history.")
        elif not lost:
            lines.append("The newest version's arrays are whole.")
    return regions, not (regions or lost)


def _remedy(repo: Repository, found: Findings, opens: bool, is_whole: bool, regions: bool) -> str:
    """The steps after which `verify` passes, giving up as little as they can."""
    files = repo.files
    versions = {number for damage in found.damage for number in damage.versions}
    numbers = [name for name in found.whole if isinstance(name, int)]
    keep = remedies.commits_after(files, max(versions)) if versions else 0
    aims, steps = [], []
    if not opens or (versions and not keep):
        source: int | str | None
        if is_whole:  # only the record of what it wrote is damaged, and a restore drops that
            source = repo.newest().version.number
            aims.append("commit them again")
        else:
            tags = [name for name in found.whole if isinstance(name, str)]
            last_whole = max(numbers, default=0) or None
            source = remedies.newest_tag(files, tags, last_whole or -1) or last_whole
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


def _damaged_regions(head: Head, names: list[str], bad: set[Ref | None]) -> dict[str, list[Region]]:
    def regions_of(name: str) -> list[Region]:
        try:
            x = head.snapshot(name)
        except CorruptionError:  # its logged writes lie over a damaged root
            return [head.entry(name).schema.domain]
        return x.layout.regions_to_overwrite(x.root, bad) if x.root else []

    return {name: regions for name in names if (regions := regions_of(name))}
