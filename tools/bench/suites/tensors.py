"""MTTKRP on two real sparse tensors beside pyttb, and ALTO and HiCOO beside our own COO."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import arraystore
from arraystore.runtime.limits import format_bytes
from tools.bench import ROOT
from tools.bench.datasets import VARIABLE
from tools.bench.measure import files_under, log, median_of, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("pyttb",)
WORKS = ("nycflights13_5d", "wn18rr")

ENCODINGS = ("alto", "hicoo", "coo")
RANK, TARGET, CP_ITERATIONS = 16, 20, 3

Row = list[str]


class _Tensor:
    def __init__(self, name: str, scale: float) -> None:
        path = (
            Path(os.environ.get(VARIABLE) or ROOT.parent / "shared" / "data") / "tensors" / f"{name}.tns.gz"
        )
        if not path.is_file():
            raise click.ClickException(
                f"the tensors suite cannot find {path}; set {VARIABLE} to the folder that holds tensors/"
            )
        table = np.loadtxt(path)
        table = table[: max(round(len(table) * scale), 1000)]
        self.coords, self.values = table[:, :-1].astype(np.int64) - 1, table[:, -1].copy()
        self.shape = tuple((self.coords.max(axis=0) + 1).tolist())
        rng = np.random.default_rng(0)
        self.factors = [rng.random((length, RANK)) for length in self.shape]
        self.expected = [self._mttkrp(mode) for mode in range(len(self.shape))]

    def _mttkrp(self, mode: int) -> np.ndarray:
        terms = self.values[:, None]
        for axis, factor in enumerate(self.factors):
            terms = terms if axis == mode else terms * factor[self.coords[:, axis]]
        return np.transpose(
            [np.bincount(self.coords[:, mode], column, self.shape[mode]) for column in terms.T]
        )

    def save(self, path: Path, **options: Any) -> Any:
        batches = iter([(self.coords, self.values)])
        return arraystore.save(path, batches, shape=self.shape, dtype="f8", **options)

    def all_modes(self, mttkrp: Callable[[int], np.ndarray], repeats: int) -> float:
        def once() -> float:
            return sum(timed(mttkrp, mode)[0] for mode in range(len(self.shape)))

        for mode, expected in enumerate(self.expected):  # and warms the caches
            np.testing.assert_allclose(mttkrp(mode), expected, rtol=1e-10)
        return median_of(once, repeats, 5)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in files_under(path))


def _write(tensor: _Tensor, path: Path, encoding: str) -> float:
    shutil.rmtree(path, ignore_errors=True)
    return timed(lambda: tensor.save(path, encoding=encoding).close())[0]


def _encodings(name: str, tensor: _Tensor, folder: Path) -> tuple[list[Row], float]:
    """A row for each encoding, and ALTO's time."""
    figures = {}
    for encoding in ENCODINGS:
        packed, bare = folder / f"{name}-{encoding}.arr", folder / f"{name}-{encoding}-bare.arr"
        tensor.save(bare, encoding=encoding, codec=None).close()
        writing = median_of(partial(_write, tensor, packed, encoding), 5, 2)
        with arraystore.open(packed) as t:
            seconds = tensor.all_modes(partial(arraystore.ops.mttkrp, t, tensor.factors), 25)
        figures[encoding] = _size(bare) - tensor.values.nbytes, _size(packed), writing, seconds
    shows = (format_bytes, format_bytes, format_seconds, format_seconds)
    rows = [
        [
            name,
            encoding,
            *(f"{show(a)} ({a / b:.2f}x)" for show, a, b in zip(shows, ours, figures["coo"], strict=True)),
        ]
        for encoding, ours in figures.items()
    ]
    return rows, figures["alto"][-1]


def _beside_pyttb(name: str, tensor: _Tensor, ours: float, folder: Path) -> list[Row]:
    import pyttb

    peer = pyttb.sptensor(tensor.coords, tensor.values[:, None], tensor.shape)
    start = pyttb.ktensor(tensor.factors)  # in Fortran order, which suits it
    theirs = tensor.all_modes(partial(peer.mttkrp, start), 5)
    solve = partial(pyttb.cp_als, peer, RANK, init=start, stoptol=0, maxiters=CP_ITERATIONS, printitn=0)
    their_cp, (_, _, report) = timed(solve)
    with arraystore.open(folder / f"{name}-alto.arr") as t:
        solve = partial(
            arraystore.algorithms.cp_als,
            t,
            RANK,
            init=tensor.factors,
            tolerance=0,
            max_iterations=CP_ITERATIONS,
        )
        np.testing.assert_allclose(solve().fit, report["fit"], atol=1e-8)
        our_cp = median_of(lambda: timed(solve)[0], 5, 5)

    def row(work: str, ours: float, theirs: float) -> Row:
        return [name, work, format_seconds(ours), format_seconds(theirs), f"{theirs / ours:.0f}x"]

    return [
        [*row("MTTKRP, all modes", ours, theirs), f"{TARGET}x", verdict(theirs >= TARGET * ours)],
        [*row(f"CP-ALS, {CP_ITERATIONS} iterations", our_cp, their_cp), "", ""],
    ]


def run(settings: Settings) -> Report:
    targets, encodings, described = [], [], []
    for name in settings.works:
        log(f"tensors: {name}")
        tensor = _Tensor(name, settings.scale)
        described.append(
            f"{name} is {' x '.join(f'{n:,}' for n in tensor.shape)}, with {len(tensor.values):,} entries."
        )
        rows, seconds = _encodings(name, tensor, settings.folder)
        encodings += rows
        if "pyttb" in settings.peers:
            targets += _beside_pyttb(name, tensor, seconds, settings.folder)
    tables = [
        Table("Targets", ["Tensor", "Work", "ALTO, cached", "pyttb", "Faster by", "Target", "Met"], targets),
        Table(
            "Encodings",
            [
                "Tensor",
                "Encoding",
                "Indices, no codec",
                "On disk, default codec",
                "Write",
                "MTTKRP, all modes",
            ],
            encodings,
            "Ratios are to COO. The indices are the store's size less the values', and are what the pool holds.",
        ),
    ]
    return Report(
        f"Values and factors are float64, and the rank is {RANK}. {' '.join(described)}",
        tables,
        settings.peers,
    )
