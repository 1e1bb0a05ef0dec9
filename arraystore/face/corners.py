"""The first and last values along each axis, as NumPy prints them."""

import math

import numpy as np

from arraystore.engine.graph.nodes import Node
from arraystore.engine.plan import Plan, compute, shape_of
from arraystore.ops.expressions import builders
from arraystore.runtime.errors import Error

_EDGE, _MOST_AXES = 3, 8


def corners(node: Node) -> str:
    """Nothing, if they would take a pass over an array."""
    if node.filtered or Plan([node]).passes or node.ndim > _MOST_AXES:
        return ""
    shape, edge = shape_of(node), _EDGE if node.ndim <= 3 else 1
    is_cut = math.prod(shape) > np.get_printoptions()["threshold"]
    # NumPy puts dots in place of the one in the middle.
    picks = [np.r_[:edge, 0, n - edge : n] if is_cut and n > 2 * edge else None for n in shape]
    try:
        (found,) = compute([builders.view(node, picks, range(node.ndim))])
    except Error as error:  # the description is still worth showing
        return f"The values cannot be read: {error}"
    values = np.asarray(found.toarray() if node.sparse else found)
    return np.array2string(values, threshold=0 if is_cut else values.size, edgeitems=edge)
