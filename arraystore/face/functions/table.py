"""What the entries of the table have in common, and what becomes of other calls."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from arraystore.engine.graph.nodes import Node
from arraystore.face.expression import Arithmetic, Expression, check_loadable, node_of, refuse_out
from arraystore.ops.expressions import builders, zeros
from arraystore.read.indexing.masks import unmasked
from arraystore.runtime import allowances
from arraystore.runtime.errors import BudgetError, InvalidError, UnsupportedError
from arraystore.runtime.limits import format_bytes

Operand = Arithmetic | ArrayLike
Table = dict[Callable[..., Any], Callable[..., Any]]


def lazy(value: object) -> Expression:
    """Any operand as an expression."""
    return Expression(node_of(value))


def dense_node(x: Expression) -> Node:
    """A node that gives blocks, and whose lengths are known."""
    return builders.numbered(zeros.with_zeros(node_of(x)))


def into(out: Any, result: Any) -> Any:
    """The result or, given `out`, that with the result's values."""
    if out is None:
        return result
    if np.shape(out) != np.shape(result):
        raise InvalidError(f"out= has shape {np.shape(out)}, but the result has {np.shape(result)}")
    if isinstance(out, Arithmetic):
        out._overwrite(result)
    elif isinstance(out, np.ndarray):
        out[...] = result.toarray() if isinstance(result, Arithmetic) else result
    else:
        refuse_out(out)
    return out


def numpys_own(*functions: Any) -> Table:
    """For functions whose code in NumPy only calls an array's methods."""
    return {function: function._implementation for function in functions}


_IN_PLACE = (np.copyto, np.fill_diagonal, np.place, np.put, np.putmask)


def unsupported(function: Any, arguments: tuple, options: dict[str, Any], *, is_listed: bool) -> Any:
    """NumPy's own code loads its operands, so it runs only if they fit the budget together."""
    if function in _IN_PLACE and arguments and isinstance(arguments[0], Arithmetic):
        raise UnsupportedError(
            f"np.{function.__name__} cannot write to a stored array; write x[key] = values"
        )
    nbytes = sum(each.nbytes for each in _stored([arguments, list(options.values())]))
    if nbytes > allowances.INDIVISIBLE():
        name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
        raise BudgetError(
            f"{name}{' with these arguments' * is_listed} is not supported beyond the memory budget: it would load "
            f"{format_bytes(nbytes)}, more than the memory budget of {format_bytes(allowances.INDIVISIBLE())}; "
            "call it on a slice, or on x[...] or an expression's .compute() to load it anyway"
        )
    if hasattr(
        Arithmetic, function.__name__
    ):  # NumPy's code would call the method, and that the function again
        arguments = tuple(each.toarray() if isinstance(each, Arithmetic) else each for each in arguments)
        options = {
            key: each.toarray() if isinstance(each, Arithmetic) and key != "out" else each
            for key, each in options.items()
        }
    return function._implementation(*arguments, **options)


def _stored(values: list | tuple) -> Iterator[Arithmetic]:
    for value in values:
        if isinstance(value, Arithmetic):
            yield value
        elif isinstance(value, list | tuple):
            yield from _stored(value)


def in_memory(value: Operand) -> np.ndarray:
    """A small argument, such as the edges of bins, which may be stored."""
    if not isinstance(value, Arithmetic):
        return unmasked(value)
    check_loadable(value.nbytes, "call .compute()")
    return value.toarray()
