"""A commit that changes no array or attribute, and so records no change."""

from arraystore.storage.history.repository import Repository

_NO_CHANGES: dict[str, object] = {"changes": {}, "changed_attrs": [], "bytes_written": 0}


def commit_blank(repo: Repository, operation: str, floor: int = 0) -> None:
    """Repeat the newest version, with FLOOR at `floor` or above."""
    while True:
        parent = repo.newest()
        before, sink = parent.version, repo.sink(parent)
        body = before.body | {key: value for key, value in _NO_CHANGES.items() if key in before.body}
        roots = {name: ref for name, ref in before.roots.items() if not name.startswith("wrote/")}
        try:
            if repo.commit(
                parent, sink, roots=roots, body=body, operation=operation, keep=before.keep, floor=floor
            ):
                return
        finally:
            sink.abort()
