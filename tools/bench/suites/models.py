"""Saving and loading a transformer's weights in bfloat16, beside safetensors."""

from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from tools.bench.measure import files_under
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings
from tools.bench.suites.catalog import IN_BULK, PEER, Side, Tensors, round_trip

PEERS = ("safetensors",)
WORKS = ("model",)

_WIDTH, _LAYERS, _WORDS, _TURNS = 512, 12, 24_000, 7


def _model(scale: float) -> Tensors:
    """100 MB at full scale. The values are normal, as trained weights nearly are."""
    rng, square = np.random.default_rng(0), (_WIDTH, _WIDTH)
    layer = dict.fromkeys("qkvo", square) | {"up": (4 * _WIDTH, _WIDTH), "down": (_WIDTH, 4 * _WIDTH)}
    shapes: dict[str, tuple[int, ...]] = {"embedding.weight": (max(int(_WORDS * scale), 1), _WIDTH)}
    for i in range(max(int(_LAYERS * scale), 1)):
        for name, shape in layer.items():
            shapes |= {f"layers.{i}.{name}.weight": shape, f"layers.{i}.{name}.bias": shape[:1]}
    return {
        name: (rng.standard_normal(shape, np.float32) / 50).astype(bfloat16) for name, shape in shapes.items()
    }


def _size(path: Path, model: Tensors, side: Side) -> int:
    side[0](path, model)
    return sum(file.stat().st_size for file in files_under(path))


def run(settings: Settings) -> Report:
    model, sides = _model(settings.scale), [IN_BULK, *[PEER] * bool(settings.peers)]
    turns = [[round_trip(settings.folder / "model", model, *side) for side in sides] for _ in range(_TURNS)]
    saving, loading = np.median(turns, axis=0).T
    sizes = [_size(settings.folder / str(i), model, side) for i, side in enumerate(sides)]
    rows = []
    for work, figures, most in (
        ("Save", saving, 2),
        ("Load", loading, 2),
        ("Save and load", saving + loading, 2),
        ("Bytes", sizes, 0.8),
    ):
        texts = [f"{each:,}" if work == "Bytes" else format_seconds(each) for each in figures]
        ratio = figures[0] / figures[-1]
        rows.append(
            [
                work,
                *texts,
                *([f"{ratio:.2f}", str(most), verdict(ratio <= most)] if settings.peers else [""] * 4),
            ]
        )
    title = f"{len(model)} tensors, {sum(each.nbytes for each in model.values()) / 1e6:.0f} MB"
    return Report(
        "Times are medians, from an empty pool and a warm file cache. Saving includes the syncs, "
        "and loading puts every tensor in memory of its own.",
        [Table(title, ["Work", "arraystore", "safetensors", "Ratio", "At most", "Met"], rows)],
    )
