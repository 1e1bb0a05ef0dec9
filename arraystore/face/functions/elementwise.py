"""Element-wise functions that are not ufuncs, and comparisons of whole arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from arraystore.engine.graph.nodes import Constant, Node
from arraystore.engine.plan import shape_of
from arraystore.face.expression import Arithmetic, Expression, elementwise, node_of
from arraystore.face.functions.table import Operand, Table, into
from arraystore.face.methods import Order
from arraystore.ops.expressions import builders, equality
from arraystore.read.indexing.masks import unmasked
from arraystore.runtime.errors import Error

_ABSENT: Any = object()


def _where(*operands: Any) -> Any:
    if len(operands) == 1:
        return np.nonzero(operands[0])
    return elementwise(np.where, *operands) if len(operands) == 3 else NotImplemented


def _clip(
    a: Operand,
    a_min: Any = _ABSENT,
    a_max: Any = _ABSENT,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    low, high = (min, max) if a_min is a_max is _ABSENT else (a_min, a_max)
    if low is _ABSENT or high is _ABSENT:
        raise TypeError("clip() takes both a_min and a_max, or else min= and max=")
    operands = [each if each is None or np.isscalar(each) else node_of(each) for each in (low, high)]
    return into(out, Expression(builders.apply(np.clip, [node_of(a), *operands])))


def _round(a: Operand, decimals: int = 0, out: Any = None) -> Any:
    return into(out, elementwise(np.round, a, decimals))


def _nan_to_num(x: Arithmetic, copy: bool = True, *arguments: Any, **options: Any) -> Any:
    options = dict(zip(("nan", "posinf", "neginf"), arguments, strict=False)) | options
    if not all(each is None or np.isscalar(each) for each in options.values()):
        return NotImplemented
    return into(None if copy else x, elementwise(np.nan_to_num, x, **options))


def _astype(
    x: Arithmetic, dtype: DTypeLike, /, *, copy: bool = True, device: Literal["cpu"] | None = None
) -> Expression:
    np.empty(0, device=device)  # NumPy judges it
    return Expression(builders.cast(node_of(x), dtype))


def _copy(a: Arithmetic, order: Order = "K", subok: bool = False) -> Any:
    return a.copy(order)


def _plain(function: Callable[..., Any], *operands: Operand, **options: Any) -> Any:
    return (
        elementwise(function, *operands, **options)
        if all(map(np.isscalar, options.values()))
        else NotImplemented
    )


_PLAIN = (
    np.angle,
    np.i0,
    np.imag,
    np.isclose,
    np.iscomplex,
    np.isneginf,
    np.isposinf,
    np.isreal,
    np.real,
    np.sinc,
)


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
    np.around: _round,
    np.astype: _astype,
    np.clip: _clip,
    np.copy: _copy,
    np.nan_to_num: _nan_to_num,
    np.round: _round,
    np.where: _where,
    **{function: partial(_plain, function) for function in _PLAIN},
    np.allclose: _allclose,
    np.array_equal: _array_equal,
    np.array_equiv: _array_equiv,
}
