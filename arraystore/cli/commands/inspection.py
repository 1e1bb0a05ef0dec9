"""The commands that describe a store: `ls`, `info`, `stats`, `history` and `diff`."""

from dataclasses import replace

import click

from arraystore.cli.advice import advice_lines
from arraystore.cli.completion import complete_tags
from arraystore.cli.options import command, name_option, parse_version, store_argument, version_option
from arraystore.cli.output import facts, print_text, progress_bar
from arraystore.cli.text import field_values
from arraystore.face.array import Array
from arraystore.face.store import Store
from arraystore.read.names import labels_of
from arraystore.runtime.job import Job
from arraystore.upkeep.diff import StoreDiff, diff
from arraystore.upkeep.stats import ArrayStats, StoreStats


def _for_table(stats: ArrayStats) -> ArrayStats:
    """A sparse array's ratios to the dense form would mostly measure how empty it is."""
    return replace(stats, pool_ratio=None, disk_ratio=None) if stats.sparse else stats


def _print_stats(result: StoreStats) -> None:
    table = field_values(result) | {"arrays": list(map(_for_table, result.arrays))}
    del table["advice"]
    print_text(table)
    if advice := result.advice:
        click.echo("\n".join(["", *advice_lines(result.path, advice.compact, advice.vacuum)]))


def _describe(x: Array) -> dict[str, object]:
    count = {"nnz": x.nnz if x.sparse else None}  # counting a dense array's would read all of it
    settings = facts(
        x, "raw_bytes", "layout", "tile", "order", "encoding", "error_bound", "codec", "fill_value"
    )
    labelled = [axis for axis in range(x.ndim) if labels_of(x._whole(), axis) is not None]
    names = {"dims": x.dims if any(x.dims) else None, "labelled_axes": labelled}
    return facts(x, "sparse", "ragged") | count | settings | names | {"attrs": dict(x.attrs)}


@command("ls data.arr", "ls data.arr --version raw --json")
@store_argument
@version_option
def ls(path: str, version: int | str | None) -> object:
    """List a store's arrays, one a line."""
    with Store(path, version=version) as store:
        arrays = map(store.__getitem__, store)
        return [facts(x, "sparse", "layout") | {"raw_bytes": None if x.sparse else x.nbytes} for x in arrays]


@command("info data.arr", "info data.arr --name X --version raw")
@store_argument
@name_option("Show only this array.")
@version_option
def info(path: str, name: str | None, version: int | str | None) -> object:
    """Show a store's arrays, their settings and attributes.

    Long attributes, such as thousands of column names, are cut short. --json has them whole.
    """
    with Store(path, version=version) as store:
        arrays = [_describe(store[each]) for each in (store if name is None else [name])]
        about = {"path": store.path, "version": store.version, "tags": store.tags}
        return about | {"attrs": dict(store.attrs), "arrays": arrays}


@command("stats data.arr", "stats data.arr --name X --json", text=_print_stats)
@store_argument
@name_option("Show only this array.")
@version_option
def stats(path: str, name: str | None, version: int | str | None) -> object:
    """Show sizes, compression, structure and advice.

    The advice says what compact and vacuum would gain. It is about the whole store as it is now, so --version
    leaves it out.
    """
    with Store(path, version=version) as store:
        result = store.stats()
        return result if name is None else replace(result, arrays=[store[name].stats()])


@command("history data.arr --last 5")
@store_argument
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Show only the newest N versions.")
def history(path: str, last: int | None) -> object:
    """List the versions, oldest first."""
    with Store(path) as store:
        return store.history()[-last if last else 0 :]


def _print_diff(result: StoreDiff) -> None:
    if not result:
        return click.echo(f"No difference between versions {result.old_version} and {result.new_version}.")
    print_text(result)


@command("diff data.arr raw", "diff data.arr 1 2 --name X --json", text=_print_diff)
@store_argument
@click.argument("old", type=parse_version, shell_complete=complete_tags)
@click.argument("new", type=parse_version, shell_complete=complete_tags, required=False)
@name_option("Compare only this array.")
def diff_(path: str, old: int | str, new: int | str | None, name: str | None) -> object:
    """Show what differs between two versions.

    OLD and NEW are numbers or tags, and NEW is the newest by default. It lists attributes, arrays and regions,
    with the cells changed and the largest difference. Data that the versions share is not compared.
    """
    with (
        Store(path, version=old) as before,
        Store(path, version=new) as after,
        progress_bar("Comparing") as progress,
    ):
        return diff(before._session.head, after._session.head, name, Job.begin(progress))


COMMANDS = [ls, info, stats, history, diff_]
