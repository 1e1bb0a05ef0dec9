"""Drawing a map of bins and its tiles. Only this module imports matplotlib, and only `plot` imports it."""

import warnings
from typing import IO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import Colormap, LinearSegmentedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from arraystore.cli.bins import MOST_OUTLINES, Bins, Outlines
from arraystore.cli.text import shortened
from arraystore.model.schema import Schema
from arraystore.model.selection import Region

_PIXELS = 1000  # about, along a side of the map
_MOST_INK = 0.2 * _PIXELS**2  # that outlines may cover unless they were asked for
_LINE_PIXELS, _MARK_PIXELS = 2, 36
_LONGEST_NAME = 60
_LONGEST_RATIO = 4  # of the sides of a matrix that is drawn to scale
_STYLES = {"sparse": ("#0072b2", "dashed", 0.7), "dense": ("#d55e00", "solid", 1.1)}


def draw(
    file: IO[bytes],
    name: str,
    schema: Schema,
    bins: Bins,
    outlines: Outlines | None,
    *,
    values: bool,
    tiles: bool | None,
) -> None:
    """Write a PNG of mean `values`, or else density. With `tiles=None`, outlines may hide little."""
    figure = Figure(figsize=(9, 8.4), dpi=150, layout="constrained")
    axes = figure.add_subplot()
    shown, colors, norm, meaning = _values(schema, bins) if values else _density(bins)
    (top, left), (rows, columns) = (float(bins.box.lo[axis]) for axis in bins.axes), map(float, bins.shape)
    height, width = (float(count * side) for count, side in zip(shown.shape, bins.step, strict=True))
    image = axes.imshow(
        shown,
        cmap=colors,
        norm=norm,
        extent=(left, left + width, top + height, top),
        aspect="equal" if max(rows, columns) <= _LONGEST_RATIO * min(rows, columns) else "auto",
        interpolation="nearest",
    )
    down, across = ("row", "column") if (schema.rank, bins.axes) == (2, (0, 1)) else map(_axis, bins.axes)
    axes.set(xlim=(left, left + columns), ylim=(top + rows, top), xlabel=across, ylabel=down)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True))
    label = f"{meaning}, in bins of {bins.step[0]:,} x {bins.step[1]:,}"
    if others := [str(a) for a, length in enumerate(bins.box.shape) if length > 1 and a not in bins.axes]:
        label += f" and over {_axis(', '.join(others))}"
    figure.colorbar(image, ax=axes, shrink=0.7, label=label)
    if tiles is not False:
        handles = _outline(axes, bins, outlines, forced=bool(tiles))
        figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)

    part = " x ".join(f"{n:,}" for n in schema.shape) if bins.box == schema.domain else str(bins.box)
    about = f"{part}, {int(bins.filled.sum()):,} entries, {schema.layout['name']}"
    title = f"{shortened(name, _LONGEST_NAME)}\n{about}"
    axes.set_title(title, parse_math=False, usetex=False)  # a name is never a formula
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a letter is drawn as a box
        figure.savefig(file, format="png")


def _axis(number: object) -> str:
    return f"axis {number}"


def _density(bins: Bins) -> tuple[np.ndarray, Colormap, Normalize, str]:
    shares = bins.filled / bins.sizes
    highest = shares.max() or 1
    norm = LogNorm(shares[shares > 0].min(initial=highest / 10), highest)
    greys = LinearSegmentedColormap.from_list("density", ["0.78", "0.05"])
    return np.ma.masked_equal(shares, 0), greys, norm, "share of cells filled"


def _values(schema: Schema, bins: Bins) -> tuple[np.ndarray, str, Normalize, str]:
    """The scale leaves out the highest and lowest hundredth of the bins, so that an outlier does not flatten it."""
    means = np.ma.masked_invalid(bins.means(None if schema.sparse else schema.fill_value))
    means = np.ma.clip(means, -1e300, 1e300)  # matplotlib subtracts the ends
    finite = means.compressed() if means.count() else np.zeros(1)
    low, high = np.quantile(finite, [0.01, 0.99])
    norm = Normalize(low, high) if low < high else Normalize(finite.min(), finite.max())
    what = "magnitude" if schema.dtype.kind == "c" else "entry" if schema.sparse else "value"
    return means, "viridis", norm, f"mean {what}"


def _outline(axes: Axes, bins: Bins, outlines: Outlines | None, *, forced: bool) -> list[Line2D]:
    """Draw the tiles, and return the legend's entries."""
    if outlines is None:
        return [Line2D([], [], linestyle="none", label=f"over {MOST_OUTLINES:,} tiles, not outlined")]
    handles = []
    for kind, (color, dashes, width) in _STYLES.items():
        boxes = getattr(outlines, kind)
        label = f"{len(boxes):,} {kind} tile{'s' * (len(boxes) != 1)}"
        polygons = np.unique(
            np.array([_corners(box, bins) for box in boxes], float).reshape(-1, 4, 2), axis=0
        )
        sides = np.ptp(polygons, axis=1) * _PIXELS / np.array(bins.shape[::-1], float)
        tiny = (sides < 1).all(axis=1)  # its outline would vanish, so a mark stands for it
        if not forced and 2 * _LINE_PIXELS * sides.sum() + _MARK_PIXELS * tiny.sum() > _MOST_INK:
            handles.append(Line2D([], [], linestyle="none", label=f"{label}, outlined only with --tiles"))
            continue
        style = {"linestyle": dashes, "linewidth": width}
        axes.add_collection(
            PolyCollection(
                list(polygons), facecolor="none", edgecolor=color, clip_on=False, zorder=3, **style
            ),
            autolim=False,
        )
        axes.plot(*polygons[tiny, 0].T, "s", color=color, markersize=2.5, clip_on=False, zorder=3)
        handles.append(Line2D([], [], color=color, label=label, **style))
    return handles


def _corners(box: Region, bins: Bins) -> list[tuple[int, int]]:
    (y0, y1), (x0, x1) = ((box.lo[axis], box.hi[axis]) for axis in bins.axes)
    return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
