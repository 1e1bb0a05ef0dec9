"""NumPy's rules of broadcasting and dtypes, applied as nodes are made, so that mistakes raise at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from arraystore.engine.graph import constants
from arraystore.engine.graph.indices import Dim, Kept, span
from arraystore.engine.graph.nodes import (
    WIDE_ROW_BYTES,
    Apply,
    Bound,
    Constant,
    Input,
    Node,
    View,
    cast_values,
    digest,
    shared,
)
from arraystore.engine.graph.shapes import Concatenate, Reshape
from arraystore.engine.graph.sparse_nodes import CompressedRows, SparseConstant
from arraystore.engine.plan import counted, shape_of
from arraystore.engine.sources.entries import cells_of
from arraystore.engine.sources.of_nodes import direct
from arraystore.engine.wholes import whole
from arraystore.ops.dtypes import matmul_dtype
from arraystore.ops.expressions import zeros
from arraystore.ops.expressions.aggregates import Product, Reduction, untransposed
from arraystore.ops.expressions.factorized import Builders
from arraystore.ops.expressions.rewrites import rewritten
from arraystore.ops.reductions.calls import Axes, checked_axes
from arraystore.ops.reductions.named import reducer_of
from arraystore.ops.reductions.reducers import Extreme, Reducer, Sum
from arraystore.read.indexing.masks import unmasked
from arraystore.read.parts import Indices
from arraystore.read.sparse.results import check_dense
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.weak import WeakValues

_SMALL_BYTES = 1 << 20  # an operand of this size is copied without asking the budget
_FEW_RESULTS, _FEW_NODES = (
    1 << 17,
    32,
)  # of a reduction that moves beneath a view or a join, and is held there

_comparisons: WeakValues[int, Node] = WeakValues()  # by their ids


def constant(value: Any) -> Node:
    if hasattr(value, "tocoo"):
        if getattr(value, "format", None) == "csr" and value.ndim == 2 and value.has_canonical_format:
            return CompressedRows(value.shape, *map(constant, (value.indptr, value.indices, value.data)))
        return SparseConstant(value.shape, cells_of(value))
    values = unmasked(value)
    if values.dtype.kind == "O":  # pandas and xarray may hold numbers as objects
        values = np.array(values.tolist())
    if values.dtype.kind in "OSUT" or values.dtype.names:
        raise UnsupportedError(f"an expression takes numbers and arrays of numbers, not {value!r:.60}")
    if values.nbytes > _SMALL_BYTES:
        return constants.large(values)
    return shared((Constant, digest(values)), lambda: Constant(values.copy()))


def apply(function: Callable[..., np.ndarray], operands: Sequence[Any], **options: object) -> Node:
    """An element-wise function of nodes and scalars. Python's scalars stay as they are, and so stay weak."""
    places = [place for place, operand in enumerate(operands) if isinstance(operand, Node)]
    scalars = [None if isinstance(operand, Node) else operand for operand in operands]

    bound = Bound(function, scalars, places, options)

    def make() -> Node:
        children = [operands[place] for place in places]
        with np.errstate(all="ignore"):
            dtype = bound(*(np.ones(1, child.dtype) for child in children)).dtype
        if dtype.kind in "OSUT" or dtype.names:
            raise UnsupportedError(f"an expression cannot have dtype {dtype}; compute it first")
        shape = _broadcast([child.shape for child in children])
        if any(child.sparse for child in children):
            if dtype == np.float16 and function is not cast_values and "dtype" not in options:
                # NumPy's functions of bytes are float16, which SciPy lacks.
                wider = [cast(o, np.float32) if isinstance(o, Node) and o.sparse else o for o in operands]
                return apply(function, wider, **options)
            if _compares_whole_arrays(function, children):
                remedy = "compare with != or np.array_equal"
                dense = {child: zeros.densified(child, remedy) for child in children if child.sparse}
                node = apply(function, [dense.get(operand, operand) for operand in operands], **options)
                _comparisons[id(node)] = node
                return node
            if sparse := zeros.applied(bound, children, shape, dtype):
                return zeros.untangled(sparse)
            children, shape = list(map(zeros.with_zeros, children)), tuple(map(counted, shape))
        guide = _guide(children, shape)
        if guide is not None and guide.lead is not None:
            children = [_once(child, guide.lead - guide.ndim, guide) for child in children]
        total = not (function is np.power and dtype.kind in "iu" and 1 in places)  # negative powers raise
        return Apply(bound, children, shape, dtype, guide, total)

    names = tuple(each if isinstance(each, Node) else _name(each) for each in operands)
    return shared((Apply, function, names, tuple(sorted(options.items()))), make)


