"""The sound stores that mutation starts from: every layout, encoding and codec, with several commits each."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import arraystore
from arraystore import ATMatrix, BTree, Fragments, LABTree, Lossy
from arraystore.tiles.registry import DENSE

_CODECS = ["none", "lz4", "shuffle+zstd", "none", "blosc", "delta+shuffle+gzip", "auto"]
_DTYPES = ["float32", "float64", "int32", "uint8", "int64"]


@dataclass(frozen=True)
class Recipe:
    shape: tuple[int, ...]
    dtype: str = "float32"
    values: str = (
        "small"  # or "real", "decimals", "rising", "table", "ordered", "rare", "texts" or "sequences"
    )
    options: dict[str, Any] = field(default_factory=dict)


def _recipes() -> dict[str, Recipe]:
    found: dict[str, Recipe] = {}

    def add(
        name: str, shape: tuple[int, ...], dtype: str = "float32", values: str = "small", **options: Any
    ) -> None:
        found[name] = Recipe(shape, dtype, values, {"codec": _CODECS[len(found) % len(_CODECS)]} | options)

    # A small tile holds its only page, and a large one has several as children.
    for i, name in enumerate(DENSE):
        add(name, (40, 12), _DTYPES[i % len(_DTYPES)], encoding=name, tile=(16, 8))
        add(f"{name}-paged", (2500, 40), _DTYPES[i % 2], "table", encoding=name)
    add("columns-forms", (9000, 20), "float64", "table", encoding="size")
    for name, rows, values in ("table", 600, "table"), ("paged", 9000, "table"), ("floats", 900, "real"):
        add(f"entropy-{name}", (rows, 20), "float64", values, encoding="auto", codec="entropy")
    add("entropy-ordered", (3000, 6), "float64", "ordered", encoding="plain", codec="entropy")
    add("zones", (24_000, 4), "float64", "rising", tile=(10_000, 4))
    add("scaled-forms", (1500, 8), "float64", "decimals", encoding="scaled")
    add("wide", (2, 30_000), encoding="plain")
    add("bitplanes", (300, 20), "float32", "real", encoding="bitplanes")
    add("bitplanes-double", (70, 9), "float64", "real", encoding="bitplanes", tile=(32, 9))
    for i, name in enumerate(
        ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "mantissa", "shared-exponent"]
    ):
        add(name, (900, 50) if i % 2 else (40, 12), _DTYPES[i // 2 % 2], "real", encoding=name)
    add("int8", (900, 50), "float32", "real", encoding=Lossy("int8", range=(-9, 9), threshold=0.1))
    add(
        "int4", (40, 12), "float64", "real", encoding=Lossy("int4", per="column", range=([-9] * 12, [9] * 12))
    )
    add("column-order", (40, 12), order="column", tile=(16, 8), fill_value=3)
    add("z-order", (20, 12, 5), "int16", order="z", tile=(8, 8, 4))
    add("dense-tensor", (20, 12, 5), tile=(8, 8, 4))
    add("vector", (500,), "complex128", tile=(64,))
    for name in ["coo", "csr", "csc", "csr-vi"]:
        add(name, (60, 40), "float64", "rare", sparse=True, encoding=name, layout=Fragments(capacity=64))
        add(f"{name}-paged", (400, 400), "float32", "rare", sparse=True, encoding=name)
    for name in ["coo", "alto", "hicoo"]:
        add(
            f"{name}-tensor",
            (30, 20, 10),
            values="rare",
            sparse=True,
            encoding=name,
            layout=Fragments(capacity=256),
        )
        add(f"{name}-tensor-paged", (300, 40, 12), "float64", "rare", sparse=True, encoding=name)
    small: dict[str, Any] = {"capacity": 32, "fanout": 4}
    for name in ["row", "column", "z"]:
        add(f"btree-{name}", (30, 12), layout=BTree(linearization=name, **small))
    add("btree-sparse", (20, 12, 5), values="rare", sparse=True, layout=BTree(**small))
    add("btree-blocked", (30, 12), layout=BTree(linearization="blocked", block=(4, 4), **small))
    add("labtree", (40, 12), "float64", layout=LABTree(**small))
    add("labtree-whole", (300, 40), values="table", layout="labtree")
    add("labtree-sparse", (60, 40), values="rare", sparse=True, layout=LABTree(**small))
    add("atmatrix", (40, 30), layout=ATMatrix(block=8, fanout=4), tile=(8, 8))
    add(
        "atmatrix-sparse",
        (60, 40),
        values="rare",
        sparse=True,
        layout=ATMatrix(block=8, capacity=32, fanout=4),
    )
    for values in ["texts", "sequences"]:
        add(values, (60,), "int32", values, codec="none")
        add(f"{values}-paged", (9000,), "int32", values, codec="auto")
    return found


RECIPES = _recipes()


def _table(rng: np.random.Generator, rows: int, cols: int) -> np.ndarray:
    """Columns that lead the planner to each form of group."""
    kinds = [
        lambda: np.full(rows, 7),
        lambda: rng.integers(0, 5, rows) * 1000,
        lambda: rng.integers(0, 300, rows) * 10_007,
        lambda: rng.integers(1, 3, rows) * (rng.random(rows) < 0.1),
        lambda: rng.integers(1, 200, rows) * (rng.random(rows) < 0.05),
        lambda: np.arange(rows) // 200 % 7 * 999,
        lambda: rng.integers(-100, 156, rows),
        lambda: rng.integers(-100, 3000, rows),
        lambda: rng.integers(0, 2**21, rows),
    ]
    return np.stack([kinds[col % len(kinds)]() for col in range(cols)], axis=1)


def _ordered(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Columns that lead the entropy codec to steps, a function of another column, a cycle, and runs."""
    walk, kind, row = np.cumsum(rng.integers(0, 9, rows)) / 100, rng.integers(0, 9, rows), np.arange(rows)
    return np.column_stack(
        [walk, walk.astype("f4"), kind, np.sin(kind), np.sin(row % 7), row // 40 % 2 * walk]
    )


def _decimals(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Columns that take each form of a scaled tile, one of them with exceptions."""
    noise = rng.standard_normal(rows)
    odd = np.where(noise > 2, rng.choice([np.nan, -0.0, np.pi], rows), noise.round(3))
    listed = [noise[rng.integers(0, count, rows)] for count in (1, 9, 300)]
    singles = [each.astype(np.float32) for each in (noise, noise.round(3))]
    return np.column_stack([noise, noise.round(1), odd, *listed, *singles])


def _values(rng: np.random.Generator, recipe: Recipe) -> np.ndarray:
    shape = recipe.shape
    if recipe.values == "table":
        return _table(rng, *shape)
    if recipe.values == "ordered":
        return _ordered(rng, shape[0])
    if recipe.values == "rising":
        rising = rng.random(shape) + np.arange(shape[0])[:, None] * [1, 0, -1, 0]
        rising[::3000, 3] = np.nan
        return rising
    if recipe.values == "decimals":
        return _decimals(rng, shape[0])
    if recipe.values == "real":
        values = rng.standard_normal(shape).clip(-8, 8)
        if len(values) < 100 and not isinstance(recipe.options["encoding"], Lossy):
            values.flat[5] = np.nan  # kept as an exception; only in small stores, since sgd refuses it
        return values
    values = rng.integers(0, 9, shape)
    if recipe.values == "rare":
        values[8:] *= rng.random(values[8:].shape) < 0.15
    return values


def _build_items(recipe: Recipe, rng: np.random.Generator, path: Path) -> None:
    is_ragged = recipe.values == "sequences"
    items: list[Any] = [
        rng.integers(0, 300, n).astype(recipe.dtype) for n in rng.integers(0, 9, recipe.shape)
    ]
    items = items if is_ragged else ["".join(map(chr, each)) for each in items]
    labels = {0: [f"row {at}" for at in range(len(items))]}
    with (
        arraystore.save(path, items, ragged=is_ragged, labels=labels, **recipe.options) as x,
        x.transaction(),
    ):
        x[10:14], x[[3, 40]], x.keep = items[:4], items[4:6], 99


def build(name: str, path: Path) -> None:
    """The newest commit writes both boxes and cells, so that it has write records of both kinds."""
    recipe, rng = RECIPES[name], np.random.default_rng(zlib.crc32(name.encode()))
    if recipe.values in ("texts", "sequences"):
        return _build_items(recipe, rng, path)
    values = _values(rng, recipe).astype(recipe.dtype)
    attrs = {"unit": "m", "list": [1, {"a": None}]}
    with arraystore.save(path, values, attrs=attrs, **recipe.options) as x, x.transaction():
        for _ in range(18 if values.size < 2000 else 1):
            box = tuple(slice(at := int(rng.integers(length - 1)), at + 2) for length in recipe.shape)
            x[box] = np.ones_like(values[box])
        cells = tuple(rng.integers(0, length, 20) for length in recipe.shape)
        x[cells] = rng.integers(0, 3, 20).astype(recipe.dtype)
        x.attrs["unit"], x.keep = "km", 99  # a new policy keeps the commit out of the log
