"""NumPy's rules of broadcasting and dtypes, applied as nodes are made, so that mistakes raise at once."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from arraystore.ops import products
from arraystore.ops.lazy import constants, zeros
from arraystore.ops.lazy.entries import CompressedRows, SparseConstant
from arraystore.ops.lazy.folds import Product, Reduction
from arraystore.ops.lazy.indices import Dim, Kept, span
from arraystore.ops.lazy.nodes import WIDE_ROW_BYTES, Apply, Constant, Node, View, shared
from arraystore.ops.lazy.running import as_fold, counted
from arraystore.read.indexing.masks import unmasked
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.weak import WeakValues

_SMALL_BYTES = 1 << 20  # an operand of this size is copied without asking the budget

_comparisons: WeakValues[int, Node] = WeakValues()  # by their ids


def digest(values: np.ndarray) -> Hashable:
    return values.shape, values.dtype, hashlib.blake2b(values.tobytes()).digest()


def constant(value: Any) -> Node:
    if hasattr(value, "tocoo"):
        if getattr(value, "format", None) == "csr" and value.ndim == 2 and value.has_canonical_format:
            return CompressedRows(value.shape, *map(constant, (value.indptr, value.indices, value.data)))
        return SparseConstant(value)
    values = unmasked(value)
    if values.dtype.kind == "O":  # pandas and xarray may hold numbers as objects
        values = np.array(values.tolist())
    if values.dtype.kind in "OSUT" or values.dtype.names:
        raise UnsupportedError(f"an expression takes numbers and arrays of numbers, not {value!r:.60}")
    if values.nbytes > _SMALL_BYTES:
        return constants.large(values)
    return shared((Constant, digest(values)), lambda: Constant(values.copy()))


def apply(function: Callable[..., Any], operands: Sequence[Any], **options: Any) -> Node:
    """An element-wise function of nodes and scalars. Python's scalars stay as they are, and so stay weak."""
    places = [place for place, operand in enumerate(operands) if isinstance(operand, Node)]
    scalars = [None if isinstance(operand, Node) else operand for operand in operands]

    def bound(*blocks: np.ndarray) -> Any:
        arguments = list(scalars)
        for place, block in zip(places, blocks, strict=True):
            arguments[place] = block
        return function(*arguments, **options)

    def make() -> Node:
        children = [operands[place] for place in places]
        with np.errstate(all="ignore"):
            dtype = bound(*(np.ones(1, child.dtype) for child in children)).dtype
        if dtype.kind in "OSUT" or dtype.names:
            raise UnsupportedError(f"an expression cannot have dtype {dtype}; compute it first")
        shape = _broadcast([child.shape for child in children])
        if any(child.sparse for child in children):
            if dtype == np.float16 and function is not _cast and "dtype" not in options:
                # NumPy's functions of bytes are float16, which SciPy lacks.
                wider = [cast(o, np.float32) if isinstance(o, Node) and o.sparse else o for o in operands]
                return apply(function, wider, **options)
            if _compares_whole_arrays(function, children):
                remedy = "compare with != or np.array_equal"
                dense = {child: zeros.densified(child, remedy) for child in children if child.sparse}
                node = apply(function, [dense.get(operand, operand) for operand in operands], **options)
                _comparisons[id(node)] = node
                return node
            return zeros.applied(function, bound, places, children, shape, dtype)
        guide = _guide(children, shape)
        if guide is not None and guide.lead is not None:
            children = [_once(child, guide.lead - guide.ndim, guide) for child in children]
        total = not (function is np.power and dtype.kind in "iu" and 1 in places)  # negative powers raise
        return Apply(bound, children, shape, dtype, guide, total)

    names = tuple(each if isinstance(each, Node) else _name(each) for each in operands)
    return shared((Apply, function, names, tuple(sorted(options.items()))), make)


def _compares_whole_arrays(function: Callable[..., Any], children: Sequence[Node]) -> bool:
    """`X == Y` is dense, and so is its union with a mask. xarray would take a refusal of these as "not equal"."""
    if function is np.bitwise_or:
        return any(id(child) in _comparisons for child in children)
    return function is np.equal and len(children) == 2 and len({*map(zeros.shape_of, children)}) == 1


