"""Interval arithmetic: what an element-wise function can give, from the ends of what it is given.

The function itself is applied to the ends, in their own dtypes. So NumPy's promotion and rounding are those that
the cells would meet, and neither can reverse an order.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from arraystore.engine.graph.nodes import Bound, cast_values
from arraystore.tiles.statistics import is_ordered


class Interval(NamedTuple):
    """Arrays that broadcast. Each value lies between the ends or, where `nan` allows it, is NaN or NaT.

    Ends that are NaN mean that every value is.
    """

    least: np.ndarray
    greatest: np.ndarray
    nan: np.ndarray

    @staticmethod
    def exactly(values: np.ndarray) -> "Interval":
        return Interval(values, values, values != values)

    @staticmethod
    def anything(dtype: np.dtype) -> "Interval":
        """Of one cell."""
        if dtype.kind in "mM":
            ends = np.array([1 - (1 << 63), (1 << 63) - 1], np.int64).view(dtype)
        elif dtype.kind in "iu":
            ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        else:
            ends = np.array([False, True] if dtype.kind == "b" else [-np.inf, np.inf], dtype)
        return Interval(ends[:1], ends[1:], np.array([dtype.kind not in "biu"]))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Interval":
        return Interval(*map(function, self))


_Rule = Callable[[Bound, Sequence[Interval], np.dtype], Interval | None]


def applied(function: Bound, operands: Sequence[Interval], dtype: np.dtype) -> Interval | None:
    """None if nothing is known of the result, whose dtype is given."""
    is_real = not any(isinstance(scalar, complex | np.complexfloating) for scalar in function.scalars)
    if not (is_real and is_ordered(dtype)) or (function.options and function.function is not cast_values):
        return None
    if dtype.kind == "b" and all(each.least.dtype.kind == "b" for each in operands):
        return _truth(*_ends(function, operands))  # their ends are all their values
    rule = _RULES.get(function.function)
    return rule(function, operands, dtype) if rule else None


def _corners(function: Bound, operands: Sequence[Interval]) -> Iterator[np.ndarray]:
    ends = [each[:1] if each.least is each.greatest else each[:2] for each in operands]
    return (function(*corner) for corner in product(*ends))


def _span(values: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return reduce(np.minimum, values), reduce(np.maximum, values)


def _ends(function: Bound, operands: Sequence[Interval]) -> tuple[np.ndarray, np.ndarray]:
    return _span(list(_corners(function, operands)))


def _any_nan(operands: Sequence[Interval]) -> np.ndarray:
    return reduce(np.logical_or, [each.nan for each in operands])


def _truth(always: np.ndarray, ever: np.ndarray) -> Interval:
    return Interval(always, ever, np.zeros(ever.shape, bool))


def _compared(function: Bound, operands: Sequence[Interval], dtype: np.dtype) -> Interval | None:
    def found(ufunc: np.ufunc) -> tuple[np.ndarray, np.ndarray]:
        return _ends(function._replace(function=ufunc), operands)

    name = function.function
    try:
        wraps = _changes_unit_badly(function, operands)
    except (OverflowError, TypeError):
        return None
    if name in (np.equal, np.not_equal):
        always, ever = found(np.equal)[0], found(np.less_equal)[1] & found(np.greater_equal)[1]
    else:
        always, ever = _ends(function, operands)
    always, ever = always & ~(_any_nan(operands) | wraps), ever | wraps
    return _truth(~ever, ~always) if name is np.not_equal else _truth(always, ever)


def _changes_unit_badly(function: Bound, operands: Sequence[Interval]) -> np.ndarray | np.bool_:
    """Times are compared in the finer unit, in which they may overflow."""
    ends = [end for each in operands for end in each[:2]]
    given = [each for each in (*ends, *function.scalars) if isinstance(each, np.ndarray | np.generic)]
    times = [each for each in given if each.dtype.kind in "mM"]
    if not times:
        return np.False_
    unit = np.result_type(*times)
    return reduce(np.logical_or, [(end.astype(unit).astype(end.dtype) != end) & (end == end) for end in ends])


def _is_nan(function: Bound, operands: Sequence[Interval], dtype: np.dtype) -> Interval:
    return _truth(function(operands[0].least), operands[0].nan)


def _is_finite(function: Bound, operands: Sequence[Interval], dtype: np.dtype) -> Interval:
    least, greatest, nan = operands[0]
    return _truth(function(least) & function(greatest) & ~nan, least == least)


def _is_infinite(function: Bound, operands: Sequence[Interval], dtype: np.dtype) -> Interval:
    return _truth(np.asarray(False), function(operands[0].least) | function(operands[0].greatest))


def _monotone(function: Bound, operands: Sequence[Interval], dtype: np.dtype) -> Interval | None:
    """For a function that only rises, or only falls, as any one operand does."""
    if dtype.kind in "bmM" or any(each.least.dtype.kind in "mM" for each in operands):
        return None
    corners = list(_corners(function, operands))
    if dtype.kind not in "iu":
        lost = [~np.isfinite(corner) for corner in corners]  # between infinite ends may lie NaN
    elif function.function is cast_values:
        if not np.can_cast(operands[0].least.dtype, dtype):
            return None
        lost = [np.asarray(False)]
    else:  # an integer that has wrapped is far from the same sum in floats
        floats = _corners(function, [each.map(lambda end: end.astype(np.float64)) for each in operands])
        half = 2.0 ** (8 * dtype.itemsize - 1)
        lost = [~(abs(a - b) < half) for a, b in zip(corners, floats, strict=True)]
    return _unless(reduce(np.logical_or, lost), Interval(*_span(corners), _any_nan(operands)))


def _unless(lost: np.ndarray, found: Interval) -> Interval:
    pairs = zip(Interval.anything(found.least.dtype), found, strict=True)
    return Interval(*(np.where(lost, wide[0], own) for wide, own in pairs))


def _quotient(function: Bound, operands: Sequence[Interval], dtype: np.dtype) -> Interval | None:
    is_rounded_twice = function.function is np.floor_divide and dtype.kind not in "iu"
    found = None if is_rounded_twice else _monotone(function, operands, dtype)
    if found is None or 1 not in function.places:
        return found
    return _unless((operands[-1].least <= 0) & (operands[-1].greatest >= 0), found)


def _magnitude(function: Bound, operands: Sequence[Interval], dtype: np.dtype) -> Interval | None:
    """For a function that falls up to zero, and then rises."""
    if (found := _monotone(function, operands, dtype)) is None:
        return None
    crosses = (operands[0].least < 0) & (operands[0].greatest > 0) & (found.least > 0)
    return found._replace(least=np.where(crosses, np.zeros((), dtype), found.least))


# exp, log and power are left out, since no library promises that its roundings keep their order.
_MONOTONE = (np.add, np.subtract, np.multiply, np.negative, np.positive, np.sqrt, np.sign, cast_values)
_LIMITING = (np.minimum, np.maximum, np.clip, np.floor, np.ceil, np.trunc, np.rint)
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_RULES: dict[object, _Rule] = {
    **dict.fromkeys(_COMPARISONS, _compared),
    **dict.fromkeys(_MONOTONE + _LIMITING, _monotone),
    **dict.fromkeys((np.divide, np.floor_divide), _quotient),
    **dict.fromkeys((np.absolute, np.fabs, np.square), _magnitude),
    **dict.fromkeys((np.isnan, np.isnat), _is_nan),
    np.isfinite: _is_finite,
    np.isinf: _is_infinite,
}
