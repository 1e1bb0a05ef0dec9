"""The `show` command."""

from itertools import product
from typing import TypeVar

import click
import numpy as np

from arraystore.cli.excerpts import Listing, Table, column_names, excerpt
from arraystore.cli.options import (
    chosen_array,
    command,
    name_option,
    slice_argument,
    store_argument,
    version_option,
)
from arraystore.cli.output import print_table
from arraystore.cli.slices import parse_slice
from arraystore.cli.text import format_field, printable, shortened
from arraystore.face.corners import excerpt_of
from arraystore.face.store import Store

T = TypeVar("T")

_GAP = "..."
_LABEL_CHARACTERS = 40


def _print_excerpt(found: Table | Listing) -> None:
    size = format_field("shape", found.shape)
    click.echo(printable(f"{found.name}, version {found.version}: {size} {found.dtype}"))
    if isinstance(found, Listing):
        _print_listing(found)
    elif not found.shape:
        click.echo(_number(found.values[()]))
    elif found.values.size:
        _print_planes(found)


def _print_listing(found: Listing) -> None:
    if not found.coords:
        return click.echo("No entries.")
    rows = [[", ".join(map(str, at)), _number(v)] for at, v in zip(found.coords, found.values, strict=True)]
    rows = [["index", "value"], *rows]
    if found.columns:
        rows = [[*row, _label(name)] for row, name in zip(rows, ["column", *found.columns], strict=True)]
    print_table(rows, [True, True, False][: len(rows[0])], True, wrap=False)
    if found.truncated:
        click.echo(f"{_GAP} more entries follow; narrow the slice, or raise --max-rows")


def _print_planes(found: Table) -> None:
    labels = [
        list(map(_label, own or map(str, at))) for own, at in zip(found.labels, found.indices, strict=True)
    ]
    if found.columns:
        labels[-1] = list(map(_label, found.columns))
    if len(labels) == 1:
        rows = [[label, _number(value)] for label, value in zip(labels[0], found.values, strict=True)]
        print_table(_gapped(rows, found.shape[0], [_GAP] * 2), [True, True], False, wrap=False)
    for place in product(*map(range, found.values.shape[:-2])) if len(labels) > 1 else ():
        if place:
            where = (f"axis {found.axes[n]} at {labels[n][i]}" for n, i in enumerate(place))
            click.echo("\n" + ", ".join(where))
        header = ["", *_gapped(labels[-1], found.shape[-1], _GAP)]
        rows = [
            [label, *_gapped(list(map(_number, row)), found.shape[-1], _GAP)]
            for label, row in zip(labels[-2], found.values[place], strict=True)
        ]
        rows = _gapped(rows, found.shape[-2], [_GAP] * len(header))
        print_table([header, *rows], [True] * len(header), True, wrap=False)
    if found.truncated:
        click.echo("Only the ends are shown; narrow the slice, or raise --max-rows or --max-columns")


def _gapped(shown: list[T], length: int, gap: T) -> list[T]:
    middle = len(shown) - len(shown) // 2
    return shown if len(shown) == length else [*shown[:middle], gap, *shown[middle:]]


def _number(value: object) -> str:
    """Floats to six digits, and only the start of a text, so that a row fits. JSON has them in full."""
    if not isinstance(value, np.generic):
        return printable(excerpt_of(value))
    return f"{value:.6g}" if value.dtype.kind in "fc" else printable(str(value))


def _label(name: str) -> str:
    return shortened(name, _LABEL_CHARACTERS)


@command(
    "show data.arr --name X",
    "show data.arr --name X '100:105, ::2'",
    "show data.arr --name X -3: --version raw",
    """show data.arr --name X ':5, ["age", "height"]' --json""",
    text=_print_excerpt,
    context_settings={"ignore_unknown_options": True},  # so that a slice may start with a minus sign
)
@store_argument
@slice_argument
@name_option("The array, if the store has several.")
@version_option
@click.option(
    "--max-rows", type=click.IntRange(1, 1000), default=20, metavar="N", help="20 by default, 1,000 at most."
)
@click.option(
    "--max-columns", type=click.IntRange(1, 200), default=8, metavar="N", help="8 by default, 200 at most."
)
def show(
    path: str, key: str, name: str | None, version: int | str | None, max_rows: int, max_columns: int
) -> object:
    """Print a slice of an array.

    SLICE is what goes between NumPy's brackets: integers, ranges, ... and one list. Column names go in double
    quotes. Of a large slice, only the ends are read and shown; of a large sparse one, the first entries.
    """
    with Store(path, version=version) as store:
        x = chosen_array(store, name)
        return excerpt(x, parse_slice(key, x.shape, column_names(x)), max_rows, max_columns)


COMMANDS = [show]
