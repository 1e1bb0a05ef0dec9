"""The README's chart, drawn from the recorded tables so that the two cannot disagree."""

import re

from tools.bench import ROOT

FIGURE = ROOT / "docs" / "speed.png"

# Each bar's label, its suite, and the start of its row there.
_BARS = (
    ("Update 100,000 scattered cells", "main", "Update scattered"),
    ("Shuffled batches, 8x the memory", "loader", "Exact shuffle, data eight"),
    ("Random rows of a sparse matrix", "sparse", "256 random rows"),
    ("Random rows, cached", "main", "256 random rows"),
    ("x.T @ (x @ v) on Covtype", "algebra", "The same, against the best store"),
    ("One cell, cached", "main", "One cell"),
    ("Commit one row (crash-safe peers)", "main", "Commit one row"),
    ("Scan, files cached", "main", "Scan in 32 MiB slices, files"),
    ("Scan, cold", "main", "Scan in 32 MiB slices, cold"),
    ("Write, synced", "main", "Write, synced"),
)


def recorded_ratio(page: str, suite: str, row: str) -> float:
    """The first ratio in the first row of a suite's tables that starts so."""
    section = page[page.index(f"<!-- begin {suite} -->") : page.index(f"<!-- end {suite} -->")]
    found = re.search(rf"^\| {re.escape(row)}.*?\| ([\d.]+)x \|", section, re.MULTILINE)
    if found is None:
        raise LookupError(f"the {suite} tables have no ratio for {row!r}")
    return float(found[1])


def draw(page: str) -> None:
    from matplotlib.figure import Figure

    bars = sorted((recorded_ratio(page, suite, row), label) for label, suite, row in _BARS)
    ratios, labels = [ratio for ratio, _ in bars], [label for _, label in bars]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, ratio in enumerate(ratios):
        text = f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2f}x"
        axes.annotate(text, (max(ratio, 1), place), (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", xlim=(0.5, 2 * max(ratios)), xlabel="Speed over the best other store for that work"
    )
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50, 100) if tick < 2 * max(ratios)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FIGURE, dpi=100, metadata={"Software": None})
