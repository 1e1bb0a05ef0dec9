"""The first and last values along each axis, as NumPy prints them."""

import math

import numpy as np

from arraystore.engine.plan import Plan, compute, shape_of
from arraystore.ops.expressions import builders
from arraystore.ops.expressions.coded import Coded
from arraystore.runtime.errors import Error

_EDGE, _MOST_AXES, _CHARACTERS = 3, 8, 60


def corners(own: Coded, most: int | None = None) -> str:
    """Nothing, if they would take a pass over an array."""
    node, book = own.node, own.book
    if node.filtered or Plan([node]).passes or node.ndim > _MOST_AXES:
        return ""
    shape, edge = shape_of(node), _EDGE if node.ndim <= 3 else 1
    is_cut = math.prod(shape) > (most or np.get_printoptions()["threshold"])
    # NumPy puts dots in place of the one in the middle.
    picks = [np.r_[:edge, 0, n - edge : n] if is_cut and n > 2 * edge else None for n in shape]
    try:
        (found,) = compute([builders.view(node, picks, range(node.ndim))])
        values = np.asarray(found.toarray() if node.sparse else found)
        if book:
            items = book.decode(values.ravel())
            values = np.array([_Shown(excerpt_of(each)) for each in items], object).reshape(values.shape)
    except Error as error:  # the description is still worth showing
        return f"The values cannot be read: {error}"
    return np.array2string(values, threshold=0 if is_cut else values.size, edgeitems=edge)


def excerpt_of(item: object) -> str:
    """A text in quotes, or a sequence, on one short line that cannot drive a terminal."""
    if isinstance(item, np.ndarray):
        return " ".join(np.array2string(item, threshold=2 * _EDGE, edgeitems=_EDGE).split())
    return (
        repr(item[:_CHARACTERS]) + "..." * (len(item) > _CHARACTERS) if isinstance(item, str) else str(item)
    )


class _Shown:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text
