"""Arrays and stores as HTML for notebooks. All stored text is cut and escaped."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import islice

from arraystore.face.corners import corners
from arraystore.model.owned import listed
from arraystore.ops.expressions.coded import Coded
from arraystore.read.items import kind_of, nbytes_of
from arraystore.read.names import dims_of, labels_of
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.limits import format_bytes
from arraystore.storage.codecs import describe_codec
from arraystore.write.sessions.session import Session

_ROWS = 20
_CHARACTERS = 200
_FIELDS = ("shape", "dtype", "size", "layout")


def to_html(session: Session, name: str | None) -> str:
    """One array or, given no name, the store."""
    place = f"at {session.repo.location}, version {session.head.version.number}"
    if name is None:
        catalog = session.catalog()
        names = listed(catalog.arrays)
        rows = ([each, *_summary(session.snapshot(each))] for each in names)
        title, attrs = "arraystore.Store", catalog.attrs
        table = _table(["array", *_FIELDS], rows, len(names))
    else:
        entry, snapshot = session.entry(name), session.snapshot(name)
        schema = entry.schema
        settings = dict(zip(_FIELDS, _summary(snapshot), strict=True)) | {
            "tile": _lengths(schema.tile[: len(schema.shape)]),
            "order": schema.order,
            "encoding": str(schema.encoding_option),
            "codec": describe_codec(schema.codec),
            "fill value": "empty" if schema.holds else str(schema.fill_value),
        }
        for axis, dim in enumerate(dims_of(snapshot)):
            labels = labels_of(snapshot, axis)
            if dim or labels is not None:
                settings[f"axis {axis}" + f", {dim}" * bool(dim)] = (
                    "" if labels is None else corners(Coded.of(labels), 6)
                )
        title, attrs = f"arraystore.Array {name}", entry.attrs
        values = corners(Coded.of(snapshot))
        table = _table([], settings.items(), len(settings)) + f"<pre>{escape(values)}</pre>"
    # The classes keep MathJax from typesetting what lies between two dollar signs.
    return (
        '<div class="arraystore tex2jax_ignore mathjax_ignore">'
        f"<p><b>{_text(title)}</b> {_text(place)}</p>{table}{_attributes(attrs)}</div>"
    )


def _summary(snapshot: Snapshot) -> list[str]:
    schema = snapshot.schema
    size = "sparse" if schema.sparse else format_bytes(nbytes_of(snapshot))
    return [_lengths(schema.shape), kind_of(snapshot), size, schema.layout["name"]]


def _lengths(lengths: Sequence[int]) -> str:
    return " x ".join(f"{length:,}" for length in lengths) or "()"


def _attributes(attrs: Mapping[str, object]) -> str:
    rows = ([key, json.dumps(value, ensure_ascii=False)] for key, value in attrs.items())
    return _table(["attribute", "value"], rows, len(attrs))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], count: int) -> str:
    lines = [_row("th", header)] if header else []
    lines += [_row("td", row) for row in islice(rows, _ROWS)]
    lines += [_row("td", [f"and {count - _ROWS:,} more"])] if count > _ROWS else []
    return f"<table>{''.join(lines)}</table>" if count else ""


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{_text(c)}</{tag}>' for c in cells) + "</tr>"


def _text(text: str) -> str:
    cut = text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "..."
    return escape("".join(char if char.isprintable() else ascii(char)[1:-1] for char in cut))
