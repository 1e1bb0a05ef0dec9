"""Builders of the nodes that regroup, join, repeat and pick cells. Sparse operands give sparse results.

Axes count from zero, and a filtered operand is counted first.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from arraystore.engine.graph.gathers import Gather, Positions
from arraystore.engine.graph.indices import replaced
from arraystore.engine.graph.nodes import WIDE_ROW_BYTES, Bound, Constant, Node, shared
from arraystore.engine.graph.shapes import Broadcast, Concatenate, Reshape
from arraystore.engine.graph.sparse_nodes import Entries, SparseApply, SparseConstant
from arraystore.engine.plan import compute, counted, shape_of
from arraystore.engine.wholes import whole
from arraystore.model.selection import MAX_LENGTH
from arraystore.model.values import Cells
from arraystore.ops.expressions import zeros
from arraystore.ops.expressions.builders import apply, cast, constant, numbered, view
from arraystore.read.indexing.keys import checked_indices
from arraystore.runtime.errors import InvalidError, UnsupportedError

_SHORT_ROW_BYTES = 1 << 16
_FEW_INDICES = 1 << 16  # lazy ones, which are worked out at once so that a bad one raises at once


def picked(node: Node, axis: int, picks: range | np.ndarray) -> Node:
    """The node at some valid indices along one axis."""
    if isinstance(picks, range) and picks == range(counted(node.shape[axis])):
        return node
    return view(node, [picks if a == axis else None for a in range(node.ndim)], range(node.ndim))


def expand_dims(node: Node, axes: Sequence[int]) -> Node:
    """`axes` are those of the result that are new."""
    own = iter(range(node.ndim))
    return view(
        node, [None] * node.ndim, [None if a in axes else next(own) for a in range(node.ndim + len(axes))]
    )


def squeeze(node: Node, axes: Sequence[int]) -> Node:
    """Without some axes of length 1."""
    every = range(node.ndim)
    return view(node, [range(1) if a in axes else None for a in every], [a for a in every if a not in axes])


def moveaxis(node: Node, sources: Sequence[int], first: int) -> Node:
    """With the axes `sources` side by side, from axis `first` on."""
    others = [a for a in range(node.ndim) if a not in sources]
    return view(node, [None] * node.ndim, [*others[:first], *sources, *others[first:]])


def full(shape: Sequence[int], value: ArrayLike, *, sparse: bool = False) -> Node:
    """`value`, broadcast. With `sparse`, zeros give a sparse node."""
    values, dims = np.asarray(value), tuple(shape)
    node = broadcast_to(constant(values), dims)
    if sparse and dims and _has_sparse_form(values.dtype) and not any(values.tobytes()):
        return SparseConstant(dims, Cells.none(len(dims), values.dtype))
    return node


def broadcast_to(node: Node, shape: Sequence[int]) -> Node:
    own, dims = shape_of(node), tuple(shape)
    if len(own) > len(dims) or any(n not in (1, m) for n, m in zip(own[::-1], dims[::-1], strict=False)):
        raise InvalidError(f"an array of shape {own} cannot be broadcast to shape {dims}")
    if own == dims:
        return node
    node = expand_dims(numbered(node), range(len(dims) - len(own)))
    if node.shape == dims:
        return node
    if node.sparse:
        picks = [None if n == m else np.zeros(m, np.int64) for n, m in zip(node.shape, dims, strict=True)]
        return view(node, picks, range(len(dims)))
    if node.streams and math.prod(own) * node.dtype.itemsize <= WIDE_ROW_BYTES:
        node = whole(node)  # so that the other operands of a pass decide its direction
    return shared((Broadcast, node, dims), lambda: Broadcast(node, dims))


def reshape(node: Node, shape: Sequence[int]) -> Node:
    """In row-major order. `shape` has the node's number of cells, and no -1."""
    dims = tuple(shape)
    while isinstance(node, Reshape) and node.shape != dims:
        (node,) = node.children
    if (own := shape_of(node)) == dims:
        return node
    if 0 in dims:
        return full(dims, np.zeros((), node.dtype), sparse=node.sparse)
    if not (old := [n for n in own if n != 1]):
        return view(node, [range(1)] * node.ndim, [None] * len(dims))
    node = squeeze(numbered(node), [a for a, n in enumerate(own) if n == 1])
    groups = list(_groups(old, [n for n in dims if n != 1]))
    # Merges come last, so that a reduction of other axes can move beneath them.
    for i in sorted(range(len(groups)), key=lambda i: len(groups[i][1]) == 1):
        axis, (before, after) = sum(len(now) for now, _ in groups[:i]), groups[i]
        if before != after:
            node, groups[i] = _regrouped(node, axis, axis + len(before), after), (after, after)
    return expand_dims(node, [a for a, n in enumerate(dims) if n == 1])


