"""Products.

NumPy judges the arguments and names the dtype, on stand-ins of one cell. Each entry then only labels the axes.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from arraystore import ops
from arraystore.engine.graph.nodes import Constant, Node
from arraystore.engine.plan import shape_of
from arraystore.face.expression import Expression, node_of
from arraystore.face.functions.table import Operand, Table, into
from arraystore.ops.dtypes import matmul_dtype
from arraystore.ops.expressions import builders, contractions, shapes
from arraystore.ops.expressions.contractions import AtOnce, Labelled, contract
from arraystore.runtime.errors import InvalidError, UnsupportedError


def _sample(
    function: Callable[..., Any], nodes: Iterable[Node], *more: object, **options: object
) -> np.dtype:
    return np.asarray(function(*(np.zeros((1,) * x.ndim, x.dtype) for x in nodes), *more, **options)).dtype


def _result(operands: Iterable[object], build: Callable[[AtOnce | None], Node], *, sums: bool = True) -> Any:
    """Computed at once if it takes sums, and no operand is an expression."""
    if not sums or Expression in map(type, operands):
        return Expression(build(None))
    return Expression(build(_at_once)).compute()


def _at_once(left: Node, right: Node, dtype: np.dtype) -> Node:
    product = ops.matmul(Expression(left), Expression(right), dtype=dtype)
    return Constant(product) if isinstance(product, np.ndarray) else builders.constant(product)


def _conjugated(node: Node) -> Node:
    return builders.apply(np.conjugate, [node]) if node.dtype.kind == "c" else node


def _paired(
    operands: Sequence[object], nodes: Sequence[Node], axes: Sequence[Sequence[int]], dtype: np.dtype
) -> Any:
    """The sum over pairs of axes, as in `tensordot`."""
    labelled, out = [], []
    for side, (node, given) in enumerate(zip(nodes, axes, strict=True)):
        own = normalize_axis_tuple(given, node.ndim)
        labelled.append(Labelled(node, [own.index(a) if a in own else (side, a) for a in range(node.ndim)]))
        out += [(side, a) for a in range(node.ndim) if a not in own]
    return _result(operands, partial(contract, labelled, out, dtype, ()), sums=bool(len(axes[0])))


def _tensordot(a: Operand, b: Operand, axes: Any = 2) -> Any:
    dtype = _sample(np.tensordot, nodes := [node_of(a), node_of(b)], axes)
    pairs = list(axes) if np.iterable(axes) else [range(-axes, 0), range(axes)]
    return _paired((a, b), nodes, [np.ravel(each).tolist() for each in pairs], dtype)


def _dot(a: Any, b: Any, out: np.ndarray | None = None) -> Any:
    if out is not None:
        return into(out, _dot(a, b))
    if {np.ndim(a), np.ndim(b)} <= {1, 2}:
        return a @ b
    nodes = [node_of(a), node_of(b)]
    axes = [[-1], [-min(nodes[1].ndim, 2)]] if nodes[0].ndim and nodes[1].ndim else [[], []]
    return _paired((a, b), nodes, axes, _sample(np.dot, nodes))


def _inner(a: Operand, b: Operand, /) -> Any:
    nodes = [node_of(a), node_of(b)]
    return _paired((a, b), nodes, [[-1] * all(x.ndim for x in nodes)] * 2, _sample(np.inner, nodes))


def _outer(a: Operand, b: Operand, out: np.ndarray | None = None) -> Any:
    nodes = [shapes.ravel(node_of(each)) for each in (a, b)]
    return into(out, _paired((a, b), nodes, [[], []], _sample(np.outer, nodes)))


def _vdot(a: Operand, b: Operand, /) -> Any:
    nodes = [_conjugated(node_of(a)), node_of(b)]
    if shape_of(nodes[0]) != shape_of(nodes[1]) or not nodes[0].ndim:
        nodes = list(map(shapes.ravel, nodes))
    return _paired((a, b), nodes, [range(nodes[0].ndim)] * 2, _sample(np.vdot, nodes))


def _stacked(ufunc: np.ufunc, first: str, second: str, a: Operand, b: Operand, /, **options: Any) -> Any:
    """A generalized ufunc whose operands' last axes have those labels."""
    if unknown := options.keys() - {"axis", "dtype", "keepdims"}:
        raise UnsupportedError(
            f"{ufunc.__name__} of a stored array or an expression takes no {min(unknown)}="
        )
    dtype = _sample(ufunc, nodes := [node_of(a), node_of(b)], **options)
    if options.get("dtype") is not None:
        nodes = [_as(node, dtype) for node in nodes]
    axis = options.get("axis", -1)
    left, right = (shapes.moveaxis(x, normalize_axis_tuple(axis, x.ndim), x.ndim - 1) for x in nodes)

    def build(at_once: AtOnce | None) -> Node:
        node = contractions.stacked(
            _conjugated(left) if first == "j" else left, first, right, second, dtype, at_once
        )
        return (
            shapes.expand_dims(node, normalize_axis_tuple(axis, node.ndim + 1))
            if options.get("keepdims")
            else node
        )

    return _result((a, b), build)


