"""Element-wise functions that are not ufuncs."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from arraystore.face.expression import Arithmetic, Expression, elementwise, node_of
from arraystore.face.functions.table import Operand, Table, into, lazy
from arraystore.ops.expressions import builders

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


def _copy(a: Arithmetic, *layout: object, **options: object) -> Any:
    return NotImplemented if layout or options else lazy(a)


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

FUNCTIONS: Table = {
    np.around: _round,
    np.astype: _astype,
    np.clip: _clip,
    np.copy: _copy,
    np.nan_to_num: _nan_to_num,
    np.round: _round,
    np.where: _where,
    **{function: partial(_plain, function) for function in _PLAIN},
}
