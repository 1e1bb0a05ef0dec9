"""The same calls beside another install of arraystore: `python -m tools.bench.beside OTHER/bin/python [WORD...]`.

The two interpreters take turns at each call, so that both meet the same noise. Words choose works by name. This
file is also the program that they run, and imports nothing else of `tools`.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

import arraystore
from arraystore import algorithms, ops

ROUNDS, SECONDS = 61, 2.0
Work = tuple[str, Callable[[], Any], Callable[[], Any]]  # a name, a call, and what gives its right answer

_rng = np.random.default_rng(0)


def _reads(folder: str) -> Iterator[Work]:
    a, starts = _rng.random((100_000, 16)), _rng.integers(0, 99_990, 1000).tolist()
    writable = arraystore.save(f"{folder}/reads.arr", a)
    keys: dict[str, list[Any]] = {
        "cells": [(i, 3) for i in starts],
        "rows": starts,
        "batches of 256 rows": list(_rng.integers(0, len(a), (100, 256))),
        "windows": [np.s_[i : i + 10, 2:5] for i in starts[:200]],
        "lists of 100 cells": [(rows, rows % 16) for rows in _rng.integers(0, len(a), (50, 100))],
    }
    for mode, x in {"read-only": arraystore.open(writable.path), "writable": writable}.items():
        for kind, some in keys.items():
            yield f"Read {len(some):,} {kind}, {mode}", _each(x, some), _each(a, some)


def _each(x: Any, keys: list[Any]) -> Callable[[], object]:
    return lambda: [x[key] for key in keys][-1]


def _writes(folder: str) -> Iterator[Work]:
    a, cells = _rng.random((100_000, 40)), _rng.integers(0, 40, (2000, 2)).tolist()
    x, matrix = arraystore.save(f"{folder}/writes.arr", a, keep=1), sparse.csr_array(a * (a < 0.2))

    def update() -> object:
        with x.transaction():
            for i, j in cells:
                x[i * 1000, j] = 7
        return x[cells[0][0] * 1000, cells[0][1]]

    def commit() -> object:
        x[5] = 1
        return x[5]

    def save(data: object) -> Callable[[], object]:
        return lambda: arraystore.save(f"{folder}/saved.arr", data, overwrite=True, keep=1)[-5:]

    yield "Save 32 MB", save(a), lambda: a[-5:]
    yield "Save a sparse matrix", save(matrix), lambda: matrix[-5:]
    yield "Save an expression", save(x * 2 + 1), lambda: a[-5:] * 2 + 1
    yield "Update 2,000 cells in a transaction", update, lambda: 7
    yield "Commit a row", commit, lambda: np.ones(40)


def _operators(x: Any, a: Any, kind: str) -> Iterator[Work]:
    (rows, columns), lazy = a.shape, x.lazy()
    v, u, many = _rng.random(columns), _rng.random(rows), _rng.random((columns, 32))
    labels, mask = _rng.integers(0, 10, rows), u < 0.5
    calls: dict[str, Callable[[Any], object]] = {
        "x @ v": lambda x: x @ v,
        "u @ x": lambda x: u @ x,
        "x @ 32 vectors": lambda x: x @ many,
        "sum(0)": lambda x: x.sum(0),
        "max(1)": lambda x: x.max(1),
    }
    for name, call in calls.items():
        yield f"{kind}: {name}", lambda call=call: call(x), lambda call=call: call(a)  # type: ignore[misc]
    expressions: dict[str, Callable[[Any], Any]] = {
        "(X * X).sum()": lambda x: (x * x).sum(),
        "(X * v).sum(1)": lambda x: (x * v).sum(1),
        "np.sqrt(X) @ v": lambda x: np.sqrt(x) @ v,
        "X[mask].sum(0)": lambda x: x[mask].sum(0),
        "X.T @ (X @ v)": lambda x: x.T @ (x @ v),
    }
    for name, make in expressions.items():
        yield f"{kind}: {name}", lambda make=make: make(lazy).compute(), lambda make=make: make(a)  # type: ignore[misc]
    yield f"{kind}: var(0)", lambda: x.var(0), lambda: (a * a).mean(0) - a.mean(0) ** 2
    yield f"{kind}: mmchain", lambda: ops.mmchain(x, v, u), lambda: a.T @ (u * (a @ v))
    yield f"{kind}: gram", lambda: ops.gram(x), lambda: a.T @ a
    yield f"{kind}: group_sums", lambda: ops.group_sums(x, labels)[3], lambda: a[labels == 3].sum(0)
    yield f"{kind}: topk", lambda: ops.topk(x, v, 10).scores, lambda: np.sort(a @ v)[:-11:-1]
    yield f"{kind}: topk of 32", lambda: ops.topk(x, many.T, 1).scores[:, 0], lambda: (a @ many).max(0)
    yield f"{kind}: transpose", lambda: ops.transpose(x)[-1:], lambda: a[:, -1:].T
    yield f"{kind}: map_blocks", lambda: ops.map_blocks(lambda b: b @ v, x), lambda: a @ v
    yield f"{kind}: pca", lambda: algorithms.pca(x, 2).mean, lambda: a.mean(0)
    yield f"{kind}: kmeans", lambda: algorithms.kmeans(x, 8, max_iterations=2).counts.sum(), lambda: rows
    yield (
        f"{kind}: linreg_cg",
        lambda: algorithms.linreg_cg(x, u, max_iterations=3).iterations <= 3,
        lambda: True,
    )
    yield f"{kind}: sgd", lambda: len(algorithms.sgd(x, mask, "logistic", epochs=1).losses), lambda: 1
    epoch = arraystore.Loader(x, batch_size=256)
    yield f"{kind}: an epoch", lambda: sum(batch.shape[0] for batch in epoch), lambda: rows


def _tensors(folder: str) -> Iterator[Work]:
    for count in (50_000, 2_000_000):
        coords, factors = _rng.integers(0, 1000, (3, count)), list(_rng.random((3, 1000, 16)))
        t = sparse.coo_array((np.ones(count), tuple(coords)), (1000,) * 3)
        x = arraystore.save(f"{folder}/tensor{count}.arr", t)
        total, v = (factors[1][coords[1]] * factors[2][coords[2]]).sum(), np.ones(1000)
        yield f"mttkrp of {count:,} entries", lambda x=x, f=factors: ops.mttkrp(x, f, 0).sum(), total.item  # type: ignore[misc]
        yield f"ttv of {count:,} entries", lambda x=x, v=v: ops.ttv(x, v, 2).sum(), count.__int__  # type: ignore[misc]


def _products(folder: str) -> Iterator[Work]:
    a, links = _rng.random((1000, 1000)), sparse.random_array((20_000, 20_000), density=5e-4, rng=_rng)
    x, graph = arraystore.save(f"{folder}/square.arr", a), arraystore.save(f"{folder}/graph.arr", links)
    yield "matmul, dense", lambda: ops.matmul(x, x), lambda: a @ a
    yield "matmul, sparse", lambda: ops.matmul(graph, graph).sum(), lambda: (links @ links).sum()
    yield "gram of 1,000 columns", lambda: ops.gram(x), lambda: a.T @ a


def works(folder: str) -> Iterator[Work]:
    yield from _reads(folder)
    yield from _writes(folder)
    counts = np.hstack([_rng.integers(0, 200, (400_000, 10)), np.eye(40)[_rng.integers(0, 40, 400_000)]])
    tables = {
        "Floats, 4 MB": _rng.random((25_000, 20)),
        "Floats, 160 MB": _rng.random((400_000, 50)),
        "Counts, 160 MB": counts,
        "Sparse": sparse.random_array((200_000, 500), density=0.02, format="csr", rng=_rng),
    }
    for number, (kind, table) in enumerate(tables.items()):
        yield from _operators(arraystore.save(f"{folder}/table{number}.arr", table), table, kind)
    yield from _tensors(folder)
    yield from _products(folder)


def serve(words: list[str]) -> None:
    """Print each work's name. Then print the seconds of one call for each line of input, until an empty one."""
    with tempfile.TemporaryDirectory() as folder:
        for name, call, answer in works(folder):
            if words and not any(word in name for word in words):
                continue
            found, wanted = (each.toarray() if sparse.issparse(each) else each for each in (call(), answer()))
            np.testing.assert_allclose(found, wanted, 1e-7, 1e-9, err_msg=name)
            print(name, flush=True)
            while sys.stdin.readline().strip():
                start = time.perf_counter()
                call()
                print(time.perf_counter() - start, flush=True)


