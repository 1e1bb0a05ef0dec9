"""Blocks that hold a JSON object and named references, as a version file does.

The catalog's nodes, tables of attributes and long lists of changes are such documents.
"""

import json
from collections.abc import Callable, Mapping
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
_MALFORMED = LookupError, OverflowError, TypeError, ValueError, AttributeError, RecursionError
_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False, check_circular=False)


def as_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def put_document(sink: Sink, body: Mapping[str, object], roots: Roots) -> Ref:
    text = json.dumps({**body, "roots": list(roots)}, separators=(",", ":"), check_circular=False)
    return sink.put(text.encode(), as_refs(*roots.values()), index=True)


def read_document(files: Files, ref: Ref, parse: Callable[[Body, Roots], T]) -> T:
    """What `parse` makes of a document. The result is shared through the pool: never change it."""
    pool = caches.pool()
    found = pool.recall((ref, parse))
    if found is None:
        block, size = read_block(files, ref), REF.itemsize
        with WellFormed(files, ref):
            split = child_count(ref) * size
            body = json.loads(block[split:])
            children = (block[start : start + size] for start in range(0, split, size))
            found = parse(body, dict(zip(body.pop("roots"), children, strict=True)))
        pool.remember((ref, parse), found, _GROWTH * len(block))
    return found


class WellFormed:
    """Reports what goes wrong in taking apart JSON that has passed its checksum, in a block or a numbered version."""

    __slots__ = ("_files", "_source")

    def __init__(self, files: Files, source: Ref | int | str) -> None:
        self._files, self._source = files, source

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, _MALFORMED):
            source = self._source
            file = (
                segment_name(*segment_of(as_refs(source)))
                if isinstance(source, bytes)
                else f"versions/{source}"
            )
            if isinstance(error, UnsupportedError):
                raise UnsupportedError(f"cannot read {self._files.location}/{file}: {error}") from None
            raise CorruptionError(f"{self._files.location}/{file} is malformed: {error!r}") from None
