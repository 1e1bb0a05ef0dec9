"""Tables that lead the planner to each form of column group."""

from functools import cache

import numpy as np

from arraystore.tiles.columns import Planner
from arraystore.tiles.goals import GOALS

ROWS = 20_011


def planned(matrix, goal="size"):
    return Planner(GOALS[goal]).encode(np.ascontiguousarray(matrix))[0]


def _rare(rng, share, kinds):
    return rng.integers(1, kinds + 1, ROWS) * (rng.random(ROWS) < share)


def _tuples(rng, codes, cols, *, zero=False, span=None):
    shape = (codes.max() + 1, cols)
    table = rng.standard_normal(shape) if span is None else rng.integers(-9, span, shape).astype(float)
    if zero:
        table[0] = 0
    return table[codes]


# The form, and its data. Dictionaries hold reals, or offsets of one or two bytes.
_CASES = {
    "constant": ("constant", lambda rng: _tuples(rng, np.zeros(ROWS, int), 3)),
    "ddc1": ("ddc1", lambda rng: _tuples(rng, rng.integers(0, 50, ROWS), 5)),
    "ddc1-narrow": ("ddc1", lambda rng: _tuples(rng, rng.integers(0, 20, ROWS), 6, span=99)),
    "ddc2": ("ddc2", lambda rng: _tuples(rng, rng.integers(0, 400, ROWS), 2)),
    "offsets": ("offsets", lambda rng: _tuples(rng, _rare(rng, 0.1, 3), 4, zero=True)),
    "offsets-default": ("offsets", lambda rng: _tuples(rng, _rare(rng, 0.1, 2), 1)),
    "exceptions": ("exceptions", lambda rng: _tuples(rng, _rare(rng, 0.1, 200), 1, zero=True)),
    "exceptions-wide": ("exceptions", lambda rng: _tuples(rng, _rare(rng, 0.1, 400), 2)),
    "runs": ("runs", lambda rng: _tuples(rng, np.arange(ROWS) // 1500 % 7, 4, span=9000)),
    "runs-wide": ("runs", lambda rng: _tuples(rng, np.arange(ROWS) // 50, 1)),
    "frame1": ("frame", lambda rng: rng.integers(-100, 156, (ROWS, 1)).astype(float)),
    "frame2": ("frame", lambda rng: rng.integers(-100, 3000, (ROWS, 1)).astype(float)),
    "frame3": ("frame", lambda rng: rng.integers(-100, 2**21, (ROWS, 1)).astype(float)),
    "uncompressed": ("uncompressed", lambda rng: rng.standard_normal((ROWS, 1))),
}
FORMS = {name: form for name, (form, _) in _CASES.items()}


@cache
def table(name):
    """One of `FORMS`, or "all" of them with their columns shuffled."""
    if name == "all":
        whole = np.random.default_rng(0).permutation(np.hstack([table(each) for each in FORMS]), axis=1)
        return np.ascontiguousarray(whole)
    return _CASES[name][1](np.random.default_rng(list(name.encode())))


@cache
def encoded_table(name):
    return planned(table(name))