def _regrouped(node: Node, axis: int, end: int, dims: tuple[int, ...]) -> Node:
    if math.prod(dims) > MAX_LENGTH:
        raise UnsupportedError(f"reshape cannot number the cells of axes of lengths {dims} in 62 bits")
    return shared((Reshape, node, axis, end, dims), lambda: Reshape(node, axis, end, dims))


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Both shapes, cut into the shortest runs of axes that have as many cells in one as in the other."""
    while old:
        a = b = 1
        while excess := math.prod(old[:a]) - math.prod(new[:b]):
            a, b = a + (excess < 0), b + (excess > 0)
        yield tuple(old[:a]), tuple(new[:b])
        old, new = old[a:], new[b:]


def merged(node: Node, axis: int, end: int) -> Node:
    """With the axes from `axis` up to `end` as one."""
    shape = shape_of(node)
    return reshape(node, replaced(shape, axis, end, [math.prod(shape[axis:end])]))


def ravel(node: Node) -> Node:
    return node if node.ndim == 1 else merged(node, 0, node.ndim)


def concatenate(nodes: Sequence[Node], axis: int, dtype: np.dtype | None = None) -> Node:
    """The result is sparse if any of the nodes is."""
    shapes = [shape_of(node) for node in nodes]
    if other := next(
        (s for s in shapes if replaced(s, axis, axis + 1, shapes[0][axis:][:1]) != shapes[0]), None
    ):
        raise InvalidError(f"shapes {shapes[0]} and {other} must match except along axis {axis}")
    dtype = np.result_type(*{node.dtype: None for node in nodes}) if dtype is None else dtype
    sparse, parts = any(node.sparse for node in nodes), list[Node]()
    for node in [node for node, shape in zip(nodes, shapes, strict=True) if shape[axis]] or nodes[:1]:
        part = cast(numbered(node), dtype)
        part = entries(part) if sparse else part
        parts += part.children if isinstance(part, Concatenate) and part.axis == axis else [part]
    if len(parts) == 1:
        return parts[0]
    return shared((Concatenate, axis, *parts), lambda: zeros.untangled(Concatenate(parts, axis)))


def entries(node: Node) -> Node:
    """The same values as a sparse node."""
    if not _has_sparse_form(node.dtype):
        raise UnsupportedError(
            f"SciPy has no sparse arrays of {node.dtype}; use integers, float32 or float64"
        )
    return node if node.sparse else shared((Entries, node), lambda: Entries(node))


def _has_sparse_form(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" and dtype != np.float16


def _is_short(node: Node, axis: int, length: int) -> bool:
    """Whether every block has the whole axis, at that length. Listing its indices then costs the least."""
    row = node.row_bytes * length // max(counted(node.shape[axis]), 1)
    return node.lead not in (axis, None) and not (node.sparse or node.wide) and 0 < row <= _SHORT_ROW_BYTES


def repeat(node: Node, axis: int, count: int, *, whole_axis: bool = False) -> Node:
    """Each index of an axis `count` times in a row, or else the whole axis so many times."""
    new, n = axis + (not whole_axis), counted(node.shape[axis])
    if count > 1 and _is_short(node, axis, n * count):
        return picked(node, axis, (np.tile if whole_axis else np.repeat)(np.arange(n), count))
    shape = replaced(shape_of(node), new, new, [count])
    return node if count == 1 else merged(broadcast_to(expand_dims(node, [new]), shape), axis, axis + 2)


def roll(node: Node, axis: int, places: int) -> Node:
    every = range(counted(node.shape[axis]))
    cut = -places % max(len(every), 1)
    if cut and _is_short(node, axis, len(every)):
        return picked(node, axis, np.roll(every, -cut))
    return concatenate([picked(node, axis, part) for part in (every[cut:], every[:cut])], axis)


def pad(
    node: Node, axis: int, widths: Sequence[int], mode: str, values: Sequence[ArrayLike] = (0, 0)
) -> Node:
    """`np.pad` along one axis. `values` are the two of mode "constant"."""
    shape, sides = shape_of(node), []
    n = shape[axis]
    if mode != "constant" and _is_short(node, axis, n + sum(widths)):
        return picked(node, axis, np.pad(np.arange(n), tuple(widths), mode))  # type: ignore[call-overload]
    for side, width in enumerate(widths):
        dims = replaced(shape, axis, axis + 1, [width])
        if mode == "constant":
            sides.append(full(dims, np.asarray(values[side]).astype(node.dtype), sparse=node.sparse))
        elif mode == "edge" or n == 1:
            sides.append(broadcast_to(picked(node, axis, range(n)[-side:][:1]), dims))
        else:
            period = {"wrap": n, "symmetric": 2 * n, "reflect": 2 * n - 2}[mode]
            forth = picked(node, axis, range(n))
            back = picked(node, axis, range(n - 1, -1, -1)[mode == "reflect" :][: period - n])
            first = (n if side else -width) % period
            cycle = concatenate([forth, back], axis)
            cycles = repeat(cycle, axis, max(-(-(first + width) // period), 1), whole_axis=True)
            sides.append(picked(cycles, axis, range(first, first + width)))
    return concatenate([sides[0], node, sides[1]], axis)


def diagonal(node: Node, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    """`np.diagonal`, whose last axis is the diagonal."""
    shape, last = shape_of(node), node.ndim - 2
    rows, columns = shape[axis1], shape[axis2]
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    first = max(offset, -offset * columns) if count else 0
    cells = merged(moveaxis(node, [axis1, axis2], last), last, last + 2)
    return picked(cells, last, range(first, first + count * (columns + 1), columns + 1))


def triangle(node: Node, k: int, upper: bool) -> Node:
    """The last two axes with zeros below diagonal `k`, or else above it."""
    shape = shape_of(node)
    operands = [numbered(node), positions((shape[-2], 1)), positions(shape[-1:])]
    if not node.sparse:
        return apply(_triangle, operands, k=k, upper=upper)
    bound = Bound(_triangle, [None] * 3, range(3), {"k": k, "upper": upper})
    return SparseApply(bound, operands, shape, node.dtype, None, False)


def _triangle(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, k: int, upper: bool) -> np.ndarray:
    return np.where(columns >= rows + k if upper else columns <= rows + k, values, np.zeros((), values.dtype))


def positions(shape: tuple[int, ...]) -> Node:
    """Each cell's index along the first axis."""
    return shared((Positions, shape), lambda: Positions(shape))


