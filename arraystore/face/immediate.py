"""The arithmetic of a stored array that is computed at once: reductions and products."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore import ops
from arraystore.face.expression import Arithmetic, Expression, MakeReducer
from arraystore.face.methods import Axes
from arraystore.read.indexing.masks import unmasked
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Progress


class Immediate(Arithmetic):
    def _view(self) -> Snapshot:
        raise NotImplementedError

    @property
    def T(self) -> "Transposed":
        """The transpose, as an expression. Products such as `x.T @ u` are computed at once."""
        return Transposed(self)

    def matvec(self, v: ArrayLike) -> np.ndarray:
        """`x @ v`. With its three companions, this lets `scipy.sparse.linalg` take the array as an operator."""
        import arraystore.ops.eager as eager

        return np.asarray(eager.product(self._matrix(), v, False, None))

    def rmatvec(self, u: ArrayLike) -> np.ndarray:
        """The conjugate transpose of the array, times `u`."""
        import arraystore.ops.eager as eager

        x, vectors = self._matrix(), unmasked(u).T
        if x.dtype.kind == "c":
            return np.asarray(eager.product(x, vectors.conj(), True, None)).conj().T
        return np.asarray(eager.product(x, vectors, True, None)).T

    matmat = matvec
    rmatmat = rmatvec

    def __matmul__(self, other: object) -> Any:
        import arraystore.ops.eager as eager

        if type(other) is np.ndarray and other.ndim <= 2:
            return eager.product(self._view(), other, False, None)
        return _product(self, other)

    def __rmatmul__(self, other: object) -> Any:
        return _product(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and options.keys() <= {"dtype"}:
            return _product(*inputs, **options)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def _reduce(
        self,
        name: str,
        axis: Axes,
        dtype: DTypeLike | None,
        keepdims: bool,
        progress: Progress | None,
        ddof: float,
    ) -> Any:
        import arraystore.ops.eager as eager

        return eager.named_reduction(self._view(), name, dtype, ddof, axis, keepdims, progress)

    def _reduced(self, make: MakeReducer, axis: Axes, keepdims: bool) -> Any:
        import arraystore.ops.eager as eager

        return eager.reduction(self._view(), make, axis, keepdims)

    def _matrix(self) -> Snapshot:
        x = self._view()
        if len(x.shape) != 2:
            raise InvalidError(f"a linear operator is a matrix, not an array of shape {x.shape}")
        return x


class Transposed(Expression):
    """`x.T` for a stored array. It is an expression, except that its products do not wait."""

    def __init__(self, array: Immediate) -> None:
        super().__init__(array.lazy().transpose()._node)
        self._array, self._stored = array, array._view()

    @property
    def T(self) -> Immediate:
        return self._array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and options.keys() <= {"dtype"}:
            return _product(*inputs, **options)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)


def _product(a: Any, b: Any, dtype: DTypeLike | None = None) -> Any:
    """`a @ b`, where at least one is a stored array or its transpose. It is lazy only if the other is."""
    import arraystore.ops.eager as eager

    # A stored array of any rank has kernels for a vector or matrix in memory.
    is_stacked = any(np.ndim(each) > 2 and not isinstance(each, Immediate) for each in (a, b))
    if is_stacked or Expression in (type(a), type(b)):
        return Arithmetic._functions().products.matmul(a, b, dtype)
    if isinstance(a, Arithmetic) and isinstance(b, Arithmetic):
        left, right = a.lazy(), b.lazy()
        are_stored = isinstance(a, Immediate) and isinstance(b, Immediate)
        if left.ndim == right.ndim == 2 and (left.sparse or right.sparse or are_stored):
            return ops.matmul(a, b, dtype=dtype)
        return Arithmetic._functions().products.matmul(a, b, dtype)
    is_left = isinstance(b, Arithmetic)
    x, other = (b, a) if is_left else (a, b)
    if hasattr(other, "tocoo"):
        return (
            ops.matmul(a, b, dtype=dtype)
            if x.ndim <= 2
            else Arithmetic._functions().products.matmul(a, b, dtype)
        )
    if isinstance(x, Immediate):
        return eager.product(x._view(), other, is_left, dtype)
    return eager.product(x._stored, unmasked(other).T, not is_left, dtype).T
