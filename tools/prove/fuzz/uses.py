"""Everything that a user might do with an array. Arguments follow the shape that the store claims."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import arraystore
from arraystore import Array, algorithms, ops

Use = tuple[str, Callable[[], Any]]

_MOST_CELLS = 1 << 20  # a store may truthfully be far larger, and passes over it then rightly take long


def consume(result: Any) -> None:
    """SciPy trusts the indices of a sparse array, so one that is out of range would be a crash later."""
    if scipy.sparse.issparse(result) and result.format in ("csr", "csc"):
        result.check_format(full_check=True)
    elif scipy.sparse.issparse(result):
        scipy.sparse.coo_array((result.data, result.coords), result.shape)
    elif isinstance(result, Iterator | list | tuple):
        for item in islice(result, 1000):
            consume(item)


def reads(x: Array, rng: np.random.Generator) -> Iterator[Use]:
    yield "describe", lambda: (repr(x), x.attrs.asdict(), x.history(), x.error_bound)
    yield "stats", x.stats
    yield "verify", x.verify
    if not x.size or not x.ndim:
        return
    near = [min(length, 1 << 12) for length in x.shape]
    cells = tuple(rng.integers(0, length, 30) for length in near)
    yield "points", lambda: x[cells]
    yield "cell", lambda: [x[cell] for cell in zip(*(axis[:8].tolist() for axis in cells), strict=True)]
    if x.size > _MOST_CELLS:
        yield "corner", lambda: x[(slice(4),) * min(x.ndim, 4) + (0,) * (x.ndim - 4)]
        return
    yield "whole", lambda: x[...]
    yield "slice", lambda: x[tuple(slice(int(rng.integers(n)), None, int(rng.integers(1, 4))) for n in near)]
    yield "rows", lambda: [x[cells[0]], x[cells[0]], x[int(cells[0][0])]]  # the second finds them in the pool
    yield "outer", lambda: x.oindex[tuple(axis[:5] for axis in cells)]
    yield "cells", lambda: x.cells([None, "row", "column"][rng.integers(3)])
    yield "loader", lambda: iter(arraystore.Loader(x, batch_size=max(len(x) // 3, 1), shuffle=True, seed=0))
    if x.encoding == "bitplanes":
        yield "coarse", lambda: x.at_precision(int(rng.integers(1, 33)))[...]
    yield "labels", lambda: (list(x.labels), x.categories)
    if x.ragged or x.dtype.kind == "T":
        yield "iterate", lambda: iter(x)
        yield "compare", lambda: (x == "a").sum()
    elif x.dtype.kind in "fiu":
        yield from _algebra(x, rng)


def _algebra(x: Array, rng: np.random.Generator) -> Iterator[Use]:
    axis, dtype = int(rng.integers(x.ndim)), "fd"[rng.integers(2)]
    yield "sum", lambda: x.sum(axis=axis)
    yield "max", lambda: x.max(axis=axis)
    yield "var", lambda: x.var()
    yield "expression", lambda: (x.lazy() * 2).sum(axis=axis).compute()
    if x.ndim > 2:
        yield "mttkrp", lambda: ops.mttkrp(x, [np.ones((n, 5), dtype) for n in x.shape], axis)
        yield "ttv", lambda: ops.ttv(x, np.ones(x.shape[axis], dtype), axis)
    if x.ndim != 2:
        return
    rows, cols = x.shape
    several = [(), (), (3,), (20,)][rng.integers(4)]
    yield "x @ v", lambda: x @ np.ones((cols, *several), dtype)
    yield "u @ x", lambda: np.ones((*several, rows), dtype) @ x
    yield "filter", lambda: arraystore.compute(kept := x.lazy()[x.lazy()[:, 0] > rows // 2], kept.sum(0))
    yield "filtered sum", lambda: x.lazy()[x.lazy()[:, cols // 2] > 0].sum(0).compute()
    yield "groups", lambda: ops.group_sums(x, np.arange(rows) % 3)
    yield "mmchain", lambda: ops.mmchain(x, np.ones(cols, dtype))
    yield "sgd", lambda: algorithms.sgd(x, np.ones(rows), epochs=1, step=1e-9)
    if x.encoding == "bitplanes":
        yield "coarse product", lambda: ops.mmchain(x.at_precision(4), np.ones(cols, dtype))
        yield "coarse sgd", lambda: algorithms.sgd(x, np.ones(rows), epochs=1, step=1e-9, precision=4)
    if cols <= 500:
        yield "gram", lambda: ops.gram(x)
        yield "sparse matmul", lambda: ops.matmul(x, scipy.sparse.eye_array(cols, format="csr"))


def writes(x: Array, rng: np.random.Generator, scratch: Path) -> Iterator[Use]:
    if x.size > _MOST_CELLS or not x.size or not x.ndim:
        return
    one = np.ones((1,) * x.ragged, x.dtype)
    box = tuple(slice(int(rng.integers(length)), None) for length in x.shape)
    cells = tuple(rng.integers(0, length, 30) for length in x.shape)
    labels = ["a", "b"] if x.ragged or x.dtype.kind == "T" else None
    choices: list[Use] = [
        ("write a box", lambda: x.__setitem__(box, one)),
        ("write cells", lambda: x.__setitem__(cells, one)),
        ("append", lambda: x.append(np.ones((2, *x.shape[1:], *one.shape), x.dtype), labels=labels)),
        ("resize", lambda: x.resize([length // 2 + 1 for length in x.shape])),
        ("compact", x.compact),
        ("vacuum", lambda: x.vacuum(keep=1)),
        ("copy", lambda: x.copy_to(scratch / "copy.arr")),
        ("save", lambda: arraystore.save(scratch / "saved.arr", x).close()),
    ]
    # In this order, since the keys were made for the shape as it was.
    yield from (choices[i] for i in sorted(rng.permutation(len(choices))[:2]))
    yield "read back", lambda: x[...]


def commit_beside(path: Path, number: int) -> None:
    """Commit a transaction that began before version `number`, which makes it read that version's write records."""
    file, hidden = path / f"versions/{number}", path.parent / "hidden"
    file.rename(hidden)
    file.with_suffix(".ok").unlink()
    (path / "versions/HEAD").write_text(f"{number - 1:020d}\n")
    with arraystore.open(path, "r+") as x, x.transaction():
        hidden.rename(file)
        if x.size:
            x[(-1,) * x.ndim] = 1
