"""Products."""

from typing import Any

import numpy as np

from arraystore.face.functions.table import Table


def _dot(a: Any, b: Any, out: np.ndarray | None = None) -> Any:
    return np.matmul(a, b) if out is None and {np.ndim(a), np.ndim(b)} <= {1, 2} else NotImplemented


FUNCTIONS: Table = {
    np.dot: _dot,
}
