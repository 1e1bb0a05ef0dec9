"""Values that tell a transaction whether they were used, so that one that ignores them does not conflict."""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from arraystore.write.conflicts.reads import Reads


class AppendedIndex:
    """What `append` returns inside a transaction. It acts as an integer, and using it reads the array's length.

    It cannot be an `int`, whose value Python and NumPy take without calling any method.
    """

    __slots__ = ("_value",)

    def __init__(self, value: Callable[[], int]) -> None:
        self._value = value

    def __index__(self) -> int:
        return self._value()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._value(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        return getattr(ufunc, method)(*map(_plain, inputs), **options)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (self._value(),)

    def __getattr__(self, name: str) -> object:
        getattr(0, name)  # a probe for something that integers lack is not a use
        return getattr(self._value(), name)


def _plain(value: object) -> object:
    return operator.index(value) if type(value) is AppendedIndex else value


def _as_integer(function: Callable[..., object], *, reflected: bool = False) -> Callable[..., object]:
    def method(*arguments: object) -> object:
        return function(*map(_plain, arguments[::-1] if reflected else arguments))

    return method


_BINARY = (
    *(
        operator.add,
        operator.sub,
        operator.mul,
        operator.truediv,
        operator.floordiv,
        operator.mod,
        divmod,
        pow,
    ),
    *(operator.lshift, operator.rshift, operator.and_, operator.or_, operator.xor),
)
_OTHERS = (
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(operator.neg, operator.pos, operator.invert, abs, round, math.trunc, math.floor, math.ceil),
    *(int, float, complex, bool, hash, repr, str, format),
)
for _function in (*_BINARY, *_OTHERS):
    _name = _function.__name__.rstrip("_")
    setattr(AppendedIndex, f"__{_name}__", _as_integer(_function))
    if _function in _BINARY:
        setattr(AppendedIndex, f"__r{_name}__", _as_integer(_function, reflected=True))
numbers.Integral.register(AppendedIndex)


class WatchedShape(tuple[int, ...]):
    """`x.shape` inside a transaction. It reads the length, unless all that is seen of it is `shape[1]` and the like.

    So an appender may ask for the width of its rows, and still not conflict with other appenders.
    """

    _reads: Reads
    _counts: bool  # among the record's `length`
    _is_used: bool

    @staticmethod
    def of(shape: tuple[int, ...], reads: Reads) -> "WatchedShape":
        watched = WatchedShape(shape)
        watched._reads, watched._counts, watched._is_used = reads, True, False
        reads.length += 1
        return watched

    def __getitem__(self, key: Any) -> Any:
        value, axes = super().__getitem__(key), range(len(self))[key]
        if 0 in (axes if isinstance(axes, range) else [axes]):
            self._use()
        elif self._counts and not self._is_used:
            self._counts, self._reads.width = False, True
            self._reads.length -= 1
        return value

    def __reduce__(self) -> tuple[type, tuple[list[int]]]:
        return tuple, (list(self),)

    def _use(self) -> None:
        self._is_used = True
        self._reads.length += 1


def _using(name: str) -> Callable[..., object]:
    def method(self: WatchedShape, *arguments: object) -> object:
        self._use()
        return getattr(tuple, name)(self, *arguments)

    return method


for _name in ("iter", "eq", "ne", "lt", "le", "gt", "ge", "add", "mul", "contains", "hash", "repr"):
    setattr(WatchedShape, f"__{_name}__", _using(f"__{_name}__"))
