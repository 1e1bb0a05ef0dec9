"""After each commit: apply the stored `keep` policy, or notice that history has grown large."""

from contextlib import suppress

from arraystore.read.catalog.catalog import catalog_roots
from arraystore.read.head import Head
from arraystore.runtime.errors import Error, HistoryWarning
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.warning import warn
from arraystore.storage.cleanup.vacuum import apply_policy
from arraystore.storage.walk import live_bytes

_CHECK_BYTES = 16 << 20
_ARRAYS_PER_CHECK = 512  # looking at so many takes about as long as writing those bytes
_OUTGROWN = 4

_warned: set[str] = set()


def after_commit(head: Head) -> None:
    # The commit is durable and must be acknowledged. What fails here fails again in vacuum or verify.
    with suppress(Error):
        if head.version.keep is not None:
            apply_policy(head.repo, head.version, head.version.keep)
        elif not head.version.depth and head.version.store_id not in _warned and _is_check_due(head):
            _check_history(head)


def _is_check_due(head: Head) -> bool:
    """Measuring takes a walk of the store, so it is done once for each store's worth of bytes written."""
    after = head.version.written
    before = after - head.version.body["bytes_written"]
    least = _CHECK_BYTES << (len(head.catalog.arrays) // _ARRAYS_PER_CHECK).bit_length()
    if before // least == after // least or before == 0:
        return False
    encoded = sum(head.snapshot(name).encoded_bytes for name in head.catalog.arrays)
    step = max(least, 1 << (encoded // 4).bit_length())
    return before // step != after // step


def _check_history(head: Head) -> None:
    live = sum(live_bytes(head.repo.files, catalog_roots(head.version).values()).values())
    disk = head.repo.disk_bytes()
    if disk > _OUTGROWN * live + _CHECK_BYTES:
        _warned.add(head.version.store_id)
        warn(
            f"{head.repo.location} takes {format_bytes(disk)} for {format_bytes(live)} of live data; "
            "vacuum(keep=N) removes old versions, and keep=N at creation does so on every commit",
            HistoryWarning,
        )