def _compares_whole_arrays(function: Callable[..., np.ndarray], children: Sequence[Node]) -> bool:
    """`X == Y` is dense, and so is its union with a mask. xarray would take a refusal of these as "not equal"."""
    if function is np.bitwise_or:
        return any(id(child) in _comparisons for child in children)
    return function is np.equal and len(children) == 2 and len({*map(shape_of, children)}) == 1


def _name(scalar: object) -> tuple:
    has_bits = isinstance(scalar, np.generic | float)
    return type(scalar), digest(np.asarray(scalar)) if has_bits else repr(scalar)


def _broadcast(shapes: list[tuple[Dim, ...]]) -> tuple[Dim, ...]:
    result: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        dims = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(dims) > 1 or any(isinstance(dim, Kept) for dim in result):
            dims = {dim for dim in map(counted, dims) if dim != 1}
        if len(dims) > 1:
            listed = " ".join(str(tuple(map(counted, shape))) for shape in shapes)
            raise InvalidError(f"operands could not be broadcast together with shapes {listed}")
        result.append(dims.pop() if dims else 1)
    return tuple(result)


def _guide(children: list[Node], shape: tuple[Dim, ...]) -> Node | None:
    """The operand whose rows the result follows: the filtered one, or else the largest that streams."""

    def rank(child: Node) -> tuple[bool, int]:
        dim = child.shape[child.lead or 0]
        filtered = isinstance(dim, Kept) and dim is shape[(child.lead or 0) - child.ndim]
        return filtered, math.prod(map(span, child.shape))

    return max((child for child in children if child.lead is not None), key=rank, default=None)


def _once(child: Node, axis: int, guide: Node) -> Node:
    """An operand that is the same for every row is worked out beforehand, not for each block."""
    same = child.ndim < -axis or child.shape[axis] == 1
    small = not child.filtered and (
        math.prod(map(span, child.shape)) * child.dtype.itemsize <= WIDE_ROW_BYTES
    )
    return whole(child) if child.streams and same and small and guide.shape[axis] != 1 else child


def cast(node: Node, dtype: DTypeLike) -> Node:
    dtype = np.dtype(dtype)
    if node.dtype.kind == "c" and dtype.kind not in "cb":
        np.empty(0, node.dtype).astype(dtype)  # NumPy's warning, once and in the caller's thread
        node = apply(np.real, [node])
    return node if dtype == node.dtype else apply(cast_values, [node], dtype=dtype)


def view(node: Node, picks: Sequence[Indices | None], axes: Sequence[int | None]) -> Node:
    if all(p is None for p in picks) and list(axes) == list(range(node.ndim)):
        return node
    if list(axes) == [1, 0] and all(p is None for p in picks) and (table := untransposed(node)):
        return table
    names = tuple(digest(p) if isinstance(p, np.ndarray) else p for p in picks)
    result = shared((View, node, names, tuple(axes)), lambda: View(node, picks, axes))
    if result.sparse and not result.ndim:  # one cell is a number
        return reduce(view(node, picks, [None]), reducer_of("max", node.dtype))
    return result


def transpose(node: Node, axes: Sequence[int] | None = None) -> Node:
    order = range(node.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, node.ndim)
    if len(order) != node.ndim:
        raise InvalidError(f"axes {axes} do not match an array of {node.ndim} dimensions")
    return view(node, [None] * node.ndim, order)


def reduce(node: Node, reducer: Reducer, axis: Axes = None, keepdims: bool = False) -> Node:
    every = range(node.ndim)
    axes = checked_axes(axis, node.ndim)
    if reducer.positional and any(isinstance(node.shape[a], Kept) for a in axes):
        node = numbered(node)
    result = shared(
        (Reduction, node, reducer.signature(), axes),
        lambda: _beneath(node, reducer, axes) or rewritten(Reduction(node, reducer, axes), BUILDERS),
    )
    if node.sparse:
        check_dense(
            shape_of(result), result.dtype, f"the {reducer.name}", "reduce more axes, or select a part first"
        )
    if not keepdims:
        return result
    kept = iter(every)
    return view(result, [None] * result.ndim, [None if a in axes else next(kept) for a in every])


