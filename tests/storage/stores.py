"""Tiny stores for the tests: each version holds one value as a root block over two pages."""

import numpy as np

from arraystore.storage.history.access import create_repository
from arraystore.storage.refs import REF, as_refs, segment_name
from arraystore.storage.segments import list_segments, read_block, segment_of
from arraystore.storage.verify import find_damage


def put_value(sink, value):
    pages = as_refs(sink.put(value), sink.put(value[::-1]))
    return sink.put(b"", pages)


def commit(repo, parent, sink, roots, keep=None):
    return repo.commit(parent, sink, roots=roots, body={}, operation="write", keep=keep)


def write(repo, value, keep=None):
    """Commit `value`, whoever else is writing, and return the new version pinned."""
    sink = repo.sink(repo.newest())
    try:
        roots = {"x": put_value(sink, value)}
        while (pinned := commit(repo, repo.newest(), sink, roots, keep)) is None:
            pass
        return pinned
    finally:
        sink.abort()


def restore(repo, source):
    parent = repo.newest()
    return commit(repo, parent, repo.sink(parent), source.version.roots)


def value_of(repo, version):
    if not version.roots:
        return None
    first, second = np.frombuffer(read_block(repo.files, version.roots["x"]), REF)
    value = read_block(repo.files, first.tobytes())
    assert read_block(repo.files, second.tobytes()) == value[::-1]
    return value


def current(repo):
    return value_of(repo, repo.newest().version)


def filled(location, versions):
    """A store whose version n holds b"value n"."""
    repo = create_repository(location)
    for number in range(1, versions + 1):
        write(repo, b"value %d" % number)
    return repo


def numbers(repo):
    return [version.number for version in repo.history()]


def bases(repo):
    return [base for base, _ in list_segments(repo.files)]


def file_of(ref):
    return segment_name(*segment_of(as_refs(ref)))


def assert_sound(repo):
    assert find_damage(repo).damage == []
