"""The Frobenius norm of a tensor of real numbers."""

import numpy as np

from arraystore.engine.fold import Each, Lane, Steps
from arraystore.engine.sources.source import Source
from arraystore.read.parts import DECODED_BYTES, Dense, Sparse


def squared_norm(x: Source, what: str) -> Steps[float]:
    total = np.zeros(())

    def squares(part: Dense | Sparse) -> float:
        values = part.values if isinstance(part, Dense) else part.cells().values
        return float(np.square(values, dtype=np.float64).sum())

    yield Lane(
        x, Each(what, squares, total.__iadd__, float.__add__, scratch=min(DECODED_BYTES, 8 * x.domain.size))
    )
    return float(total)
