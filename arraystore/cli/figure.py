"""Drawing a density map and its tiles. Only this module imports matplotlib, and only `plot` imports it."""

import warnings
from typing import IO

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from arraystore.cli.density import MOST_OUTLINES, Density, Outlines
from arraystore.cli.text import printable

_PIXELS = 1000  # about, along a side of the map
_LONGEST_NAME = 60
_LONGEST_RATIO = 4  # of the sides of a matrix that is drawn to scale
_STYLES = {"sparse": ("#0072b2", "dashed", 0.7), "dense": ("#d55e00", "solid", 1.1)}


def draw(file: IO[bytes], name: str, layout: str, density: Density, outlines: Outlines | None) -> None:
    """Write a PNG."""
    (rows, columns), shares = density.shape, density.shares
    figure = Figure(figsize=(9, 8.4), dpi=150, layout="constrained")
    axes = figure.add_subplot()
    highest = shares.max() or 1
    lowest = shares[shares > 0].min(initial=highest / 10)
    image = axes.imshow(
        np.ma.masked_equal(shares, 0),
        cmap=LinearSegmentedColormap.from_list("density", ["0.78", "0.05"]),
        norm=LogNorm(lowest, highest),
        extent=(0, float(shares.shape[1] * density.step[1]), float(shares.shape[0] * density.step[0]), 0),
        aspect="equal" if max(rows, columns) <= _LONGEST_RATIO * min(rows, columns) else "auto",
        interpolation="nearest",
    )
    axes.set(xlim=(0, float(columns)), ylim=(float(rows), 0), xlabel="column", ylabel="row")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True))
    label = f"share of cells filled, in bins of {density.step[0]:,} x {density.step[1]:,}"
    figure.colorbar(image, ax=axes, shrink=0.7, label=label)

    if outlines is None:
        handles = [Line2D([], [], linestyle="none", label=f"over {MOST_OUTLINES:,} tiles, not outlined")]
    else:
        handles = []
        for kind, (color, dashes, width) in _STYLES.items():
            boxes = getattr(outlines, kind)
            corners = [[(x0, y0), (x1, y0), (x1, y1), (x0, y1)] for (y0, x0), (y1, x1) in boxes]
            style = {"linestyle": dashes, "linewidth": width}
            polygons = np.array(corners, float).reshape(-1, 4, 2)
            axes.add_collection(
                PolyCollection(
                    list(polygons), facecolor="none", edgecolor=color, clip_on=False, zorder=3, **style
                ),
                autolim=False,
            )
            # An outline that is smaller than a pixel would vanish, so a mark stands for it.
            tiny = (np.ptp(polygons, axis=1) * _PIXELS < (float(columns), float(rows))).all(axis=1)
            axes.plot(*polygons[tiny, 0].T, "s", color=color, markersize=2.5, clip_on=False, zorder=3)
            label = f"{len(boxes):,} {kind} tile{'s' * (len(boxes) != 1)}"
            handles.append(Line2D([], [], color=color, label=label, **style))
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)

    name = printable(name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "...")
    title = f"{name}\n{rows:,} x {columns:,}, {int(density.counts.sum()):,} entries, {layout}"
    axes.set_title(title, parse_math=False, usetex=False)  # a name is never a formula
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a letter is drawn as a box
        figure.savefig(file, format="png")