def _name(scalar: Any) -> tuple:
    return type(scalar), digest(np.asarray(scalar)) if isinstance(scalar, np.generic | float) else repr(
        scalar
    )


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
    small = not any(isinstance(dim, Kept) for dim in child.shape) and (
        math.prod(map(span, child.shape)) * child.dtype.itemsize <= WIDE_ROW_BYTES
    )
    return as_fold(child) if child.streams and same and small and guide.shape[axis] != 1 else child


def cast(node: Node, dtype: Any) -> Node:
    dtype = np.dtype(dtype)
    if node.dtype.kind == "c" and dtype.kind not in "cb":
        np.empty(0, node.dtype).astype(dtype)  # NumPy's warning, once and in the caller's thread
        node = apply(np.real, [node])
    return node if dtype == node.dtype else apply(_cast, [node], dtype=dtype)


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values.astype(dtype)


def view(node: Node, picks: Sequence[Any], axes: Sequence[int | None]) -> Node:
    if all(p is None for p in picks) and list(axes) == list(range(node.ndim)):
        return node
    names = tuple(digest(p) if isinstance(p, np.ndarray) else p for p in picks)
    result = shared((View, node, names, tuple(axes)), lambda: View(node, picks, axes))
    if result.sparse and not result.ndim:  # one cell is a number
        return zeros.reduced(view(node, picks, [None]), "max", (0,), None, 0)
    return result


def transpose(node: Node, axes: Any = None) -> Node:
    order = range(node.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, node.ndim)
    if len(order) != node.ndim:
        raise InvalidError(f"axes {axes} do not match an array of {node.ndim} dimensions")
    return view(node, [None] * node.ndim, order)


def reduce(node: Node, kind: str, axis: Any, dtype: Any, keepdims: bool, ddof: float = 0) -> Node:
    every = range(node.ndim)
    axes = tuple(sorted(every if axis is None else normalize_axis_tuple(axis, node.ndim)))
    dtype = None if dtype is None else np.dtype(dtype)
    key = Reduction, node, kind, axes, str(dtype), ddof
    if node.sparse and kind in ("any", "all"):
        node = cast(node, bool)
    make = zeros.reduced if node.sparse else Reduction
    result = shared(key, lambda: make(node, kind, axes, dtype, ddof))
    if not keepdims:
        return result
    kept = iter(every)
    return view(result, [None] * result.ndim, [None if a in axes else next(kept) for a in every])


def matmul(left: Node, right: Node, dtype: Any = None) -> Node:
    if not {left.ndim, right.ndim} <= {1, 2}:
        raise InvalidError(
            f"@ in an expression takes vectors and matrices, not {left.ndim} and {right.ndim} axes"
        )
    inner = left.shape[-1]
    if inner is not right.shape[0] and (inner := counted(inner)) != counted(right.shape[0]):
        shapes = [tuple(map(counted, node.shape)) for node in (left, right)]
        raise InvalidError(f"shapes {shapes[0]} and {shapes[1]} do not line up for @")
    dtype = products.matmul_dtype(left.dtype, right.dtype, dtype)
    if left.sparse or right.sparse:
        return shared((Product, left, right, dtype), lambda: zeros.product(left, right, dtype))
    # Unless both run along the shared axis, every block of one needs the whole of the other.
    if left.lead is not None and (left.lead, right.lead) != (left.ndim - 1, 0):
        if left.lead == left.ndim - 1 and right.lead == 1:
            left = _whole(left)
        elif right.lead is not None:
            right = _whole(right)
    return shared((Product, left, right, dtype), lambda: Product(left, right, inner, dtype))


def _whole(node: Node) -> Node:
    if any(isinstance(dim, Kept) for dim in node.shape):
        node = view(node, [range(counted(dim)) for dim in node.shape], range(node.ndim))
    return as_fold(node)
