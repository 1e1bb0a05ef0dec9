"""The options of `import` and `export` that only some formats take. Each is passed on under its own name."""

import csv
from collections.abc import Callable
from typing import Any

import click

from arraystore.cli.options import F, parse_row_shape, parse_tile


def stacked(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options as one decorator, in the order of the help."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def parse_columns(text: str) -> list[str]:
    """Names or positions between commas. A name that holds a comma goes in double quotes."""
    try:
        (names,) = csv.reader([text], skipinitialspace=True, strict=True)
    except csv.Error:
        names = []
    if not names:
        raise ValueError(
            f"{text!r} is not a list of columns; give names or positions, as in age,height or 0,3"
        )
    return names


def _list_or_none(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[str] | None:
    return list(values) or None


_delimiter = click.option(
    "--delimiter", metavar="CHAR", help="CSV, TSV: what parts the cells, such as ';' or tab."
)
_base = click.IntRange(0, 1)

read_options = stacked(
    click.option(
        "--columns", type=parse_columns, metavar="A,B", help="CSV, TSV, Parquet: names, or positions from 0."
    ),
    click.option("--text", type=parse_columns, metavar="A,B", help="CSV, TSV: columns to read as text."),
    click.option("--header/--no-header", default=None, help="CSV, TSV: whether the first line is names."),
    _delimiter,
    click.option("--decimal", type=click.Choice([".", ","]), help="CSV, TSV: the decimal mark."),
    click.option(
        "--skip-rows", type=click.IntRange(min=0), metavar="N", help="CSV, TSV: lines to skip at the top."
    ),
    click.option(
        "--missing",
        metavar="TEXT",
        multiple=True,
        callback=_list_or_none,
        help="CSV, TSV: a cell that stands for no value. Repeatable.",
    ),
    click.option(
        "--empty-rows",
        type=click.Choice(["skip", "keep"]),
        help="CSV, TSV: what to do with rows of empty cells.",
    ),
    click.option("--text-encoding", metavar="NAME", help="CSV, TSV: such as latin-1 or utf-16."),
    click.option("--base", type=_base, metavar="0|1", help="LIBSVM, tns: the first index."),
    click.option("--width", type=click.IntRange(min=0), metavar="N", help="LIBSVM: the number of features."),
    click.option("--shape", type=parse_tile, metavar="SHAPE", help="tns: the tensor's shape."),
    click.option(
        "--decode/--no-decode",
        default=None,
        help="Zarr, NetCDF, HDF5: apply scale_factor, add_offset and _FillValue (the default), or keep the codes.",
    ),
    click.option("--layer", metavar="NAME", help="AnnData: take only this layer."),
    click.option("--genome", metavar="NAME", help="10x: take only this genome."),
    click.option(
        "--row-shape",
        type=parse_row_shape,
        metavar="SHAPE",
        help="LMDB: each value's shape, as in 28,28 or ().",
    ),
    click.option("--key-order", metavar="bytes|decimal|little", help="LMDB: how the keys number the rows."),
)

write_options = stacked(
    click.option("--chunks", type=parse_tile, metavar="SHAPE", help="Zarr, HDF5, TileDB: chunk shape."),
    click.option("--zarr-format", type=click.IntRange(2, 3), metavar="2|3", help="Zarr: 3 by default."),
    click.option("--netcdf-format", type=click.IntRange(3, 4), metavar="3|4", help="NetCDF: 4 by default."),
    click.option(
        "--header/--no-header", default=None, help="CSV, TSV: write a line of names. tns: write the shape."
    ),
    _delimiter,
    click.option(
        "--row-lists/--no-row-lists", default=None, help="Parquet: one column of lists, or a column for each."
    ),
    click.option("--base", type=_base, metavar="0|1", help="LIBSVM: the first index."),
    click.option(
        "--sparse-format", type=click.Choice(["csr", "coo"]), help="npz: the form of a sparse array."
    ),
)
