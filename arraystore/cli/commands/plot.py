"""The `plot` command."""

import os
from pathlib import Path

import click

from arraystore.cli.options import (
    chosen_array,
    command,
    name_option,
    store_argument,
    version_option,
)
from arraystore.cli.output import progress_bar
from arraystore.face.store import Store
from arraystore.runtime.errors import ExistsError, InvalidError, NotFoundError
from arraystore.runtime.exports import optional_import
from arraystore.storage.blocks import Blocks


@command("plot data.arr --name X -o X.png --bins 64")
@store_argument
@click.option("-o", "--output", required=True, metavar="FILE", help="The PNG file to write.")
@name_option("The array, if the store has several.")
@version_option
@click.option(
    "--bins",
    type=click.IntRange(1, 1000),
    default=256,
    metavar="N",
    help="The most along an axis; 256 by default.",
)
@click.option("--overwrite", is_flag=True, help="Replace the file, once the new one is whole.")
def plot(
    path: str, output: str, name: str | None, version: int | str | None, bins: int, overwrite: bool
) -> object:
    """Draw a matrix's density map, with the outlines of its tiles."""
    from arraystore.cli.density import density, outlines

    target = _checked(output, overwrite)
    with optional_import("plot needs the matplotlib package", "plot", "matplotlib"):
        from arraystore.cli.figure import draw
    with Store(path, version=version) as store:
        x = chosen_array(store, name)
        if x.ndim != 2 or 0 in x.shape:
            raise InvalidError(
                f"plot needs a matrix with at least one cell, but {x.name!r} has shape {x.shape}"
            )
        snapshot = x._snapshot()
        with progress_bar("Mapping") as progress:
            found = density(snapshot, bins, progress)
        tiles = outlines(snapshot, Blocks(store._session.repo.files))
        staging = target.with_name(f".{target.name[:50]}.plotting-{os.urandom(4).hex()}")
        try:
            with staging.open("xb") as file:
                draw(file, x.name, x.layout, found, tiles)
            (os.replace if overwrite else os.link)(staging, target)  # a link never replaces a file
        finally:
            staging.unlink(missing_ok=True)
        dense, sparse = (
            (len(tiles.dense), len(tiles.sparse)) if tiles else (None, None)
        )  # too many to outline
        counts = {"entries": int(found.counts.sum()), "dense_tiles": dense, "sparse_tiles": sparse}
        return {"path": str(target), "name": x.name, "version": store.version} | counts


def _checked(output: str, overwrite: bool) -> Path:
    if not output.lower().endswith(".png"):
        raise InvalidError(f"plot writes a PNG, so the name of its file must end in .png, unlike {output!r}")
    if "://" in output:
        raise InvalidError("a picture goes to a local file, not to a URL")
    target = Path(os.path.realpath(output))
    if not target.parent.is_dir():
        raise NotFoundError(f"there is no folder {target.parent}; make it, or choose another path")
    if target.exists() and not target.is_file():
        raise ExistsError(f"{target} exists and is not a file, so it is never replaced; choose another path")
    if target.exists() and not overwrite:
        raise ExistsError(f"{target} exists; choose another path, or replace it with --overwrite")
    return target


COMMANDS = [plot]
