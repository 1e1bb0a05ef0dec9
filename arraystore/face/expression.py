"""`Expression`: arithmetic on stored arrays that waits to be computed."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from arraystore.face import refusals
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
    from arraystore.ops.reductions.reducers import Reducer
    from arraystore.write.sparse.batches import Batches

Axes = int | tuple[int, ...] | None
MakeReducer = Callable[[np.dtype], "Reducer"]
_SCALARS = bool | int | float | complex | np.number | np.bool_ | np.datetime64
_REDUCING = {np.add: "sum", np.minimum: "min", np.maximum: "max", np.logical_or: "any", np.logical_and: "all"}


class Arithmetic(NDArrayOperatorsMixin):
    """The operators, ufuncs and NumPy functions that give an expression, for arrays and expressions alike."""

    __hash__ = None  # type: ignore[assignment]

    # `arraystore.save`, for the operators, which lie below the face. The module of `Array` sets it.
    _save_like: ClassVar[Callable[..., Any]]

    # Likewise, the table of NumPy's functions.
    _functions: ClassVar[Callable[[], Mapping[Callable[..., Any], Callable[..., Any]]]]

    def lazy(self) -> "Expression":
        raise NotImplementedError

    @property
    def _turned(self) -> "Expression | None":
        return None

    def _source(self, client: object = None) -> "Source":
        """The values as the engine reads them, on a Dask client if one is given."""
        raise NotImplementedError

    def _reduced(self, make: MakeReducer, axis: Axes, out: None, keepdims: bool) -> Any:
        """Any reduction: at once for an array, and lazily for an expression."""
        raise NotImplementedError

    def astype(self, dtype: DTypeLike) -> "Expression":
        """The values cast as NumPy would, lazily."""
        from arraystore.ops.expressions import builders

        return Expression(builders.cast(node_of(self), dtype))

    def clip(self, min: object = None, max: object = None, out: None = None) -> "Expression":
        """The values limited to an interval, lazily."""
        from arraystore.ops.expressions import builders

        refuse_out(out)
        bounds = [None if bound is None else _operand(bound) for bound in (min, max)]
        return Expression(builders.apply(np.clip, [node_of(self), *bounds]))

    def argmax(
        self, axis: int | None = None, out: np.ndarray | None = None, *, keepdims: bool = False
    ) -> Any:
        """`np.argmax`, computed at once."""
        return Arithmetic._functions()[np.argmax](self, axis, out, keepdims=keepdims)

    def argmin(
        self, axis: int | None = None, out: np.ndarray | None = None, *, keepdims: bool = False
    ) -> Any:
        """`np.argmin`, computed at once."""
        return Arithmetic._functions()[np.argmin](self, axis, out, keepdims=keepdims)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        from arraystore.ops.expressions import builders

        refuse_out(options.pop("out", None))
        if method == "reduce" and ufunc in _REDUCING and options.keys() <= {"axis", "dtype", "keepdims"}:
            given = {name: value for name, value in options.items() if name != "dtype" or value is not None}
            if ufunc in (np.logical_or, np.logical_and) and given.get("dtype") is bool:
                del given["dtype"]  # np.any and np.all pass it
            return getattr(self.lazy(), _REDUCING[ufunc])(**{"axis": 0} | given)
        if method != "__call__" or options.keys() - {"dtype"} or (ufunc.signature and ufunc is not np.matmul):
            raise UnsupportedError(
                f"{ufunc.__name__}.{method}({', '.join(options)}) cannot be lazy; use it on x[a:b] or x[...]"
            )
        if ufunc is np.matmul:
            return Expression(builders.matmul(node_of(inputs[0]), node_of(inputs[1]), **options))
        if ufunc.nout == 1:
            return elementwise(ufunc, *inputs, **options)
        places = range(ufunc.nout)
        return tuple(elementwise(_output, *inputs, ufunc=ufunc, place=place, **options) for place in places)

    def __array_function__(self, function: Any, types: object, args: tuple, kwargs: dict[str, Any]) -> Any:
        own = Arithmetic._functions().get(function)
        if own is not None and (result := own(*args, **kwargs)) is not NotImplemented:
            return result
        return function._implementation(*args, **kwargs)  # which calls our methods, or asks to load

    def __contains__(self, value: Any) -> bool:
        own = self.lazy()
        if own.sparse and np.ndim(value) == 0 and value == 0:
            return not own.all().compute()
        return bool((self == value).any())


class Expression(Arithmetic):
    """A calculation on stored arrays, at the versions they had when it was written. Get one from `Array.lazy`.

    `compute` gives its values, `arraystore.save` stores them, and `explain` says what either would read.
    """

    def __init__(self, node: "Node") -> None:
        self._node = node

    @property
    def shape(self) -> tuple[int, ...]:
        """After a lazy mask, finding it takes a pass, once."""
        from arraystore.engine import plan

        return plan.shape_of(self._node)

    @property
    def dtype(self) -> np.dtype:
        """The type of the values, by NumPy's rules, except that sums and products widen."""
        return self._node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._node.ndim

    @property
    def sparse(self) -> bool:
        """Whether it computes to a SciPy array, and saves as a sparse one."""
        return self._node.sparse

    @property
    def size(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the values as a NumPy array."""
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Any:
        """The axes reversed, lazily."""
        return self.transpose()

    @property
    def real(self) -> "Expression":
        """The real part, lazily."""
        from arraystore.ops.expressions import builders

        return Expression(builders.apply(np.real, [self._node]))

    @property
    def imag(self) -> "Expression":
        """The imaginary part, lazily."""
        from arraystore.ops.expressions import builders

        return Expression(builders.apply(np.imag, [self._node]))

    def lazy(self) -> "Expression":
        """The same expression, so that code can take arrays and expressions alike."""
        return Expression(self._node)

    def transpose(self, *axes: Any) -> "Expression":
        """The axes in the given order, or else reversed, lazily."""
        from arraystore.ops.expressions import builders

        return Expression(builders.transpose(self._node, axes[0] if len(axes) == 1 else axes or None))

    def sum(
        self, axis: Axes = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Expression":
        """`np.sum` of the expression, lazily."""
        return self._reduce("sum", axis, dtype, out, keepdims)

    def mean(
        self, axis: Axes = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> "Expression":
        """`np.mean` of the expression, lazily."""
        return self._reduce("mean", axis, dtype, out, keepdims)

    def var(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> "Expression":
        """`np.var` of the expression, lazily."""
        return self._reduce("var", axis, dtype, out, keepdims, ddof)

    def std(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> "Expression":
        """`np.std` of the expression, lazily."""
        return self._reduce("std", axis, dtype, out, keepdims, ddof)

    def min(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> "Expression":
        """`np.min` of the expression, lazily."""
        return self._reduce("min", axis, None, out, keepdims)

    def max(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> "Expression":
        """`np.max` of the expression, lazily."""
        return self._reduce("max", axis, None, out, keepdims)

    def any(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> "Expression":
        """`np.any` of the expression, lazily."""
        return self._reduce("any", axis, None, out, keepdims)

    def all(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> "Expression":
        """`np.all` of the expression, lazily."""
        return self._reduce("all", axis, None, out, keepdims)

    def compute(self, *, progress: Progress | None = None) -> Any:
        """The values, in memory, whatever their size. See `arraystore.compute`."""
        from arraystore.engine import plan

        return plan.compute([self._node], Job.begin(progress))[0]

    def explain(self, *others: object) -> None:
        """Print the passes, reads and memory of computing this expression, together with any others."""
        from arraystore.engine import explanation

        print(explanation.predict([self._node, *map(node_of, others)]).text)

    def __getitem__(self, key: object) -> "Expression":
        from arraystore.ops.expressions import selections

        items = key if isinstance(key, tuple) else (key,)
        lazy = tuple(node_of(item) if isinstance(item, Arithmetic) else item for item in items)
        return Expression(selections.select(self._node, lazy))

    def __len__(self) -> int:
        from arraystore.engine import plan

        if not self.ndim:
            raise TypeError("len() of unsized object")
        return plan.counted(self._node.shape[0])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        from arraystore.engine.wholes import held_bytes, whole

        if copy is False:
            raise ValueError("an expression cannot be viewed without a copy")
        if self.sparse:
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
        def refuse() -> NoReturn:
            raise UnsupportedError(
                "an expression cannot be iterated; call .compute() on it or on a slice, or save it"
            )

        # The first item raises, not this call, which np.iterable and pandas would take to mean a scalar.
        return iter(refuse, None) if self.ndim else refuse()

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

    @property
    def _turned(self) -> "Expression | None":
        from arraystore.ops.expressions.aggregates import untransposed

        table = untransposed(self._node)
        return Expression(table) if table else None

    def _source(self, client: object = None) -> "Source":
        from arraystore.engine.plan import source_of

        job = Job.begin()
        if client is not None:
            from arraystore.integrations.dask import DaskCluster

            job = job._replace(cluster=DaskCluster(client))
        source = source_of(self._node, job)
        source.cluster = job.cluster or source.cluster
        return source

    def _reduce(
        self, name: str, axis: Axes, dtype: DTypeLike | None, out: None, keepdims: bool, ddof: float = 0
    ) -> "Expression":
        from arraystore.ops.reductions.reducers import reducer_of

        return self._reduced(lambda values: reducer_of(name, values, dtype, ddof), axis, out, keepdims)

    def _reduced(self, make: MakeReducer, axis: Axes, out: None, keepdims: bool) -> "Expression":
        from arraystore.ops.expressions import builders

        refuse_out(out)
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
    return plan.compute([node_of(each) for each in expressions], Job.begin(progress))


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
            "out= and operators such as += do not work with stored arrays or expressions; write x[...] = x + 1"
        )


def _operand(value: object) -> Any:
    if type(value) is np.ndarray and not value.ndim:
        value = value[()]
    return value if isinstance(value, _SCALARS) else node_of(value)


def _output(*operands: Any, ufunc: np.ufunc, place: int, **options: Any) -> np.ndarray:
    return ufunc(*operands, **options)[place]
