"""The methods and conversions of `ndarray`, which stored arrays and expressions share."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.progress import Progress

if TYPE_CHECKING:
    from arraystore.face.expression import Expression

Axes = int | tuple[int, ...] | None
Out = np.ndarray | None


class Masked(TypedDict, total=False):
    where: object


class Started(Masked, total=False):
    initial: object


class Centred(Masked, total=False):
    mean: object


def _like_function(name: str, when: str = "lazily") -> Callable[..., Any]:
    def method(self: "Methods", *arguments: Any, **options: Any) -> Any:
        return getattr(np, name)(self, *arguments, **options)

    method.__name__, method.__doc__ = name, f"`np.{name}`, {when}."
    return method


class Methods:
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

    def lazy(self) -> "Expression":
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
        more: Any,
        ddof: float = 0,
    ) -> Any:
        if out is None and not more and name != "prod":
            return self._reduce(name, axis, dtype, keepdims, progress, ddof)
        return Methods._functions().reductions.reduction(
            name, self, axis, dtype, out, keepdims, progress, ddof, **more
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
    def real(self) -> "Expression":
        """The real part, lazily."""
        return _lazily(np.real, self)

    @property
    def imag(self) -> "Expression":
        """The imaginary part, lazily."""
        return _lazily(np.imag, self)

    @property
    def mT(self) -> "Expression":
        """The last two axes swapped, lazily."""
        return _lazily(np.matrix_transpose, self)

    def sum(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        **more: Unpack[Started],
    ) -> Any:
        """`np.sum`: at once for a stored array, and lazily for an expression."""
        return self._reduction("sum", axis, dtype, out, keepdims, progress, more)

    def prod(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        **more: Unpack[Started],
    ) -> Any:
        """`np.prod`: at once for a stored array, and lazily for an expression."""
        return self._reduction("prod", axis, dtype, out, keepdims, progress, more)

    def mean(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        **more: Unpack[Masked],
    ) -> Any:
        """`np.mean`: at once for a stored array, and lazily for an expression."""
        return self._reduction("mean", axis, dtype, out, keepdims, progress, more)

    def var(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        **more: Unpack[Centred],
    ) -> Any:
        """`np.var`: at once for a stored array, and lazily for an expression."""
        return self._reduction("var", axis, dtype, out, keepdims, progress, more, ddof)

    def std(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Out = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        **more: Unpack[Centred],
    ) -> Any:
        """`np.std`: at once for a stored array, and lazily for an expression."""
        return self._reduction("std", axis, dtype, out, keepdims, progress, more, ddof)

    def min(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        **more: Unpack[Started],
    ) -> Any:
        """`np.min`: at once for a stored array, and lazily for an expression."""
        return self._reduction("min", axis, None, out, keepdims, progress, more)

    def max(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        **more: Unpack[Started],
    ) -> Any:
        """`np.max`: at once for a stored array, and lazily for an expression."""
        return self._reduction("max", axis, None, out, keepdims, progress, more)

    def any(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        **more: Unpack[Masked],
    ) -> Any:
        """`np.any`: at once for a stored array, and lazily for an expression."""
        return self._reduction("any", axis, None, out, keepdims, progress, more)

    def all(
        self,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
        **more: Unpack[Masked],
    ) -> Any:
        """`np.all`: at once for a stored array, and lazily for an expression."""
        return self._reduction("all", axis, None, out, keepdims, progress, more)

    def argmax(self, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
        """`np.argmax`, computed at once."""
        return np.argmax(self, axis, out, keepdims=keepdims)  # type: ignore[call-overload]

    def argmin(self, axis: int | None = None, out: Out = None, *, keepdims: bool = False) -> Any:
        """`np.argmin`, computed at once."""
        return np.argmin(self, axis, out, keepdims=keepdims)  # type: ignore[call-overload]

    argsort, cumprod, cumsum, diagonal = map(_like_function, ("argsort", "cumprod", "cumsum", "diagonal"))
    ravel, repeat, round, squeeze = map(_like_function, ("ravel", "repeat", "round", "squeeze"))
    conj, conjugate, swapaxes, take = map(_like_function, ("conj", "conjugate", "swapaxes", "take"))
    nonzero, searchsorted = (_like_function(name, "computed at once") for name in ("nonzero", "searchsorted"))
    dot, trace = (_like_function(name, "at once only for a stored array") for name in ("dot", "trace"))
    flatten = ravel

    def astype(
        self,
        dtype: DTypeLike,
        *,
        casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "unsafe",
        copy: bool = True,
    ) -> "Expression":
        """The values cast as NumPy would, lazily. An expression never changes, so it is as good as any `copy`."""
        if casting != "unsafe":
            np.empty(0, self.dtype).astype(dtype, casting=casting)
        return _lazily(np.astype, self, dtype)

    def clip(self, min: object = None, max: object = None, out: None = None) -> "Expression":
        """The values limited to an interval, lazily."""
        return _lazily(np.clip, self, min, max, out)

    def compress(self, condition: object, axis: int | None = None) -> "Expression":
        """`np.compress`, lazily."""
        return _lazily(np.compress, condition, self, axis)

    def copy(self) -> "Expression":
        """The values as they are now, which later writes do not change."""
        return self.lazy()

    def reshape(self, *shape: Any, **options: Any) -> "Expression":
        """`np.reshape`, lazily."""
        return _lazily(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> "Expression":
        """The axes in the given order, or else reversed, lazily."""
        return _lazily(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def toarray(self) -> np.ndarray:
        """The values as a NumPy array, even if they are sparse, and whatever their size."""
        found = self.lazy().compute()
        return np.asarray(found.toarray() if hasattr(found, "toarray") else found)

    def tolist(self) -> Any:
        """The values as nested lists. Like `np.asarray`, it refuses more than the memory budget."""
        return np.asarray(self).tolist()

    def item(self, *index: Any) -> Any:
        """One value as a Python scalar, computed at once. Without an index, there must be only one."""
        key = index[0] if len(index) == 1 else index
        if not index and self.size != 1:
            raise InvalidError("can only convert an array of size 1 to a Python scalar")
        if not index or not isinstance(key, tuple):
            key = np.unravel_index(range(self.size)[key or 0], self.shape) if self.shape else ()
        if len(key) != len(self.shape):
            raise InvalidError("incorrect number of indices for array")
        return self.lazy()[key].compute().item()

    def __float__(self) -> float:
        return float(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __format__(self, spec: str) -> str:
        return format(self._scalar(), spec) if spec or not self.lazy().ndim else str(self)

    def _scalar(self) -> Any:
        if (own := self.lazy()).ndim:
            raise UnsupportedError("only 0-dimensional arrays can be converted to Python scalars")
        return own.compute()


def _lazily(function: Callable[..., Any], *arguments: Any, **options: Any) -> "Expression":
    found: Expression = function(*arguments, **options)
    return found
