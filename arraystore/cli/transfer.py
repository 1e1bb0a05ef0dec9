"""The command that brings data in: `import`."""

from dataclasses import dataclass
from typing import Any

import click

from arraystore.cli.options import common_options, parse_tile, store_argument
from arraystore.cli.output import progress_bar, show
from arraystore.formats import import_file
from arraystore.formats.registry import SUFFIXES


@dataclass(frozen=True)
class ImportedArray:
    name: str
    shape: tuple[int, ...]
    dtype: str
    raw_bytes: int


@dataclass(frozen=True)
class ImportResult:
    path: str
    version: int
    bytes_written: int
    arrays: list[ImportedArray]


@click.command("import")
@click.argument("source", metavar="FILE", type=click.Path(readable=False))
@store_argument
@click.option("--name", metavar="NAME", help="Name for the array, when only one is imported.")
@click.option("--member", "members", metavar="NAME", multiple=True, help="Take only this array. Repeatable.")
@click.option("--format", type=click.Choice(list(SUFFIXES)), help="The format, if the suffix does not say.")
@click.option("--overwrite", is_flag=True, help="Replace arrays of the same name, as a new version.")
@click.option("--layout", metavar="NAME", help="Layout of the arrays.")
@click.option("--tile", type=parse_tile, metavar="SHAPE", help="Tile shape, as in 4096,256.")
@click.option("--order", metavar="NAME", help="Order of tiles and cells.")
@click.option("--encoding", metavar="NAME", help="Page encoding.")
@click.option("--codec", metavar="NAME", help="Block codec, such as lz4, zstd or none.")
@click.option("--keep", type=click.IntRange(min=1), metavar="N", help="Store a policy to keep N versions.")
@common_options
def import_(source: str, path: str, members: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Copy the arrays of a file into a new or existing store.

    The file is streamed, and all its arrays arrive in one commit or not at all.
    """
    given = {option: value for option, value in options.items() if value is not None}
    with progress_bar("Importing") as progress:
        store = import_file(source, path, members=members or None, progress=progress, **given)
    with store:
        commit = next(entry for entry in store.history() if entry.version == store.version)
        arrays = [store[name] for name in commit.arrays]
        imported = [ImportedArray(x.name, x.shape, str(x.dtype), x.nbytes) for x in arrays]
        show(ImportResult(str(store.path), store.version, commit.bytes_written, imported), as_json)


COMMANDS = [import_]
