"""Comma-separated text."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from arraystore.formats.incoming import Contents
from arraystore.formats.outgoing import Export
from arraystore.formats.tables.text_reader import read_text
from arraystore.formats.tables.text_writer import write_text


def read(
    source: Path, members: Sequence[str] | None, scratch: Path, **options: Any
) -> AbstractContextManager[Contents]:
    return read_text(source, members, scratch, ",", **options)


def write(target: Path, export: Export, *, header: bool | None = None, delimiter: str = ",") -> None:
    write_text(target, export, "CSV", delimiter, header)
