"""Printing results and progress.

A result is a record or a list of them. A record is a dataclass or a dict, and is printed field by field.
Cells are `Text` objects, which rich never parses as markup.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass

import click

from arraystore.cli.text import field_values, format_field, to_json
from arraystore.face.array import Array

_PIPE_WIDTH = 100_000  # a record stays on one line for grep


def print_json(result: object) -> None:
    click.echo(json.dumps(to_json(result), indent=2))


def print_text(result: object) -> None:
    """Print a list as a row for each record, and a single record as a line for each field."""
    if isinstance(result, list):
        _print_rows(result)
    else:
        _print_record(result)


def facts(x: Array, *names: str) -> dict[str, object]:
    """A record of an array's name, shape and dtype, and then these of its properties."""
    names = "name", "shape", "dtype", *names
    return {name: getattr(x, "nbytes" if name == "raw_bytes" else name) for name in names}


def _print_rows(records: Sequence[object]) -> None:
    if not records:
        return
    first = field_values(records[0])
    rows = [[format_field(*field) for field in field_values(record).items()] for record in records]
    print_table([list(map(_label, first)), *rows], [type(value) is int for value in first.values()], True)


def _print_record(record: object) -> None:
    lines = []
    nested: list[object] = []
    for name, value in field_values(record).items():
        if isinstance(value, list | tuple) and value and (is_dataclass(value[0]) or type(value[0]) is dict):
            nested.extend(value)
        elif name == "structure":
            lines += [[_label(key), format_field(key, figure)] for key, figure in value.items()]
        else:
            lines.append([_label(name), format_field(name, value)])
    print_table(lines, [False, False], False)
    for child in nested:
        click.echo()
        _print_record(child)


def _label(name: str) -> str:
    return name.replace("_", " ")


def print_table(rows: list[list[str]], numeric: list[bool], has_header: bool, *, wrap: bool = True) -> None:
    """The cells must be `printable` already. With `wrap`, they fold to fit a terminal."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=has_header)
    for index, right in enumerate(numeric):
        table.add_column(
            Text(rows[0][index]) if has_header else "",
            justify="right" if right else "left",
            overflow="fold",
            style="bold" if index == 0 and not has_header else None,
        )
    for row in rows[has_header:]:
        table.add_row(*map(Text, row))
    console = Console(width=None if wrap and sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A `progress=` callback that draws on standard error, or None where that is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
