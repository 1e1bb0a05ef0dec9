"""Data that every encoding can hold."""

import numpy as np


def table(rows, seed=0):
    """Twelve columns of small whole numbers: counts, a constant, runs, rare values and two one-hot groups."""
    rng = np.random.default_rng(seed)
    return np.column_stack(
        [
            rng.integers(0, 100, rows),
            rng.integers(1, 5, rows),
            np.full(rows, 3),
            np.arange(rows) // 200 % 7,
            (rng.random(rows) < 0.01) * 9,
            np.eye(4)[rng.integers(0, 4, rows)],
            np.eye(3)[rng.integers(0, 3, rows)],
        ]
    )


def patch(x, model):
    """Newer cells, a box and whole rows over the tiles. They hide the greatest value that was stored."""
    top = np.nonzero(model == model.max())
    x[top] = model[top] = 1
    x[20:30, 2:5] = model[20:30, 2:5] = -6
    x[300:420] = model[300:420] = table(120, seed=1) % 50
