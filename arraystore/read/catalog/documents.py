"""Blocks that hold a JSON object and named references, as a version file does.

The catalog's nodes, tables of attributes and long lists of changes are such documents.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from arraystore.runtime.errors import CorruptionError, UnsupportedError
from arraystore.storage import caches
from arraystore.storage.disk.files import Files
from arraystore.storage.refs import REF, Ref, as_refs, child_count, segment_name
from arraystore.storage.segments import read_block, segment_of
from arraystore.storage.sink import Sink

T = TypeVar("T")

Body = dict[str, Any]
Roots = dict[str, Ref]

_GROWTH = 5  # parsed JSON takes about so many times the bytes of its text
_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False, check_circular=False)


def as_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def put_document(sink: Sink, body: Mapping[str, object], roots: Roots) -> Ref:
    return sink.put(as_json({**body, "roots": list(roots)}), as_refs(*roots.values()), index=True)


def read_document(files: Files, ref: Ref, parse: Callable[[Body, Roots], T]) -> T:
    """What `parse` makes of a document. The result is shared through the pool: never change it."""
    pool = caches.pool()
    found = pool.recall((ref, parse))
    if found is None:
        block, size = read_block(files, ref), REF.itemsize
        with well_formed(place_of(files, ref)):
            split = child_count(ref) * size
            body = json.loads(block[split:])
            children = (block[start : start + size] for start in range(0, split, size))
            found = parse(body, dict(zip(body.pop("roots"), children, strict=True)))
        pool.remember((ref, parse), found, _GROWTH * len(block))
    return found


def place_of(files: Files, ref: Ref) -> str:
    return f"a block in {files.location}/{segment_name(*segment_of(as_refs(ref)))}"


@contextmanager
def well_formed(place: str) -> Iterator[None]:
    """Report what goes wrong in taking apart JSON that has passed its checksum."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot read {place}: {error}") from None
    except CorruptionError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CorruptionError(f"{place} is malformed: {error!r}") from None
