"""`ItemExpression`: selections and joins of text and ragged arrays, and NumPy's functions of them."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from arraystore.engine import explanation
from arraystore.face.corners import corners
from arraystore.face.expression import Arithmetic, Expression, check_loadable, node_of
from arraystore.model import texts
from arraystore.ops.expressions.coded import Book, Coded, in_one_book, of_texts
from arraystore.read.items import decoded
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress

_MOVES = {
    *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.broadcast_to, np.repeat, np.tile, np.copy),
    *(np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.flip, np.roll, np.take, np.diagonal),
}
_JOINS = {np.concatenate, np.stack, np.vstack, np.hstack, np.column_stack}
_LOADED = {
    np.array_equal,
    np.isin,
    np.unique,
    np.unique_counts,
    np.sort,
    np.argsort,
    np.searchsorted,
    np.astype,
}


class ItemExpression(Expression):
    """An expression whose cells are codes. Whatever would take them for numbers asks for `_node`, and is refused."""

    def __init__(self, coded: Coded) -> None:
        assert coded.book
        self._coded, self._book = coded, coded.book

    @property
    def _node(self) -> NoReturn:  # type: ignore[override]
        raise UnsupportedError(
            f"this array holds {'sequences' if self.ragged else 'texts'}, and the operation needs numbers; "
            "index or compute it, and work on what that gives"
        )

    @property
    def _cells(self) -> Expression:
        return Expression(self._coded.node)

    @property
    def _items(self) -> "ItemExpression":
        return self

    @property
    def dtype(self) -> np.dtype:
        return self._book.dtype

    @property
    def ragged(self) -> bool:
        return self._book.element is not None

    @property
    def nbytes(self) -> int:
        return self.size * self._book.item_bytes

    def lazy(self) -> "ItemExpression":
        return self

    def compute(self, *, progress: Progress | None = None) -> Any:
        return self._coded.compute(Job.begin(progress))

    def toarray(self) -> np.ndarray:
        if not self.ragged:
            return self._book.decode(self._cells.toarray())
        return np.fromiter(self.ravel().compute(), object).reshape(self.shape)

    def __getitem__(self, key: object) -> "ItemExpression":
        return _with_book(self._cells[key], self._book)

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return chain.from_iterable(decoded(self._book, self._coded.codes))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an expression cannot be viewed without a copy")
        check_loadable(self.nbytes, "call .compute()")
        return np.asarray(self.toarray(), dtype)

    def __reduce__(self) -> tuple[object, ...]:
        return _with_book, (self._cells, self._book)

    def __repr__(self) -> str:
        kind = "sequences" if self.ragged else "texts"
        return f"<arraystore.Expression of {kind}, with the codes {explanation.describe(self._coded.node)}>"

    def __str__(self) -> str:
        return f"{self!r}\n{corners(self._coded)}".rstrip() if self.ndim else str(self.compute())

    def _stream(self) -> Any:
        return Coded(self._coded.node, self._book)


def _with_book(codes: Expression, book: Book) -> ItemExpression:
    return ItemExpression(Coded(codes._node, book))


def _coded(value: Any) -> Any:
    """An operand with axes as `Coded`. A scalar stays as it is."""
    if isinstance(value, Arithmetic):
        return own._coded if (own := value._items) is not None else Coded(node_of(value), None)
    array = texts.as_array(value) if texts.has_texts(value) else np.asarray(value)
    if isinstance(value, str) and value.endswith("\0"):
        return np.array(value, "T")  # NumPy would make it "U", which loses those
    return Coded.of(array) if array.ndim else value


def apply(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Only functions that take texts and give numbers or booleans, such as comparisons."""
    operands = list(map(_coded, inputs))
    if method == "__call__" and not (options or ufunc.signature) and ufunc.nout == 1:
        samples = [np.empty(0, each.dtype) if isinstance(each, Coded) else each for each in operands]
        try:
            is_ragged = any(getattr(each, "element", None) is not None for each in operands)
            is_numeric = not is_ragged and ufunc(*samples).dtype.kind in "biuf"
        except TypeError:
            is_numeric = False
        if is_numeric:
            return Expression(of_texts(ufunc, operands))
    _refuse(ufunc.__name__)


def call(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    first, *rest = arguments or (None,)
    own = first._items if isinstance(first, Arithmetic) else None
    if own is not None and function in (np.shape, np.ndim, np.size):
        return function(own._cells, *rest, **options)
    if own is not None and function in _MOVES and options.get("out") is None:
        found = function(own._cells, *rest, **options)
        return _with_book(Expression(node_of(found)), own._book)
    if function in _JOINS and options.keys() <= {"axis"} and len(rest) < 2:
        parts = list(map(_coded, first))
        if all(isinstance(each, Coded) and each.book for each in parts):
            nodes, book = in_one_book(parts)
            return _with_book(function(list(map(Expression, nodes)), *rest, **options), book)
    if own is not None and function is np.isin and not own.ragged:
        return _isin(own._coded, *rest, **options)
    if function in _LOADED or function.__module__ == "numpy.strings":
        arguments = tuple(np.asarray(each) if isinstance(each, Arithmetic) else each for each in arguments)
        options = {
            key: np.asarray(each) if isinstance(each, Arithmetic) else each for key, each in options.items()
        }
        return function(*arguments, **options)
    _refuse(function.__name__)


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"this array holds texts or sequences, which np.{name} cannot take with these arguments; "
        "index it, and work on what that gives"
    )


def _isin(own: Coded, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Expression:
    wanted = texts.as_array(list(test_elements) if isinstance(test_elements, set) else test_elements)
    found = texts.checked(wanted, texts.text_dtype("text or null"))
    return Expression(of_texts(_among, [own, _Texts(found)], invert=bool(invert)))


class _Texts(frozenset[str | None]):
    def __repr__(self) -> str:
        return repr(sorted(map(repr, self)))  # the same in every process


def _among(values: np.ndarray, wanted: _Texts, invert: bool) -> np.ndarray:
    found = texts.checked(values, values.dtype)
    return np.fromiter(map(wanted.__contains__, found), bool, len(found)) != invert
