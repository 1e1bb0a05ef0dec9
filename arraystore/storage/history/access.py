"""The repository at a location, on a disk or in a bucket."""

from arraystore.runtime.errors import ExistsError, StoreNotFoundError
from arraystore.storage.disk.files import MissingError
from arraystore.storage.disk.local import Location, files_at
from arraystore.storage.history.repository import Repository


def open_repository(location: Location) -> Repository:
    """In a bucket, a missing store is reported by the first `newest` or `pin`."""
    repo = _repository_at(location)
    repo.check_exists()
    return repo


def create_repository(location: Location) -> Repository:
    """Make an empty store, or open the one that is there."""
    repo = _repository_at(location)
    try:
        repo.initialize()
    except (StoreNotFoundError, MissingError, ExistsError):
        if repo.files.remote:
            raise
        repo.initialize()  # a failed `save` may have been taking its empty store back
    return repo


def _repository_at(location: Location) -> Repository:
    files = files_at(location)
    if not files.remote:
        return Repository(files)
    from arraystore.storage.history.remote import RemoteRepository  # it loads the code for buckets

    return RemoteRepository(files)
