"""`A @ A` for stored sparse matrices, beside SciPy in memory."""

import math
import operator
import os
from pathlib import Path
from typing import Any

import click
import numpy as np

import arraystore
from arraystore.layouts.registry import LayoutName
from tools.bench import ROOT
from tools.bench.datasets import VARIABLE
from tools.bench.measure import log, median_of, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("scipy",)
TARGETS = {"mbeacxc": 3, "orani678": 3, "blocks": 3, "bcsstk16": 0.7, "soc-Epinions1": 0.7}
WORKS = tuple(TARGETS)

FILES = {
    "mbeacxc": "mbeacxc_conv.mtx.gz",
    "orani678": "orani678.mtx.gz",
    "bcsstk16": "bcsstk16_conv.mtx.gz",
    "soc-Epinions1": "soc-Epinions1_conv.mtx.gz",
}
LAYOUTS: tuple[LayoutName, ...] = ("atmatrix", "fragments")
SIDE, BACKGROUND = 8192, 0.0005
BLOCKS = (
    (0.03, 0.12),
    (0.4, 0.09),
    (0.7, 0.06),
)  # where each starts on the diagonal, and its side, over SIDE


def _blocks(side: int) -> Any:
    from scipy import sparse

    rng = np.random.default_rng(0)
    matrix = sparse.random_array((side, side), density=BACKGROUND, format="csr", rng=rng)
    for start, share in BLOCKS:
        length = math.ceil(share * side)
        coords = np.indices((length, length)).reshape(2, -1) + int(start * side)
        matrix += sparse.csr_array((rng.random(length**2), tuple(coords)), shape=matrix.shape)
    return matrix


def _load(name: str, scale: float) -> Any:
    """Below full scale, a corner with that share of the cells."""
    from scipy import io, sparse

    share = min(math.sqrt(scale), 1)
    if name == "blocks":
        return _blocks(max(round(SIDE * share), 64))
    path = Path(os.environ.get(VARIABLE) or ROOT.parent / "shared" / "data") / "sparse" / FILES[name]
    if not path.is_file():
        raise click.ClickException(
            f"the spgemm suite cannot find {path}; set {VARIABLE} to the folder that holds sparse/"
        )
    matrix = sparse.csr_array(io.mmread(path, spmatrix=False), dtype=np.float64)
    side = max(round(matrix.shape[0] * share), 64)
    return matrix[:side, :side]


def _check(result: Any, matrix: Any, expected: Any) -> None:
    """Each cell is held to the size of its terms, since some sums cancel."""
    sizes = expected if matrix.min() >= 0 else abs(matrix) @ abs(matrix)
    if (abs(result - expected) - 1e-12 * sizes).max() > 0:
        raise AssertionError("the product differs from SciPy's")


def _seconds(multiply: Any, matrix: Any) -> float:
    return median_of(lambda: timed(multiply, matrix, matrix)[0], 31, 3)


def _row(name: str, settings: Settings) -> list[str]:
    matrix = _load(name, settings.scale)
    expected, ours = matrix @ matrix, []
    for layout in LAYOUTS:
        with arraystore.save(settings.folder / f"{name}-{layout}.arr", matrix, layout=layout) as x:
            _check(arraystore.ops.matmul(x, x), matrix, expected)  # and warms the pool
            ours.append(_seconds(arraystore.ops.matmul, x))
    row = [name, f"{matrix.shape[0]:,}", f"{matrix.nnz:,}", f"{expected.nnz:,}", *map(format_seconds, ours)]
    if "scipy" not in settings.peers:
        return [*row, "", "", f"{TARGETS[name]}x", ""]
    theirs = _seconds(operator.matmul, matrix)
    gain = theirs / ours[0]
    return [*row, format_seconds(theirs), f"{gain:.1f}x", f"{TARGETS[name]}x", verdict(gain >= TARGETS[name])]


def run(settings: Settings) -> Report:
    rows = []
    for name in settings.works:
        log(f"spgemm: {name}")
        rows.append(_row(name, settings))
    header = ["Matrix", "Side", "Entries", "In the product", "AT Matrix", "Fragments", "SciPy"]
    summary = (
        "`A @ A` in float64, repeated, with the operand in the pool and the result in memory. An operand that takes "
        "under a 64th of the budget as CSR is kept in that form. Our results have sorted "
        f"indices, and SciPy's do not. `blocks` has three full squares on a background of density {BACKGROUND}."
    )
    table = Table("Targets", [*header, "AT Matrix better by", "Target", "Met"], rows)
    return Report(summary, [table], settings.peers)
