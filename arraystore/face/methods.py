"""The methods and conversions of `ndarray`, which stored arrays and expressions share."""

import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from arraystore.face import neighbours
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.progress import Progress

E = TypeVar("E")  # `Expression`, which is built on this
Axes = int | tuple[int, ...] | None
Order = Literal["C", "F", "A", "K"] | None
Out = np.ndarray | None


def _like_function(name: str, when: str = "lazily") -> Callable[..., Any]:
    def method(self: "Methods", *arguments: Any, **options: Any) -> Any:
        return getattr(np, name)(self, *arguments, **options)

    method.__name__, method.__doc__ = name, f"`np.{name}`, {when}."
    return method


class Methods(Generic[E]):
    """A reduction of a stored array is computed at once, and calls `progress` with the raw bytes done and their total.

    One of an expression is another expression.
    """

    # The package of NumPy's functions, which is built on these classes. The module of `Array` sets it.
    _functions: ClassVar[Callable[[], ModuleType]]

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...

        @property
        def dtype(self) -> np.dtype: ...

    def lazy(self) -> E:
        raise NotImplementedError

    def _reduce(
        self,
        name: str,
        axis: Axes,
        dtype: DTypeLike | None,
        keepdims: bool,
        progress: Progress | None,
        ddof: float,
    ) -> Any:
        raise NotImplementedError

    def _reduction(
        self,
        name: str,
        axis: Axes,
        dtype: DTypeLike | None,
        out: Out,
        keepdims: bool,
        progress: Progress | None,
        where: object,
        initial: object = None,
        mean: object = None,
        ddof: float = 0,
    ) -> Any:
        if out is None and where is True and initial is mean is None:
            return self._reduce(name, axis, dtype, keepdims, progress, ddof)
        return Methods._functions().reductions.reduction(
            name, self, axis, dtype, out, keepdims, progress, ddof, where, initial, mean
        )

    @property
    def size(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one value."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size of the values as a NumPy array. A stored array's `stats` gives its size on disk."""
        return self.size * self.dtype.itemsize

    @property
    def real(self) -> E:
        """The real part, lazily."""
        return _call(np.real, self)

    @property
    def imag(self) -> E:
        """The imaginary part, lazily."""
        return _call(np.imag, self)

    @property
    def mT(self) -> E:
        """The last two axes swapped, lazily."""
        return _call(np.matrix_transpose, self)

    def sum(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        initial: object = None,
        where: object = True,
    ) -> Any:
        """`np.sum`: at once for a stored array, and lazily for an expression."""
        return self._reduction("sum", axis, dtype, out, keepdims, progress, where, initial)

    def prod(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        initial: object = None,
        where: object = True,
    ) -> Any:
        """`np.prod`: at once for a stored array, and lazily for an expression."""
        return self._reduction("prod", axis, dtype, out, keepdims, progress, where, initial)

    def mean(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        where: object = True,
    ) -> Any:
        """`np.mean`: at once for a stored array, and lazily for an expression."""
        return self._reduction("mean", axis, dtype, out, keepdims, progress, where)

    def var(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        where: object = True,
        mean: object = None,
    ) -> Any:
        """`np.var`: at once for a stored array, and lazily for an expression."""
        return self._reduction("var", axis, dtype, out, keepdims, progress, where, None, mean, ddof)

    def std(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        where: object = True,
        mean: object = None,
    ) -> Any:
        """`np.std`: at once for a stored array, and lazily for an expression."""
        return self._reduction("std", axis, dtype, out, keepdims, progress, where, None, mean, ddof)

    def min(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        initial: object = None,
        where: object = True,
    ) -> Any:
        """`np.min`: at once for a stored array, and lazily for an expression."""
        return self._reduction("min", axis, None, out, keepdims, progress, where, initial)

    def max(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        initial: object = None,
        where: object = True,
    ) -> Any:
        """`np.max`: at once for a stored array, and lazily for an expression."""
        return self._reduction("max", axis, None, out, keepdims, progress, where, initial)

    def any(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        where: object = True,
    ) -> Any:
        """`np.any`: at once for a stored array, and lazily for an expression."""
        return self._reduction("any", axis, None, out, keepdims, progress, where)

    def all(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        where: object = True,
    ) -> Any:
        """`np.all`: at once for a stored array, and lazily for an expression."""
        return self._reduction("all", axis, None, out, keepdims, progress, where)

    def argmax(self, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
        """`np.argmax`, computed at once."""
        return _call(np.argmax, self, axis, out, keepdims=keepdims)

    def argmin(self, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
        """`np.argmin`, computed at once."""
        return _call(np.argmin, self, axis, out, keepdims=keepdims)

    argsort, cumprod, cumsum, diagonal = map(_like_function, ("argsort", "cumprod", "cumsum", "diagonal"))
    ravel, repeat, round, squeeze = map(_like_function, ("ravel", "repeat", "round", "squeeze"))
    conj, conjugate, swapaxes, take = map(_like_function, ("conj", "conjugate", "swapaxes", "take"))
    nonzero, searchsorted = (_like_function(name, "computed at once") for name in ("nonzero", "searchsorted"))
    dot, trace = (_like_function(name, "at once only for a stored array") for name in ("dot", "trace"))
    flatten = ravel

    def astype(
        self,
        dtype: DTypeLike,
        order: Order = "K",
        casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> E:
        """The values cast as NumPy would, lazily.

        An expression never changes and has no order in memory, so it serves for any `order`, `subok` and `copy`.
        """
        if casting != "unsafe" or order != "K":
            np.empty(0, self.dtype).astype(dtype, order, casting)
        return _call(np.astype, self, dtype)

    def clip(self, min: object = None, max: object = None, out: None = None) -> E:
        """The values limited to an interval, lazily."""
        return _call(np.clip, self, min, max, out)

    def compress(self, condition: object, axis: int | None = None, out: Out = None) -> E:
        """`np.compress`, lazily."""
        return _call(np.compress, condition, self, axis, out)

    def copy(self, order: Order = "C") -> E:
        """The values as they are now, which later writes do not change. They have no `order` in memory."""
        np.empty(0).copy(order)
        return cast(E, self) if neighbours.is_wrapping(sys._getframe().f_back) else self.lazy()

    def reshape(self, *shape: Any, **options: Any) -> E:
        """`np.reshape`, lazily."""
        return _call(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> E:
        """The axes in the given order, or else reversed, lazily."""
        return _call(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def toarray(self) -> np.ndarray:
        """The values as a NumPy array, even if they are sparse, and whatever their size."""
        found = self._own().compute()
        return np.asarray(found.toarray() if hasattr(found, "toarray") else found)

    def tolist(self) -> Any:
        """The values as nested lists. Like `np.asarray`, it refuses more than the memory budget."""
        return np.asarray(self).tolist()

    def tobytes(self, order: Order = "C") -> bytes:
        """The values' bytes. Like `np.asarray`, it refuses more than the memory budget."""
        return np.asarray(self).tobytes(order)

    def item(self, *index: Any) -> Any:
        """One value as a Python scalar, computed at once. Without an index, there must be only one."""
        key: Any = index[0] if len(index) == 1 else index
        if not index and self.size != 1:
            raise InvalidError("can only convert an array of size 1 to a Python scalar")
        if not index or not isinstance(key, tuple):
            key = np.unravel_index(range(self.size)[key or 0], self.shape)
        if len(key) != len(self.shape):
            raise InvalidError("incorrect number of indices for array")
        found = self._own()[key].compute()
        return found.item() if isinstance(found, np.generic) else found

    def __float__(self) -> float:
        return float(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise UnsupportedError(f"only an integer can be an index, not {self.dtype}")
        return int(self)

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._scalar(), ndigits)

    def __format__(self, spec: str) -> str:
        return format(self._scalar(), spec) if spec or not self._own().ndim else str(self)

    def _own(self) -> Any:
        return self.lazy()

    def _scalar(self) -> Any:
        if (own := self._own()).ndim:
            raise UnsupportedError("only 0-dimensional arrays can be converted to Python scalars")
        return own.compute()


def _call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """NumPy's type hints know nothing of what its functions give for other arrays."""
    return function(*arguments, **options)
