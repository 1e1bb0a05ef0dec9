"""The arithmetic of a stored array that is computed at once: reductions and products."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from arraystore import ops
from arraystore.face.expression import Arithmetic, Expression, node_of, refuse_out
from arraystore.read.indexing.masks import unmasked
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Progress

if TYPE_CHECKING:
    pass


def _total(kind: str) -> Callable[..., Any]:
    def method(
        self: "Immediate",
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
    ) -> Any:
        return self._reduce(kind, out, axis=axis, dtype=dtype, keepdims=keepdims, progress=progress)

    return _named(method, kind)


def _spread(kind: str) -> Callable[..., Any]:
    def method(
        self: "Immediate",
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
    ) -> Any:
        return self._reduce(
            kind, out, axis=axis, dtype=dtype, keepdims=keepdims, ddof=ddof, progress=progress
        )

    return _named(method, kind)


def _extreme(kind: str) -> Callable[..., Any]:
    def method(
        self: "Immediate",
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        *,
        progress: Progress | None = None,
    ) -> Any:
        return self._reduce(kind, out, axis=axis, keepdims=keepdims, progress=progress)

    return _named(method, kind)


def _named(method: Callable[..., Any], kind: str) -> Callable[..., Any]:
    method.__name__, method.__qualname__ = kind, f"Array.{kind}"
    method.__doc__ = f"`np.{kind}` of the array, computed at once."
    return method


class Immediate(Arithmetic):
    """Reductions take NumPy's arguments and `progress`, which is called with the raw bytes done and their total."""

    def _view(self) -> Snapshot:
        raise NotImplementedError

    @property
    def T(self) -> "Transposed":
        """The transpose, as an expression. Products such as `x.T @ u` are computed at once."""
        return Transposed(self)

    def transpose(self, *axes: Any) -> Expression:
        """The axes in the given order, or else reversed, lazily."""
        return self.lazy().transpose(*axes)

    sum, mean = _total("sum"), _total("mean")
    var, std = _spread("var"), _spread("std")
    min, max = _extreme("min"), _extreme("max")

    def matvec(self, v: Any) -> np.ndarray:
        """`x @ v`. With its three companions, this lets `scipy.sparse.linalg` take the array as an operator."""
        from arraystore.ops import products

        return products.matmul(self._matrix(), v, left=False)

    def rmatvec(self, u: Any) -> np.ndarray:
        """The conjugate transpose of the array, times `u`."""
        from arraystore.ops import products

        x, vectors = self._matrix(), unmasked(u).T
        if x.dtype.kind == "c":
            return products.matmul(x, vectors.conj(), left=True).conj().T
        return products.matmul(x, vectors, left=True).T

    matmat = matvec
    rmatmat = rmatvec

    def __matmul__(self, other: Any) -> Any:
        return _product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _product(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and options.keys() <= {"dtype"}:
            return _product(*inputs, **options)
        result = super().__array_ufunc__(ufunc, method, *inputs, **options)
        return result.compute() if method == "reduce" else result

    def _reduce(self, kind: str, out: None, **options: Any) -> Any:
        from arraystore.ops import reductions

        refuse_out(out)
        return reductions.reduce(self._view(), kind, **options)

    def _matrix(self) -> Snapshot:
        x = self._view()
        if len(x.shape) != 2:
            raise InvalidError(f"a linear operator is a matrix, not an array of shape {x.shape}")
        return x


class Transposed(Expression):
    """`x.T` for a stored array. It is an expression, except that its products do not wait."""

    def __init__(self, array: Immediate) -> None:
        from arraystore.ops.lazy import building

        super().__init__(building.transpose(node_of(array)))
        self._array, self._stored = array, array._view()

    @property
    def T(self) -> Immediate:
        return self._array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and options.keys() <= {"dtype"}:
            return _product(*inputs, **options)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)


def _product(a: Any, b: Any, dtype: Any = None) -> Any:
    """`a @ b`, where at least one is a stored array or its transpose. It is lazy only if the other is."""
    from arraystore.ops import products
    from arraystore.ops.lazy import building

    if Expression in (type(a), type(b)):
        return Expression(building.matmul(node_of(a), node_of(b), dtype))
    if isinstance(a, Arithmetic) and isinstance(b, Arithmetic):
        return _stored_product(a, b, dtype)
    left = isinstance(b, Arithmetic)
    x, other = (b, a) if left else (a, b)
    if hasattr(other, "tocoo"):
        return ops.matmul(a, b, dtype=dtype)
    if isinstance(x, Immediate):
        return products.matmul(x._view(), other, left=left, dtype=dtype)
    if x.ndim > 2:
        raise InvalidError(f"@ takes the transpose of a matrix or a vector, not of shape {x.shape[::-1]}")
    return products.matmul(x._stored, unmasked(other).T, left=not left, dtype=dtype).T


def _stored_product(a: Any, b: Any, dtype: Any) -> Any:
    from arraystore.ops import products
    from arraystore.ops.lazy import building

    if a.ndim == b.ndim == 2 and (a.sparse or b.sparse):
        return ops.matmul(a, b, dtype=dtype)
    if isinstance(b, Immediate) and a.ndim == len(b._view().shape) == 2:
        if isinstance(a, Immediate):
            return ops.matmul(a, b, dtype=dtype)
        if a._stored is b._view():
            return ops.gram(b, dtype=products.matmul_dtype(a.dtype, a.dtype, dtype))
    return Expression(building.matmul(node_of(a), node_of(b), dtype)).compute()