def gather(node: Node, axis: int, indices: Sequence[Node]) -> Node:
    """`node[:, ..., i, j]`, with a node of integers for each axis from `axis` on. They broadcast together."""
    shape, end = shape_of(node), axis + len(indices)
    try:
        dims = np.broadcast_shapes(*map(shape_of, indices))
    except ValueError:
        listed = " ".join(str(shape_of(each)) for each in indices)
        raise IndexError(f"indexing arrays could not be broadcast together with shapes {listed}") from None
    result = replaced(shape, axis, end, dims)
    if 0 in dims:
        return full(result, np.zeros((), node.dtype), sparse=node.sparse)
    indices = [_settled(each, a, shape[a], node.sparse) for a, each in enumerate(indices, axis)]
    known = [each.values for each in indices if isinstance(each, Constant)]
    if len(known) == len(indices) == len(dims) and all(
        each.ndim == len(dims) and each.size == each.shape[a] for a, each in enumerate(known)
    ):  # as from `np.ix_`
        picks = [each.ravel().astype(np.int64) % shape[a] for a, each in enumerate(known, axis)]
        return view(node, replaced([None] * node.ndim, axis, end, picks), range(node.ndim))
    if len(known) == len(indices) and (node.sparse or len(known) == 1 or not dims):
        flat = np.ravel_multi_index(known, shape[axis:end], "wrap")
        return reshape(picked(merged(node, axis, end), axis, np.ravel(flat)), result)
    node, indices = numbered(node), [expand_dims(numbered(i), range(len(dims) - i.ndim)) for i in indices]
    return shared((Gather, node, axis, *indices), lambda: Gather(node, axis, indices, dims))


def _settled(indices: Node, axis: int, length: int, at_once: bool) -> Node:
    """Indices that are at hand or few are checked now."""
    indices = zeros.densified(indices) if indices.sparse else indices
    if not isinstance(indices, Constant):
        if not at_once and length and math.prod(shape_of(indices)) > _FEW_INDICES:
            return indices
        indices = constant(compute([indices])[0])
    assert isinstance(indices, Constant)
    if indices.values.size:
        checked_indices(np.array([indices.values.min(), indices.values.max()]), axis, length)
    return indices
