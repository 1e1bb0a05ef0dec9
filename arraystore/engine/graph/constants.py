"""Large NumPy operands of an expression, which their owner may change before it is computed.

They are copied while the copies fit a quarter of the budget. Any other is borrowed: its checksum is taken when the
expression is built, and compared once its values have been used.
"""

import weakref
from collections.abc import Iterable

import _arraystore_kernels as kernels
import numpy as np

from arraystore.engine.graph.nodes import Constant, Node, shared
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.limits import format_bytes

_CHUNK_BYTES = 256 << 10

_copied_bytes: dict[weakref.ref[Constant], int] = {}  # of each living `Copied`


class Copied(Constant):
    def __init__(self, values: np.ndarray) -> None:
        distinct = unrepeated(values)
        self._reservation = budget.Reservation(distinct.nbytes)
        _copied_bytes[weakref.ref(self, _copied_bytes.pop)] = distinct.nbytes  # a built-in cannot lose Ctrl-C
        super().__init__(np.broadcast_to(distinct.copy("K"), values.shape))


class Borrowed(Constant):
    def __init__(self, values: np.ndarray, checksum: int) -> None:
        super().__init__(values.view())  # a view keeps its shape and dtype if the owner sets theirs
        self.checksum = checksum


def large(values: np.ndarray) -> Node:
    checksum, place = _checksum(values), (values.ctypes.data, values.shape, values.strides, values.dtype)
    fits = unrepeated(values).nbytes + sum(_copied_bytes.copy().values()) <= allowances.UNSPLIT()
    return shared((Constant, place, checksum), lambda: Copied(values) if fits else Borrowed(values, checksum))


def check_unchanged(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if isinstance(node, Borrowed) and _checksum(node.values) != node.checksum:
            raise InvalidError(
                f"an operand of shape {node.shape} has changed since the expression was built, and its "
                f"{format_bytes(node.values.nbytes)} were too much to copy within the memory budget; build the "
                "expression again, or build it from operand.copy() or from a saved array"
            )


def unrepeated(values: np.ndarray) -> np.ndarray:
    """A view without the repeats that broadcasting made."""
    return values[(*(slice(None if stride else 1) for stride in values.strides), ...)]


def _checksum(values: np.ndarray) -> int:
    chunks = np.nditer(
        unrepeated(values),
        ["external_loop", "buffered"],
        ["readonly", "contig"],  # type: ignore[list-item]  # NumPy's stubs misspell "contig"
        buffersize=_CHUNK_BYTES // values.itemsize,
    )
    return hash(tuple(kernels.crc32c(np.asarray(chunk).view(np.uint8)) for chunk in chunks))
