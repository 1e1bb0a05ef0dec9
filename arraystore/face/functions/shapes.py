"""Functions that move, join and repeat cells."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.face.expression import Arithmetic, Expression
from arraystore.face.functions.table import Operand, Table
from arraystore.ops.expressions import builders
from arraystore.runtime import allowances


def _loading(function: Callable[..., np.ndarray], a: Operand, *args: object, **options: object) -> Any:
    """NumPy's code would call a stored array's lazy `transpose`, but these functions give its values."""
    return NotImplemented if isinstance(a, Expression) else function(np.asarray(a), *args, **options)


def _full_like(
    a: Arithmetic, fill_value: ArrayLike, dtype: DTypeLike | None = None, *more: object, **options: object
) -> Any:
    """An expression, where NumPy could not load `a`. xarray asks for one when it compares integers."""
    like = a.lazy()
    loadable = like.nbytes <= allowances.INDIVISIBLE() and not (isinstance(a, Expression) and a.sparse)
    if more or options or loadable:
        return NotImplemented
    values = np.broadcast_to(np.array(fill_value, like.dtype if dtype is None else dtype), like.shape)
    return Expression(builders.constant(values))


FUNCTIONS: Table = {
    **{function: partial(_loading, function) for function in (np.transpose, np.moveaxis, np.rollaxis)},
    np.full_like: _full_like,
}
