"""Comparisons of whole arrays."""

from functools import partial
from typing import Any

import numpy as np

from arraystore.engine.graph.nodes import Constant, Node
from arraystore.engine.plan import shape_of
from arraystore.face.expression import Arithmetic, elementwise, node_of
from arraystore.face.functions.table import Operand, Table
from arraystore.ops.expressions import equality
from arraystore.read.indexing.masks import unmasked
from arraystore.runtime.errors import Error


def _array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> bool:
    a, b = _compared(a1), _compared(a2)
    return a is not None and b is not None and shape_of(a) == shape_of(b) and equality.equal(a, b, equal_nan)


def _array_equiv(a1: Operand, a2: Operand) -> bool:
    a, b = _compared(a1), _compared(a2)
    if a is None or b is None:
        return False
    fit = all(m == n or 1 in (m, n) for m, n in zip(shape_of(a)[::-1], shape_of(b)[::-1], strict=False))
    return fit and equality.equal(a, b, False)


def _allclose(a: Operand, b: Operand, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    if np.ndim(rtol) or np.ndim(atol) or atol < 0:
        return bool(elementwise(np.isclose, a, b, rtol, atol, equal_nan).all())
    # A Python number takes the other's precision.
    first, second = (
        _compared(np.array(own, np.result_type(other.dtype, own)) if type(own) is float else own)
        for own, other in ((a, b), (b, a))
    )
    if first is None or second is None:
        return NotImplemented
    return equality.agree(first, second, partial(_are_apart, rtol=rtol, atol=atol, equal_nan=equal_nan))


def _are_apart(a: np.ndarray, b: np.ndarray, **options: Any) -> np.ndarray:
    return np.asarray(~np.isclose(a, b, **options))


def _compared(value: object) -> Node | None:
    """None if it is no array, such as a ragged list. The answer comes at once, so values in memory need no copy."""
    if isinstance(value, Arithmetic) or hasattr(value, "tocoo"):
        return node_of(value)
    try:
        return Constant(unmasked(value))
    except Error:
        raise
    except ValueError:
        return None


FUNCTIONS: Table = {
    np.allclose: _allclose,
    np.array_equal: _array_equal,
    np.array_equiv: _array_equiv,
}
