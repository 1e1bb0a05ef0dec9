"""The Frobenius norm of a stored tensor of real numbers."""

import numpy as np

from arraystore.ops.sparse.scan import scan_shares
from arraystore.ops.tensors.dense import scan_blocks
from arraystore.ops.tensors.sizes import survey
from arraystore.read.snapshot import Snapshot


def squared_norm(x: Snapshot, what: str) -> float:
    total = 0.0

    def squares(values: np.ndarray) -> float:
        with np.errstate(over="ignore"):
            return float(np.square(values, dtype=np.float64).sum())

    def add(_: object, part: float) -> None:
        nonlocal total
        total += part

    if x.schema.sparse:
        scratch = survey(x).most * 8 * (2 * len(x.shape) + 3)
        scan_shares(
            x, lambda share, sweep: squares(share.cells(sweep).values), add, what=what, scratch=scratch
        )
    else:
        scan_blocks(x, lambda _, block: squares(block), add, what=what, dtype=np.dtype(np.float64))
    return total
