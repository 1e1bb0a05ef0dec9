"""Tags whose makers a vacuum without locks overtook, and who died before they could withdraw them.

In a bucket, nothing can stop a put that is already on its way. So a tag may arrive after its blocks have gone.

1. Before vacuum deletes a temporary tag in a bucket, it leaves a record of it, unless the tag has arrived.
2. A tag that equals a record was never acknowledged. If a segment of it is missing, vacuum withdraws it.
3. A temporary tag with a missing segment cannot pass its check against FLOOR, so vacuum deletes that too.
4. A missing segment of any other tag is damage, and stops vacuum.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from arraystore.runtime.errors import CorruptionError
from arraystore.storage.cleanup.garbage import mark
from arraystore.storage.disk.files import Files, MissingError
from arraystore.storage.history.tags import list_retired, list_tags, tag_path
from arraystore.storage.history.versions import decode_version, temporary_base
from arraystore.storage.segments import BlockError, list_segments
from arraystore.storage.walk import Walker

_TEMPORARY, _RECORD = "tags/.tmp-", "tags/.late-"


def record_overtaken(files: Files, doomed: Iterable[str]) -> None:
    """Call this before deleting the files `doomed`, some of which may be temporary tags."""
    if not files.remote:  # a link fails once its source has gone
        return
    if temporaries := _contents(files, (path for path in doomed if path.startswith(_TEMPORARY))):
        arrived = set(_contents(files, map(tag_path, list_tags(files))).values())
        for path, data in temporaries.items():
            if data not in arrived:
                files.note(path.replace(_TEMPORARY, _RECORD), data)


def dangling_tags(files: Files) -> Iterator[str]:
    """The paths of the tags that nobody was promised, and that have lost a segment."""
    names = files.names("tags")
    suspects = _contents(files, (f"tags/{name}" for name in names if temporary_base(name) is not None))
    records = (path for name in names if (path := f"tags/{name}").startswith(_RECORD))
    if late := set(_contents(files, records).values()):
        paths = [*map(tag_path, list_tags(files)), *(path for path, _ in list_retired(files))]
        suspects |= {path: data for path, data in _contents(files, paths).items() if data in late}
    for path, data in suspects.items():
        # The walk takes time, in which the name may have been given to another version.
        if _lacks_a_segment(files, path, data) and _contents(files, [path]) == {path: data}:
            yield path


def _contents(files: Files, paths: Iterable[str]) -> dict[str, bytes]:
    found = {}
    for path in paths:
        with suppress(MissingError):
            found[path] = files.read(path)
    return found


def _lacks_a_segment(files: Files, path: str, data: bytes) -> bool:
    walker = Walker(files)  # not vacuum's own, which would skip what lies under the blocks seen here
    try:
        mark(walker, [decode_version(data, path, None)])
    except BlockError as error:
        return not files.exists(error.file)
    except CorruptionError:  # a temporary tag may still be half written
        return False
    return not walker.segments <= set(list_segments(files))
