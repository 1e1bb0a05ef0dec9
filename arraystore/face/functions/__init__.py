"""The NumPy functions that take stored arrays and expressions without loading them.

An entry of `FUNCTIONS` takes the arguments of NumPy's function. If it returns NotImplemented, the call is one
that the table lacks.
"""

from collections.abc import Callable
from typing import Any

from arraystore.face.functions import (
    counts,
    elementwise,
    items,
    joins,
    norms,
    picks,
    products,
    reductions,
    running,
    shapes,
    sorting,
    ufuncs,
)
from arraystore.face.functions.table import Table, unsupported

FUNCTIONS: Table = {
    **counts.FUNCTIONS,
    **elementwise.FUNCTIONS,
    **joins.FUNCTIONS,
    **norms.FUNCTIONS,
    **picks.FUNCTIONS,
    **products.FUNCTIONS,
    **reductions.FUNCTIONS,
    **running.FUNCTIONS,
    **shapes.FUNCTIONS,
    **sorting.FUNCTIONS,
}

__all__ = ["FUNCTIONS", "dispatch", "items", "reductions", "ufuncs"]


def dispatch(function: Callable[..., Any], arguments: tuple, options: dict[str, Any]) -> Any:
    own = FUNCTIONS.get(function)
    if own is not None and (result := own(*arguments, **options)) is not NotImplemented:
        return result
    return unsupported(function, arguments, options, is_listed=own is not None)
