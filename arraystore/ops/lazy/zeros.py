"""The nodes of expressions with sparse operands, and the rule that their zeros stay zero."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from arraystore.model.values import Cells
from arraystore.ops import products, reductions
from arraystore.ops.lazy import running
from arraystore.ops.lazy.constants import check_unchanged
from arraystore.ops.lazy.entries import Gathered, Held, SparseApply, feed_of, values_at, whole_values
from arraystore.ops.lazy.folds import Reduction
from arraystore.ops.lazy.indices import Dim
from arraystore.ops.lazy.nodes import Constant, Node, Source, View, shared
from arraystore.ops.sparse import blocks, feeds
from arraystore.ops.sparse.aligning import combined
from arraystore.ops.sparse.viewing import viewed
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.progress import Progress


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(map(running.counted, node.shape))


def applied(
    function: Callable[..., Any],
    bound: Callable[..., Any],
    places: Sequence[int],
    children: Sequence[Node],
    dims: tuple[Dim, ...],
    dtype: np.dtype,
) -> Node:
    """`bound` is `function` with its scalars in place. `children` are its other operands, which stood at `places`."""
    name, shape = getattr(function, "__name__", "this function"), tuple(map(running.counted, dims))
    if dtype.kind not in "biufc" or dtype == np.float16:
        raise UnsupportedError(f"SciPy has no sparse arrays of {dtype}; use integers, float32 or float64")
    if not any(child.sparse and child.shape == shape for child in children):
        raise UnsupportedError(
            f"{name} would repeat a sparse operand to fill shape {shape}; "
            "compute that operand and pass its .toarray()"
        )
    children = [child if child.sparse and child.shape == shape else _operand(child) for child in children]
    node = SparseApply(bound, children, shape, dtype, None, False)
    if function is np.multiply or (function is np.divide and list(places[:1]) == [0] and _scales(children)):
        return node
    dense = [child for child in children if not child.sparse]

    def keeps_zeros(values: Callable[[Node], np.ndarray]) -> bool:
        given = [np.zeros(1, child.dtype) if child.sparse else values(child) for child in children]
        with np.errstate(all="ignore"):
            return not np.asarray(bound(*given)).astype(bool).any()

    def check(held: Held) -> None:
        if not keeps_zeros(lambda child: whole_values(child, held)):
            _refuse(name)

    sizes = [math.prod(shape_of(child)) for child in dense]
    if dense and math.prod(np.broadcast_shapes(*map(shape_of, dense))) > max(sizes):
        _refuse(name)  # finding out would take a pass over every cell
    if all(isinstance(child, Constant) for child in dense):
        check({})
        return node
    # The operands' values come later. What fails for either sign is refused now.
    if not any(keeps_zeros(lambda c, s=s: np.full(1, s).astype(c.dtype)) for s in (1, -1)):  # type: ignore[misc]
        _refuse(name)
    children = [running.as_fold(c) if isinstance(c, Source) and not c.sparse else c for c in children]
    node = SparseApply(bound, children, shape, dtype, None, False)
    node.check = check
    return node


def _scales(children: Sequence[Node]) -> bool:
    """Whether a quotient has a sparse numerator and a dense denominator."""
    return not any(child.sparse for child in children[1:])


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} is not zero where the sparse operand is, so it would make the array dense. Use a form that "
        "keeps zeros, such as np.log1p(X) for np.log(X + 1) or X * (X >= 5) to drop small entries; "
        "algorithms.pca centres by itself; or take dense rows with x[a:b].toarray()"
    )


def _operand(node: Node) -> Node:
    """A node whose values can be looked up at any cell."""
    if node.sparse:
        return densified(node)
    return node if isinstance(node, Source) and node.ndim else _held(node)


def _held(node: Node) -> Node:
    if isinstance(node, Constant):
        return node
    if node.shape != (shape := shape_of(node)):
        node = View(node, [range(n) for n in shape], range(node.ndim))
    return running.as_fold(node)


def densified(node: Node, remedy: str = "give it the shape of the other operand") -> Node:
    """A small sparse node, such as one row, as a dense one."""
    shape = shape_of(node)
    feeds.check_dense(shape, node.dtype, "an operand", remedy)

    def evaluate(held: Held, progress: Progress | None) -> np.ndarray:
        values = np.zeros(shape, node.dtype)

        def place(cells: Cells) -> None:
            values[tuple(cells.coords)] = cells.values

        feeds.fold(feed_of(node, held), lambda cells: cells, place, what="an operand", progress=progress)
        return values

    return shared((Gathered, node), lambda: Gathered("values", [node], shape, node.dtype, evaluate))


def reduced(node: Node, kind: str, axes: tuple[int, ...], dtype: Any, ddof: float) -> Node:
    """For any and all, `node` is boolean."""
    like = Reduction(node, kind, axes, dtype, ddof)  # it judges the arguments, and names the dtype
    shape = shape_of(like)
    feeds.check_dense(shape, like.dtype, f"the {kind}", "reduce more axes, or select a part first")

    def evaluate(held: Held, progress: Progress | None) -> Any:
        if kind in ("any", "all") and 0 in node.shape:
            return np.full(shape, kind == "all")
        picking = {"any": "max", "all": "min"}.get(kind, kind)
        return reductions.reduce(
            feed_of(node, held), picking, axis=axes, dtype=dtype, ddof=ddof, progress=progress
        )

    return Gathered(kind, [node], shape, like.dtype, evaluate)


def product(left: Node, right: Node, dtype: np.dtype) -> Node:
    if left.sparse and right.sparse:
        if right.ndim == 2 and left.ndim == 2:
            raise UnsupportedError(
                "@ of two sparse matrices cannot be lazy; save them, and multiply the stored arrays"
            )
        left, right = (left, densified(right)) if right.ndim == 1 else (densified(left), right)
    shape = shape_of(left)[:-1] + shape_of(right)[1:]
    feeds.check_dense(shape, dtype, "the product", "save the expression and use ops.matmul with out=")
    on_left = right.sparse  # of the dense operand
    node, other = (right, _held(left)) if on_left else (left, _held(right))
    flipped = isinstance(node, View) and node.axes == [1, 0] and all(p is None for p in node.picks)
    source = node.children[0] if flipped else node

    def evaluate(held: Held, progress: Progress | None) -> Any:
        values = whole_values(other, held)
        if isinstance(source, Source):
            x, values = source.snapshot, values.T if flipped else values
            result = products.matmul(x, values, left=on_left != flipped, dtype=dtype, progress=progress)
            return result.T if flipped else result
        feed, values = feed_of(node, held), values.T if on_left else values
        if node.ndim == 1 or on_left:
            feed = viewed(feed, [None] * node.ndim, [None, 0] if node.ndim == 1 else [1, 0])
        wide = products.widened(dtype)
        wide = np.result_type(wide, np.float64) if wide.kind in "fc" else wide
        result = blocks.times(feed, values[:, None] if values.ndim == 1 else values, wide, progress)
        return (result.T if on_left else result).reshape(shape)

    return Gathered("product", [node, other], shape, dtype, evaluate)


def masked(node: Node, mask: Node) -> np.ndarray:
    """`node[mask]` for a sparse mask of the node's shape: the values in row-major order."""
    node = node if node.sparse else _operand(node)
    held = running.prepare([node, mask])

    def pick(coords: np.ndarray, columns: list[np.ndarray]) -> Cells:
        coords = coords.compress(columns[0], axis=1)
        if node.sparse or not coords.size:
            return Cells(coords, columns[-1][columns[0]].astype(node.dtype))
        return Cells(coords, np.broadcast_to(values_at(node, coords, held), coords.shape[1:]))

    feed = combined([feed_of(each, held) for each in (mask, node) if each.sparse], pick, node.dtype)
    found = [Cells.none(node.ndim, node.dtype), *feeds.read(feed, feed.domain, False)]
    check_unchanged([node, mask])
    return feeds.ROWS.sort(Cells.join(found)).values