def _as(node: Node, dtype: np.dtype) -> Node:
    """Sums are taken in the result's dtype anyway, so only a cast that may change values is made."""
    return node if np.can_cast(node.dtype, dtype) else builders.cast(node, dtype)


def matmul(a: Operand, b: Operand, /, dtype: DTypeLike | None = None) -> Any:
    """As for a stored array, small dtypes widen with matrices and vectors, or with one of those in memory."""
    nodes = left, right = node_of(a), node_of(b)
    widens = max(x.ndim for x in nodes) <= 2 or any(isinstance(x, Constant) and x.ndim <= 2 for x in nodes)
    own = (
        matmul_dtype(left.dtype, right.dtype, dtype)
        if widens or dtype is not None
        else _sample(np.matmul, nodes)
    )
    return _result((a, b), partial(contractions.matmul, left, right, own))


def _einsum(*arguments: Any, out: np.ndarray | None = None, optimize: Any = False, **options: Any) -> Any:
    if options.get("order", "K") not in "KC":
        return NotImplemented
    is_text = isinstance(arguments[0], str)
    places = range(1, len(arguments)) if is_text else range(0, len(arguments) - 1, 2)
    nodes = {place: node_of(arguments[place]) for place in places}

    def on_stand_ins(
        function: Callable[..., Any], shape: Callable[[Node], tuple[int, ...]], **given: Any
    ) -> Any:
        own = {place: np.broadcast_to(np.zeros((), x.dtype), shape(x)) for place, x in nodes.items()}
        return function(*(own.get(place, each) for place, each in enumerate(arguments)), **given)

    dtype = np.asarray(on_stand_ins(np.einsum, lambda x: (1,) * x.ndim, **options)).dtype
    terms, wanted = _subscripts(arguments)
    labelled = [
        Labelled(_as(x, dtype), _expanded(term, x.ndim))
        for x, term in zip(nodes.values(), terms, strict=True)
    ]
    every = [label for each in labelled for label in each.labels]
    stack = sorted({label for label in every if isinstance(label, tuple)})
    if wanted is None:
        wanted = [..., *sorted(label for label in every if label not in stack and every.count(label) == 1)]  # type: ignore[type-var]
    result = [each for label in wanted for each in (stack if label is ... else [label])]
    if optimize is not False:
        labelled = _in_order(labelled, on_stand_ins(np.einsum_path, shape_of, optimize=optimize)[0][1:])
    build = partial(contract, labelled, result, dtype, every)
    return into(
        out, _result([arguments[place] for place in places], build, sums=len(set(every)) > len(result))
    )


def _subscripts(arguments: Sequence[Any]) -> tuple[list[list[Any]], list[Any] | None]:
    """Each operand's labels, and the result's if they are given, from text or from lists beside the operands."""
    if not isinstance(arguments[0], str):
        lists = [
            [each if each is ... else operator.index(each) for each in own]
            for own in (*arguments[1::2], *arguments[-1:][: len(arguments) % 2])
        ]
        return lists[: len(arguments) // 2], lists[-1] if len(arguments) % 2 else None
    inputs, arrow, output = arguments[0].replace(" ", "").replace("...", ".").partition("->")
    *terms, wanted = (
        [... if each == "." else each for each in term] for term in (*inputs.split(","), output)
    )
    return terms, wanted if arrow else None


def _expanded(term: Sequence[Hashable], ndim: int) -> list[Hashable]:
    """The axes of an ellipsis are labelled by their places from its end."""
    spare = [(place,) for place in range(len(term) - 1 - ndim, 0)]
    return [each for label in term for each in (spare if label is ... else [label])]


def _in_order(operands: Sequence[Labelled], path: Iterable[Sequence[int]]) -> list[Labelled]:
    """In the order in which a path of `np.einsum_path` first multiplies them."""
    groups = [[each] for each in operands]
    for step in path:
        taken = sorted((groups[place] for place in step), key=len, reverse=True)
        groups = [group for place, group in enumerate(groups) if place not in step]
        groups.append([each for group in taken for each in group])
    return [each for group in groups for each in group]


def _linalg_outer(x1: Any, x2: Any, /) -> Any:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise InvalidError(f"linalg.outer takes two vectors, not {np.ndim(x1)} and {np.ndim(x2)} axes")
    return _outer(x1, x2)


# The last two came with NumPy 2.2.
_STACKED = {"vecdot": ("j", "j"), "matvec": ("ij", "j"), "vecmat": ("j", "jk")}

FUNCTIONS: Table = {
    **{
        getattr(np, n): partial(_stacked, getattr(np, n), *own)
        for n, own in _STACKED.items()
        if hasattr(np, n)
    },
    np.dot: _dot,
    np.einsum: _einsum,
    np.inner: _inner,
    np.linalg.matmul: lambda x1, x2, /: np.matmul(x1, x2),
    np.linalg.outer: _linalg_outer,
    np.linalg.tensordot: lambda x1, x2, /, *, axes=2: _tensordot(x1, x2, axes),
    np.linalg.vecdot: lambda x1, x2, /, *, axis=-1: _stacked(np.vecdot, "j", "j", x1, x2, axis=axis),
    np.matmul: matmul,
    np.outer: _outer,
    np.tensordot: _tensordot,
    np.vdot: _vdot,
}
