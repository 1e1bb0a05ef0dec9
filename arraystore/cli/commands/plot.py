"""The `plot` command."""

import os
from pathlib import Path

import click

from arraystore.cli.excerpts import column_names
from arraystore.cli.options import (
    chosen_array,
    command,
    name_option,
    parse_tile,
    slice_argument,
    store_argument,
    version_option,
)
from arraystore.cli.output import progress_bar
from arraystore.cli.slices import parse_slice
from arraystore.face.array import Array
from arraystore.face.store import Store
from arraystore.model.selection import Region
from arraystore.runtime.errors import ExistsError, InvalidError, NotFoundError
from arraystore.runtime.exports import optional_import

_CHANNELS = 4  # an axis no longer than this is not drawn by default


@command(
    "plot data.arr --name X -o X.png --bins 64",
    "plot data.arr --name X ':100' -o top.png --show density --axes 1,0 --tiles",
    context_settings={"ignore_unknown_options": True},  # so that a slice may start with a minus sign
)
@store_argument
@slice_argument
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
@click.option(
    "--show", type=click.Choice(["values", "density"]), help="By default, density only for a sparse array."
)
@click.option("--axes", type=parse_tile, metavar="A,B", help="The axes that run down and across.")
@click.option(
    "--tiles/--no-tiles",
    default=None,
    help="Outline the tiles. By default, on a density map with room for them.",
)
@click.option("--overwrite", is_flag=True, help="Replace the file, once the new one is whole.")
def plot(
    path: str,
    key: str,
    output: str,
    name: str | None,
    version: int | str | None,
    bins: int,
    show: str | None,
    axes: tuple[int, ...] | None,
    tiles: bool | None,
    overwrite: bool,
) -> object:
    """Draw an array's values or density, and its tiles.

    SLICE picks a box by integers and ranges, as in '5, :100'. Two of its axes are drawn, and the others averaged.
    """
    from arraystore.cli.bins import Bins, fill_bins, outlines

    target = _checked(output, overwrite)
    with optional_import("plot needs the matplotlib package", "plot", "matplotlib"):
        from arraystore.cli.figure import draw
    with Store(path, version=version) as store:
        x = chosen_array(store, name)
        box, snapshot = _box(x, key), x._snapshot()
        with progress_bar("Mapping") as progress:
            found = fill_bins(Bins(box, _drawn_axes(box.shape, axes), bins), snapshot, progress)
        values = show == "values" if show else not x.sparse
        boxes, tiles = outlines(snapshot, box), False if values and tiles is None else tiles
        staging = target.with_name(f".{target.name[:50]}.plotting-{os.urandom(4).hex()}")
        try:
            with staging.open("xb") as file:
                draw(file, x.name, snapshot.schema, found, boxes, values=values, tiles=tiles)
            (os.replace if overwrite else os.link)(staging, target)  # a link never replaces a file
        finally:
            staging.unlink(missing_ok=True)
        return {
            "path": str(target),
            "name": x.name,
            "version": store.version,
            "shown": "values" if values else "density",
            "axes": found.axes,
            "entries": int(found.filled.sum()),
            "dense_tiles": boxes and len(boxes.dense),
            "sparse_tiles": boxes and len(boxes.sparse),
        }


def _box(x: Array, key: str) -> Region:
    picks = [range(i, i + 1) if isinstance(i, int) else i for i in parse_slice(key, x.shape, column_names(x))]
    runs = [pick for pick in picks if isinstance(pick, range) and (pick.step == 1 or len(pick) < 2)]
    if len(runs) < len(picks):
        raise InvalidError(f"plot draws a box, so its slice takes no step or list, unlike {key!r}")
    if x.ndim < 2 or not all(runs):
        shape = tuple(map(len, runs))
        raise InvalidError(f"plot needs two axes and a cell, but {x.name!r} has shape {shape} there")
    return Region(tuple(run[0] for run in runs), tuple(run[-1] + 1 for run in runs))


def _drawn_axes(shape: tuple[int, ...], given: tuple[int, ...] | None) -> tuple[int, int]:
    """By default the last two, passing over the short ones, such as an image's channels."""
    if given is None:
        given = tuple(sorted(sorted(range(len(shape)), key=lambda a: min(shape[a], _CHANNELS + 1))[-2:]))
    if len(given) != 2 or given[0] == given[1] or max(given) >= len(shape):
        raise InvalidError(f"--axes takes two different axes from 0 to {len(shape) - 1}, as in 0,1")
    return given[0], given[1]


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