def _ask(server: "subprocess.Popen[str]", line: str | None) -> str:
    assert server.stdin and server.stdout
    if line is not None:
        print(line, file=server.stdin, flush=True)
    return server.stdout.readline().strip()


def main(other: str, words: list[str]) -> None:
    def start(python: str) -> "subprocess.Popen[str]":
        command = [python, "-P", __file__, "--serve", *words]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    print("| Work | Time | Over the other's |\n|---|--:|--:|")
    with start(sys.executable) as ours, start(other) as theirs:
        line = None
        while (name := _ask(ours, line)) and _ask(theirs, line):
            pairs, line = list[tuple[float, float]](), ""
            while len(pairs) < 5 or (len(pairs) < ROUNDS and sum(map(sum, pairs)) < SECONDS):
                pairs.append((float(_ask(ours, "go")), float(_ask(theirs, "go"))))
            seconds, ratio = (
                statistics.median(a for a, _ in pairs),
                statistics.median(a / b for a, b in pairs),
            )
            print(f"| {name} | {seconds * 1e3:.3g} ms | {ratio:.2f}x |", flush=True)
        _ask(theirs, line)


if __name__ == "__main__":
    serve(sys.argv[2:]) if sys.argv[1] == "--serve" else main(sys.argv[1], sys.argv[2:])
