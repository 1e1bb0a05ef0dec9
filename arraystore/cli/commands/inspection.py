"""The commands that describe a store: `ls`, `info`, `stats` and `history`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import click
import numpy as np

from arraystore.cli.advice import advice_lines
from arraystore.cli.options import common_options, examples, name_option, store_argument, version_option
from arraystore.cli.output import show
from arraystore.cli.text import field_values
from arraystore.face.array import Array
from arraystore.face.store import Store
from arraystore.model.lossy import ErrorBound
from arraystore.upkeep.stats import ArrayStats


@dataclass(frozen=True)
class ArrayLine:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    sparse: bool
    layout: str
    raw_bytes: int | None  # None for a sparse array


@dataclass(frozen=True)
class ArrayInfo:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    sparse: bool
    nnz: int | None  # None for a dense array
    raw_bytes: int
    layout: str
    tile: tuple[int, ...]
    order: str
    encoding: object
    error_bound: ErrorBound | None  # None if nothing is rounded
    codec: object
    fill_value: object
    attrs: Mapping[str, object]


@dataclass(frozen=True)
class StoreInfo:
    path: str
    version: int
    tags: Mapping[str, int]
    attrs: Mapping[str, object]
    arrays: list[ArrayInfo]


def _for_table(stats: ArrayStats) -> ArrayStats:
    """A sparse array's ratios to the dense form would mostly measure how empty it is."""
    return replace(stats, pool_ratio=None, disk_ratio=None) if stats.sparse else stats


def _describe(x: Array) -> ArrayInfo:
    return ArrayInfo(
        name=x.name,
        shape=x.shape,
        dtype=x.dtype,
        sparse=x.sparse,
        nnz=x.nnz if x.sparse else None,  # counting a dense array's would read all of it
        raw_bytes=x.nbytes,
        layout=x.layout,
        tile=x.tile,
        order=x.order,
        encoding=x.encoding,
        error_bound=x.error_bound,
        codec=x.codec,
        fill_value=x.fill_value,
        attrs=dict(x.attrs),
    )


@click.command(epilog=examples("ls data.arr", "ls data.arr --version raw --json"))
@store_argument
@version_option
@common_options
def ls(path: str, version: int | str | None, as_json: bool) -> None:
    """List a store's arrays, one a line."""
    with Store(path, version=version) as store:
        lines = [
            ArrayLine(x.name, x.shape, x.dtype, x.sparse, x.layout, None if x.sparse else x.nbytes)
            for x in map(store.__getitem__, store)
        ]
    show(lines, as_json)


@click.command(epilog=examples("info data.arr", "info data.arr --name X --version raw"))
@store_argument
@name_option("Show only this array.")
@version_option
@common_options
def info(path: str, name: str | None, version: int | str | None, as_json: bool) -> None:
    """Show a store's arrays, their settings and attributes."""
    with Store(path, version=version) as store:
        arrays = [_describe(store[each]) for each in (store if name is None else [name])]
        show(StoreInfo(str(store.path), store.version, store.tags, dict(store.attrs), arrays), as_json)


@click.command(epilog=examples("stats data.arr", "stats data.arr --name X --json"))
@store_argument
@name_option("Show only this array.")
@version_option
@common_options
def stats(path: str, name: str | None, version: int | str | None, as_json: bool) -> None:
    """Show sizes, compression, structure and advice.

    The advice says what compact and vacuum would gain. It is about the whole store as it is now, so --version
    leaves it out.
    """
    with Store(path, version=version) as store:
        result = store.stats()
        if name is not None:
            result = replace(result, arrays=[store[name].stats()])
    if as_json:
        return show(result, as_json)
    table = field_values(result) | {"arrays": list(map(_for_table, result.arrays))}
    del table["advice"]
    show(table, as_json)
    if advice := result.advice:
        click.echo("\n".join(["", *advice_lines(result.path, advice.compact, advice.vacuum)]))


@click.command(epilog=examples("history data.arr --last 5"))
@store_argument
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Show only the newest N versions.")
@common_options
def history(path: str, last: int | None, as_json: bool) -> None:
    """List the versions, oldest first."""
    with Store(path) as store:
        versions = store.history()
    show(versions if last is None else versions[-last:], as_json)


COMMANDS = [ls, info, stats, history]
