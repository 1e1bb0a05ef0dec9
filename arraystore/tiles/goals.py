"""The cost model by which encodings, and the forms of column groups, are chosen."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Cost = TypeVar("Cost", float, np.ndarray)


@dataclass(frozen=True)
class Goal:
    """How many bytes of a row are worth one nanosecond of a product over it, and one of fetching it at random."""

    product: float
    gather: float
    disk: float = 0.0  # how many bytes in the pool are worth one after the codec

    def cost(self, nbytes: Cost, product_ns: Cost | float, gather_ns: Cost | float) -> Cost:
        return nbytes + self.product * product_ns + self.gather * gather_ns


GOALS = {
    "auto": Goal(2.0, 0.05),
    "size": Goal(0.0, 0.0, disk=8.0),
    "products": Goal(8.0, 0.0),
    "rows": Goal(0.0, 2.0),
}
