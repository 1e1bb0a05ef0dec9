"""The commands that copy arrays: `import`, `export` and `convert`."""

from collections.abc import Iterable
from typing import Any

import click

from arraystore.cli.completion import complete_arrays
from arraystore.cli.format_options import read_options, stacked, write_options
from arraystore.cli.options import (
    check_store_name,
    command,
    name_option,
    parse_tile,
    store_argument,
    version_option,
)
from arraystore.cli.output import facts, progress_bar
from arraystore.face.store import DEFAULT_NAME, Store
from arraystore.layouts.registry import LAYOUTS
from arraystore.model import lossy


class _Formats(click.Choice):
    """The formats' names. They are looked up on first use, so that other commands start without that room."""

    def __init__(self) -> None:
        self.case_sensitive = True

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        from arraystore.formats.registry import FORMATS

        return tuple(FORMATS)


_format_option = click.option("--format", type=_Formats(), help="The format, if the suffix does not say.")
_storage_options = stacked(
    click.option(
        "--sparse/--dense",
        default=None,
        help="Store only the entries, or every cell. By default, as they come.",
    ),
    click.option("--layout", metavar="NAME", help=f"Layout: {', '.join(LAYOUTS)}."),
    click.option("--tile", type=parse_tile, metavar="SHAPE", help="Tile shape, as in 4096,256."),
    click.option("--order", metavar="NAME", help="Order of tiles and cells, such as row, column or z."),
    click.option(
        "--encoding",
        metavar="NAME",
        help=f"Page encoding. These round the values: {', '.join(lossy.FORMATS)}.",
    ),
    click.option("--codec", metavar="NAME", help="Block codec, such as lz4, zstd or none."),
)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {option: value for option, value in options.items() if value is not None}


def _moved(store: Store, names: Iterable[str]) -> dict[str, object]:
    return {"arrays": [facts(store[name], "raw_bytes", "layout", "order", "tile") for name in names]}


def _committed(store: Store) -> dict[str, object]:
    with store:
        commit = next(entry for entry in store.history() if entry.version == store.version)
        about = {"path": store.path, "version": store.version, "bytes_written": commit.bytes_written}
        return about | _moved(store, commit.arrays)


@command(
    "import matrix.npy new.arr --tile 4096,256",
    "import table.csv new.arr --columns age,height --missing '?' --name people",
    "import matrix.npy sparse.arr --sparse --dtype float32",
)
@click.argument("source", metavar="FILE", type=click.Path(readable=False))
@store_argument
@click.option("--name", metavar="NAME", help="Name for the array, when only one is imported.")
@click.option("--member", "members", metavar="NAME", multiple=True, help="Take only this array. Repeatable.")
@_format_option
@click.option("--overwrite", is_flag=True, help="Replace arrays of the same name, as a new version.")
@_storage_options
@click.option("--keep", type=click.IntRange(min=1), metavar="N", help="Store a policy to keep N versions.")
@click.option(
    "--dtype", metavar="DTYPE", help="Cast to this dtype. For foreign LMDB, the dtype of its values."
)
@read_options
def import_(source: str, path: str, members: tuple[str, ...], **options: Any) -> object:
    """Copy the arrays of a file into a new or existing store.

    The file is streamed, and all its arrays arrive in one commit or not at all.
    """
    from arraystore.formats import import_file

    check_store_name(path)
    with progress_bar("Importing") as progress:
        store = import_file(source, path, members=members or None, progress=progress, **_given(options))
    return _committed(store)


@command(
    "export data.arr data.h5",
    "export data.arr X.zarr --name X --version raw",
    "export data.arr X.csv.gz --name X --no-header",
)
@store_argument
@click.argument("target", metavar="FILE", type=click.Path(readable=False))
@name_option("Export this array by itself, rather than in a group.")
@click.option(
    "--member",
    "members",
    metavar="NAME",
    multiple=True,
    shell_complete=complete_arrays,
    help="Take only this array. Repeatable.",
)
@version_option
@_format_option
@click.option("--overwrite", is_flag=True, help="Replace the file, once the new one is whole.")
@write_options
def export(
    path: str,
    target: str,
    name: str | None,
    members: tuple[str, ...],
    version: int | str | None,
    **options: Any,
) -> object:
    """Copy the arrays of a store into a file of another format.

    The file appears whole or not at all.
    """
    from arraystore.formats import export_file
    from arraystore.formats.registry import find_format, local_path

    if name is not None and members:
        raise click.UsageError("give --name for one array or --member for a group, not both")
    with Store(path, version=version) as store:
        if name is None and not members and list(store) == [DEFAULT_NAME] and not store.attrs:
            name = DEFAULT_NAME  # nobody named it, so there is no name for a group to keep
        source = store if name is None else store[name]
        with progress_bar("Exporting") as progress:
            export_file(source, target, members=members or None, progress=progress, **_given(options))
        written = local_path(target)
        about = {"path": str(written), "format": find_format(written, options["format"]).name}
        return (
            about
            | {"version": store.version}
            | _moved(store, [name] if name else dict.fromkeys(members) or store)
        )


@command(
    "convert data.arr --name X --order column",
    "convert data.arr tree.arr --layout labtree",
    "convert data.arr --name X --sparse",
)
@click.argument("path", metavar="SOURCE", type=click.Path(readable=False))
@click.argument("target", required=False, type=click.Path(readable=False))
@name_option("Convert only this array.")
@_storage_options
@click.option("--overwrite", is_flag=True, help="Replace arrays of the same name in TARGET.")
def convert_(path: str, target: str | None, **options: Any) -> object:
    """Change the layout, order, tiling or compression of arrays.

    The result is a new version of the store SOURCE, or goes into the store TARGET. Attributes, fill values
    and the settings that are not given stay as they are.
    """
    from arraystore.formats.conversion import convert

    check_store_name(target)
    with progress_bar("Converting") as progress:
        store = convert(path, target, progress=progress, **_given(options))
    return _committed(store)


COMMANDS = [import_, export, convert_]
