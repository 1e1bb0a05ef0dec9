"""`Expression`: arithmetic on stored arrays that waits to be computed."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from arraystore import ops
from arraystore.face import neighbours, refusals
from arraystore.face.methods import Axes, Methods
from arraystore.face.names import Labels, keyed
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances
from arraystore.runtime.errors import BudgetError, InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.progress import Progress

if TYPE_CHECKING:
    from arraystore.engine.graph.nodes import Node
    from arraystore.engine.sources.source import Source
    from arraystore.engine.stream import Stream
    from arraystore.face.groups import Groups
    from arraystore.ops.reductions.reducers import Reducer
    from arraystore.write.sparse.batches import Batches

MakeReducer = Callable[[np.dtype], "Reducer"]
_SCALARS = bool | int | float | complex | np.number | np.bool_ | np.datetime64


class Arithmetic(Methods["Expression"], NDArrayOperatorsMixin):
    """The operators, ufuncs and NumPy functions that give an expression, for arrays and expressions alike."""

    __hash__ = None  # type: ignore[assignment]

    # `arraystore.save`, for the operators, which lie below the face. The module of `Array` sets it.
    _save_like: ClassVar[Callable[..., Any]]
    _is_lazy: ClassVar[bool] = False

    @property
    def _turned(self) -> "Expression | None":
        return None

    @property
    def _items(self) -> Any:
        """An `ItemExpression`, if the cells are texts or sequences."""
        return None

    def _source(self, client: object = None) -> "Source":
        """The values as the engine reads them, on a Dask client if one is given."""
        raise NotImplementedError

    def _reduced(self, make: MakeReducer, axis: Axes, keepdims: bool) -> Any:
        """Any reduction: at once for an array, and lazily for an expression."""
        raise NotImplementedError

    def _overwrite(self, values: object) -> None:
        refuse_out(self)

    def fill(self, value: object) -> None:
        """Set every cell of a stored array, in one commit."""
        self._overwrite(value)

    def sort(self, axis: int = -1, kind: Any = None, *, stable: bool | None = None) -> None:
        """Sort a stored array in place, in one commit. `np.sort` gives an expression instead."""
        self._overwrite(np.sort(cast(Any, self), axis, kind, stable=stable))

    def groupby(self, labels: "Arithmetic | ArrayLike") -> "Groups":
        """The rows in groups, by a label for each: a vector in memory, a stored one or an expression."""
        from arraystore.face.groups import Groups

        own: Any
        if isinstance(labels, Arithmetic):
            own = node_of(labels) if labels._items is None else np.asarray(labels)
        else:
            own = labels
        return Groups(node_of(self), own, lambda node: settled(Expression(node), self, waits=True))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        if any(isinstance(each, Arithmetic) and each._items is not None for each in inputs):
            return Methods._functions().items.apply(ufunc, method, inputs, options)
        is_plain = method == "__call__" and options.keys() <= {"dtype"}
        if ufunc.signature and "out" not in options and (is_plain or ufunc is not np.matmul):
            if own := Methods._functions().FUNCTIONS.get(ufunc):
                return own(*inputs, **options)
            raise UnsupportedError(f"np.{ufunc.__name__} is not supported; use it on x[a:b] or x[...]")
        if not is_plain:
            return Methods._functions().ufuncs.apply(ufunc, method, inputs, options)
        if ufunc.nout == 1:
            return elementwise(ufunc, *inputs, **options)
        places = range(ufunc.nout)
        return tuple(elementwise(_output, *inputs, ufunc=ufunc, place=place, **options) for place in places)

    def __array_function__(self, function: Any, types: object, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._items is not None:
            return Methods._functions().items.call(function, args, kwargs)
        return Methods._functions().dispatch(function, args, kwargs)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """The values, loaded, for `from_dlpack` in NumPy, PyTorch or JAX.

        With `copy=False` they are read-only, since a write to them could not reach the store.
        """
        check_loadable(self.nbytes, "call .toarray()")
        values = self.toarray()
        values.setflags(write=False if copy is False else None)
        return values.__dlpack__(copy=copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __contains__(self, value: Any) -> bool:
        own = self.lazy()
        if own.sparse and np.ndim(value) == 0 and value == 0:
            return not own.all().compute()
        return bool((self == value).any())


class Expression(Arithmetic):
    """A calculation on stored arrays, at the versions they had when it was written. Get one from `Array.lazy`.

    `compute` gives its values, `arraystore.save` stores them, and `explain` says what either would read.
    """

    _is_lazy = True

    def __init__(self, node: "Node") -> None:
        self._node = node

    @property
    def _cells(self) -> "Expression":
        """Itself or, if it is of texts or sequences, their codes."""
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """After a lazy mask, finding it takes a pass, once."""
        from arraystore.engine import plan

        return plan.shape_of(self._cells._node)

    @property
    def dtype(self) -> np.dtype:
        """The type of the values, by NumPy's rules, except that sums and products widen."""
        return self._node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._cells._node.ndim

    @property
    def sparse(self) -> bool:
        """Whether it computes to a SciPy array, and saves as a sparse one."""
        return self._cells._node.sparse

    @property
    def dims(self) -> tuple[str | None, ...]:
        """Each axis's name, or None."""
        from arraystore.ops.expressions import names

        return neighbours.dims_for(sys._getframe().f_back, names.dims_of(self._cells._node))

    @property
    def labels(self) -> Labels:
        """`X.labels[axis]` works out an axis's labels from those of the stored arrays, or is None."""
        from arraystore.ops.expressions import names

        def read(axis: int) -> np.ndarray | None:
            found = names.labels_of(self._cells._node, axis)
            return np.array(found.compute()) if found else None

        return Labels(self.dims, read)

    @property
    def categories(self) -> Mapping[Any, np.ndarray]:
        """Those of the coded columns that it selects or joins, by their labels or else their indices."""
        from arraystore.ops.expressions import names

        found = names.categories_of(self._cells._node)
        return keyed(found, self.labels[1] if found and self.ndim > 1 else None)

    @property
    def T(self) -> Any:
        """The axes reversed, lazily."""
        return self.transpose()

    def lazy(self) -> "Expression":
        """The same expression, so that code can take arrays and expressions alike."""
        return Expression(self._node)

    def compute(self, *, progress: Progress | None = None) -> Any:
        """The values, in memory, whatever their size. See `arraystore.compute`."""
        from arraystore.engine import plan

        return plan.compute([self._node], Job.begin(progress))[0]

    def explain(self, *others: object) -> None:
        """Print the passes, reads and memory of computing this expression, together with any others."""
        from arraystore.engine import explanation

        print(explanation.predict([self._cells._node, *map(node_of, others)]).text)

    def __getitem__(self, key: object) -> "Expression":
        from arraystore.ops.expressions import selections

        items = key if isinstance(key, tuple) else (key,)
        lazy = tuple(node_of(item) if isinstance(item, Arithmetic) else item for item in items)
        return Expression(selections.select(self._node, lazy))

    def _rebind(self, other: object) -> Any:
        """An expression never changes, so `X += 1` means `X = X + 1`, as it does for a number."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = (
        _rebind
    )
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _rebind

    def __len__(self) -> int:
        from arraystore.engine import plan

        if not self.ndim:
            raise TypeError("len() of unsized object")
        return plan.counted(self._cells._node.shape[0])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        from arraystore.engine.wholes import held_bytes, whole

        if refusals.is_scipy_product():
            return refusals.DECLINED
        if copy is False:
            raise ValueError("an expression cannot be viewed without a copy")
        if self.sparse:
            refusals.refuse_sparse_to_sklearn("its .compute()")
            refusals.refuse_loading(
                UnsupportedError(
                    "this needs a dense array, but the expression is sparse; call .compute() for a SciPy array"
                )
            )
        if held_bytes(whole(self._node)) > allowances.INDIVISIBLE():
            check_loadable(self.nbytes, "call .compute()")
        return np.asarray(self.compute(), dtype)

    def __bool__(self) -> bool:
        from arraystore.ops.expressions import equality

        if self.size != 1:
            raise UnsupportedError(
                "the truth value of an expression of other than one cell is ambiguous; use .any() or .all()"
            )
        try:
            return equality.truth(self._node)
        except UnsupportedError as error:  # xarray would take a TypeError to mean "not equal"
            raise InvalidError(str(error)) from error

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return self._rows()

    def _rows(self) -> Iterator[Any]:
        """The earlier passes are taken once, and only when the first row is asked for."""
        from arraystore.engine.sources.feeds import Feed

        source = self._source()
        if isinstance(source, Feed) and self.ndim > 1:
            yield from map(source.row, range(len(self)))
        else:
            for start in range(0, len(self), step := source.block_rows(1)):
                yield from source.dense_rows(slice(start, start + step))
        source.check()

    def __rmatmul__(self, other: Any) -> Any:
        if hasattr(other, "tocoo") and self.sparse:  # only a product that is computed now can be sparse
            return ops.matmul(other, self)
        return self.__array_ufunc__(np.matmul, "__call__", other, self)

    def __copy__(self) -> "Expression":
        return self.lazy()

    def __reduce__(self) -> tuple[object, ...]:
        from arraystore.engine.graph.constants import check_unchanged
        from arraystore.engine.graph.nodes import graph

        nodes = graph([self._node], masks=True)  # operands come first, so that a long chain does not recurse
        check_unchanged(nodes)
        return _unpickled, (nodes,)

    def __repr__(self) -> str:
        from arraystore.engine import explanation

        return f"<arraystore.Expression {explanation.describe(self._node)}>"

    def __str__(self) -> str:
        from arraystore.face.corners import corners
        from arraystore.ops.expressions.coded import Coded

        return f"{self!r}\n{corners(Coded(self._node, None))}".rstrip() if self.ndim else str(self.compute())

    @property
    def _turned(self) -> "Expression | None":
        from arraystore.ops.expressions.aggregates import untransposed

        table = untransposed(self._node)
        return Expression(table) if table else None

    def _source(self, client: object = None) -> "Source":
        from arraystore.engine.plan import source_of
        from arraystore.ops.expressions.joins import Join

        job = Job.begin()
        if client is not None:
            from arraystore.integrations.dask import DaskCluster

            job = job._replace(cluster=DaskCluster(client))
        source = source_of(self._node, job)
        source.cluster = job.cluster or source.cluster
        source.shortcuts = Join.of(self._node, source)
        return source

    def _reduce(
        self,
        name: str,
        axis: Axes,
        dtype: DTypeLike | None,
        keepdims: bool,
        progress: Progress | None,
        ddof: float,
    ) -> Any:
        from arraystore.ops.reductions.named import reducer_of

        found = self._reduced(lambda own: reducer_of(name, own, dtype, ddof), axis, keepdims)
        return settled(found, self, waits=True, progress=progress)

    def _reduced(self, make: MakeReducer, axis: Axes, keepdims: bool) -> "Expression":
        from arraystore.ops.expressions import builders

        return Expression(builders.reduce(self._node, make(self.dtype), axis, keepdims))

    def _stream(self) -> "Stream | Batches":
        from arraystore.engine import stream

        return stream.as_data(self._node)


def _unpickled(nodes: "list[Node]") -> Expression:
    return Expression(nodes[-1])


def compute(*expressions: object, progress: Progress | None = None) -> tuple[Any, ...]:
    """The values of some expressions, as a tuple. They share their passes and common subexpressions.

    Parameters
    ----------
    progress
        Called with the raw bytes done and their total, over all passes.
    """
    from arraystore.engine import plan

    for each in expressions:
        if isinstance(each, list | tuple) and any(isinstance(item, Arithmetic) for item in each):
            raise UnsupportedError(
                "compute takes each expression as an argument; write compute(*expressions)"
            )
    coded = [each._items if isinstance(each, Arithmetic) else None for each in expressions]
    nodes = [
        node_of(each if own is None else own._cells) for each, own in zip(expressions, coded, strict=True)
    ]
    found = plan.compute(nodes, Job.begin(progress))
    return tuple(
        each if own is None else own._book.decode(each) for each, own in zip(found, coded, strict=True)
    )


def settled(
    result: Expression, operand: object, *, waits: bool | None = None, progress: Progress | None = None
) -> Any:
    """The values of a function's result, unless its operand is an expression and the function `waits`.

    By default it waits if the result follows the operand's rows, and so may be as large.
    """
    if not isinstance(operand, Expression) or not (result._node.streams if waits is None else waits):
        return result.compute(progress=progress)
    if progress:
        raise UnsupportedError("a reduction of an expression is lazy; give progress= to compute")
    return result


def expression_of(snapshot: Snapshot) -> Expression:
    from arraystore.engine.graph.nodes import Input, shared

    return Expression(shared((Input, snapshot), lambda: Input(snapshot)))


def node_of(value: object) -> "Node":
    from arraystore.ops.expressions import builders

    return value.lazy()._node if isinstance(value, Arithmetic) else builders.constant(value)


def elementwise(function: Callable[..., Any], *operands: object, **options: object) -> Expression:
    from arraystore.ops.expressions import builders

    return Expression(builders.apply(function, [_operand(each) for each in operands], **options))


def check_loadable(nbytes: int, remedy: str) -> None:
    if nbytes > allowances.INDIVISIBLE():
        refusals.refuse_loading(
            BudgetError(
                f"this would load {format_bytes(nbytes)}, more than the memory budget of "
                f"{format_bytes(allowances.INDIVISIBLE())}; {remedy} to load it anyway"
            )
        )


def refuse_out(out: object) -> None:
    if out is not None:
        raise UnsupportedError(
            "an expression cannot be changed, and out= takes only a NumPy array or a stored one; write x[...] = X"
        )


def _operand(value: object) -> Any:
    if type(value) is np.ndarray and not value.ndim:
        value = value[()]
    return value if isinstance(value, _SCALARS) else node_of(value)


def _output(*operands: Any, ufunc: np.ufunc, place: int, **options: Any) -> np.ndarray:
    return ufunc(*operands, **options)[place]