def _beneath(node: Node, reducer: Reducer, axes: tuple[int, ...]) -> Node | None:
    """A reduction of a rearrangement, from reductions of what it rearranges. Those read pages in their own order."""
    if not axes or node.filtered or 0 in node.shape or not node.streams:
        return None
    if isinstance(node, Reshape):
        return _beneath_reshape(node, reducer, axes)
    kept = [axis for axis in range(node.ndim) if axis not in axes]
    results = math.prod(span(node.shape[axis]) for axis in kept)
    if reducer.positional or results > _FEW_RESULTS or not _rearranges_stored(node):
        return None
    if isinstance(node, Concatenate):
        return _beneath_join(node, reducer, axes)
    if not isinstance(node, View):
        return None
    (child,), own = node.children, [node.axes[axis] for axis in kept]
    if not all(axis in own or _is_each_once(p, child.shape[axis]) for axis, p in enumerate(node.picks)):
        return None
    left = [axis for axis in range(child.ndim) if axis in own]
    found = reduce(child, reducer, tuple(axis for axis in range(child.ndim) if axis not in own))
    return view(found, [node.picks[a] for a in left], [None if a is None else left.index(a) for a in own])


def _is_each_once(picks: Indices | None, dim: Dim) -> bool:
    return picks is None or (isinstance(picks, range) and len(picks) == span(dim))


def _rearranges_stored(node: Node) -> bool:
    """Whether it has as many cells as the few stored arrays behind it, and is not deeply nested."""
    nodes = [node]
    for each in nodes:
        if isinstance(each, View):
            pairs = zip(each.picks, each.children[0].shape, strict=True)
            if any(p is not None and len(p) < span(n) for p, n in pairs):
                return False
        if len(nodes) > _FEW_NODES:
            return False
        if isinstance(each, View | Reshape | Concatenate):
            nodes += each.children
        elif each.streams and not (isinstance(each, Input) or direct(each)):
            return False
    return True


def _beneath_reshape(node: Reshape, reducer: Reducer, axes: tuple[int, ...]) -> Node | None:
    """If the regrouped axes are all reduced, or all kept."""
    first, new, old = node.axis, len(node.dims), len(node.child_dims)
    before, after = [a for a in axes if a < first], [a + old - new for a in axes if a >= first + new]
    if (inside := len(axes) - len(before) - len(after)) == new:
        return reduce(node.children[0], reducer, (*before, *range(first, first + old), *after))
    if inside:
        return None
    first -= len(before)
    return Reshape(reduce(node.children[0], reducer, (*before, *after)), first, first + old, node.dims)


def _beneath_join(node: Concatenate, reducer: Reducer, axes: tuple[int, ...]) -> Node | None:
    if node.axis not in axes:
        parts = [reduce(child, reducer, axes) for child in node.children]
        return Concatenate(parts, node.axis - sum(axis < node.axis for axis in axes))
    if type(reducer) is Extreme and reducer.name in ("min", "max"):
        own: Reducer = reducer
        merge = reducer.better
    elif type(reducer) is Sum and reducer.dtype.kind in "iufc" and np.can_cast(node.dtype, reducer.dtype):
        own, merge = Sum("sum", reducer.wide), np.add
    else:
        return None
    total, *others = (reduce(child, own, axes) for child in node.children)
    for other in others:
        total = apply(merge, [total, other])
    if reducer.name == "mean":
        total = apply(np.divide, [total, float(math.prod(span(node.shape[axis]) for axis in axes))])
    return cast(total, reducer.dtype)


def matmul(left: Node, right: Node, dtype: DTypeLike | None = None) -> Node:
    """Of vectors and matrices. `contractions.matmul` takes any ranks."""
    inner = left.shape[-1]
    if inner is not right.shape[0] and (inner := counted(inner)) != counted(right.shape[0]):
        raise InvalidError(f"shapes {shape_of(left)} and {shape_of(right)} do not line up for @")
    own = matmul_dtype(left.dtype, right.dtype, dtype)
    thin = [each for each in (left, right) if zeros.has_entries(each)]
    is_gram = len(thin) == 2 and (untransposed(left) is right or untransposed(right) is left)
    if thin:
        check_dense(shape_of(left)[:-1] + shape_of(right)[1:], own, "the product", "use ops.matmul with out=")
        left, right = (left, right) if is_gram else zeros.factors(left, right)
    # Unless both run along the shared axis, every block of one needs the whole of the other.
    elif left.lead is not None and (left.lead, right.lead) != (left.ndim - 1, 0):
        if left.lead == left.ndim - 1 and right.lead == 1:
            left = whole(numbered(left))
        elif right.lead is not None:
            right = whole(numbered(right))
    return shared((Product, left, right, own), lambda: rewritten(Product(left, right, inner, own), BUILDERS))


def numbered(node: Node) -> Node:
    """The same values, with rows that a lazy mask keeps numbered from zero."""
    return view(node, list(map(range, shape_of(node))), range(node.ndim)) if node.filtered else node


BUILDERS = Builders(matmul, apply, view)
