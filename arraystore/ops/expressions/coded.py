"""Texts and sequences in expressions. The engine rearranges their codes, and a `Book` says what those stand for."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from arraystore.engine import plan
from arraystore.engine.graph.nodes import Input, Node, shared
from arraystore.engine.stream import Stream
from arraystore.model import texts
from arraystore.model.texts import MISSING
from arraystore.ops.expressions import builders
from arraystore.read.items import ITEM_BYTES, ItemSnapshot, pieces
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.job import Job

_TABLED = 1 << 16  # texts, for each of which a function is worked out beforehand


class Book:
    """The items of some stored arrays, or of vectors of texts in memory, numbered one after another."""

    def __init__(self, parts: Sequence[ItemSnapshot | np.ndarray]) -> None:
        self.parts = parts
        self.starts = list(
            accumulate((len(p) if isinstance(p, np.ndarray) else p.count for p in parts), initial=0)
        )
        elements = {getattr(part, "element", None) for part in parts}
        if len(elements) > 1:
            raise UnsupportedError("texts and sequences, or sequences of unlike elements, cannot be joined")
        self.element: tuple[int, ...] | None = elements.pop()
        self.dtype = np.result_type(*(getattr(part, "item_dtype", part.dtype) for part in parts))

    def decode(self, codes: Any) -> Any:
        """As `ItemSnapshot.decode`."""
        if len(self.parts) == 1 and isinstance(self.parts[0], ItemSnapshot):
            return self.parts[0].decode(codes)
        found = np.empty(codes.shape, self.dtype if self.element is None else object)
        if hasattr(self.dtype, "na_object"):
            found[codes == MISSING] = self.dtype.na_object
        for part, start, stop in zip(self.parts, self.starts, self.starts[1:], strict=False):
            mine = (start <= codes) & (codes < stop)
            own = np.asarray(codes)[mine] - start
            items = part[own] if isinstance(part, np.ndarray) else part.decode(own)
            if self.element is not None:
                items = np.fromiter((each.astype(self.dtype) for each in items), object, len(items))
            found[mine] = items
        return found.tolist() if self.element is not None else found if codes.ndim else found[()]

    @property
    def item_bytes(self) -> int:
        """The mean in memory, of the part in which that is greatest."""
        return max(part.itemsize if isinstance(part, np.ndarray) else part.item_bytes for part in self.parts)

    def lengths(self, codes: np.ndarray) -> np.ndarray:
        """As `ItemSnapshot.lengths`. Texts in memory count as empty."""
        found = np.zeros(codes.shape, np.int64)
        for part, start, stop in zip(self.parts, self.starts, self.starts[1:], strict=False):
            if isinstance(part, ItemSnapshot):
                mine = (start <= codes) & (codes < stop)
                found[mine] = part.lengths(codes[mine] - start)
        return found

    def sizes(self, codes: np.ndarray) -> np.ndarray:
        return self.lengths(codes) * (
            1 if self.element is None else math.prod(self.element) * self.dtype.itemsize
        )

    def identity(self) -> list[object]:
        return [p.tolist() if isinstance(p, np.ndarray) else p.content or id(p) for p in self.parts]


class Coded:
    """A node's values, as a source to slice by rows. Without a book, they stand for themselves."""

    def __init__(self, node: Node, book: Book | None) -> None:
        self.node, self.book = node, book
        self.dtype, self.element = (book.dtype, book.element) if book else (node.dtype, None)

    @staticmethod
    def of(values: Snapshot | np.ndarray) -> "Coded":
        if isinstance(values, np.ndarray):
            if values.dtype.kind not in "TUO":
                return Coded(builders.constant(values), None)
            dtype = texts.dtype_of(values)
            flat = np.array(texts.checked(values, dtype), object)
            flat[np.equal(flat, None)] = getattr(dtype, "na_object", "")  # type: ignore[call-overload]
            codes = builders.constant(np.arange(values.size).reshape(values.shape))
            return Coded(codes, Book([flat.astype(dtype)]))
        own = values.codes if isinstance(values, ItemSnapshot) else values
        node = shared((Input, own), lambda: Input(own))
        return Coded(node, Book([values]) if isinstance(values, ItemSnapshot) else None)

    @property
    def shape(self) -> tuple[int, ...]:
        return plan.shape_of(self.node)

    @property
    def codes(self) -> "Coded":
        return Coded(self.node, None)

    def compute(self, job: Job | None = None) -> Any:
        return self._decoded(plan.compute([self.node], job or Job.begin())[0])

    def __getitem__(self, rows: Any) -> Any:
        if not self.node.ndim:
            return self._decoded(np.asarray(plan.compute([self.node], Job.begin())[0]))
        found = self._stream[(rows, *[slice(None)] * (self.node.ndim - 1))]
        if rows.stop >= self.shape[0]:
            del self._stream  # which holds a share of the budget
        return self._decoded(found)

    @cached_property
    def _stream(self) -> Stream:
        return Stream(self.node)

    def __reduce__(self) -> tuple[object, ...]:
        return Coded, (self.node, self.book)

    def _decoded(self, values: Any) -> Any:
        return self.book.decode(values) if self.book else values

    def equals(self, other: "Coded") -> bool:
        """For vectors. NaN equals NaN, and a missing text another."""
        if self.node is other.node and (self.book and self.book.identity()) == (
            other.book and other.book.identity()
        ):
            return True
        kinds = {self.dtype.kind, other.dtype.kind}
        if self.shape != other.shape or (len(kinds) > 1 and not kinds <= set("iuf")):
            return False
        ours, theirs = self.codes, other.codes
        for start in range(0, self.shape[0], step := allowances.SMALL_BATCH.count(32)):
            a, b = (each[start : start + step] for each in (ours, theirs))
            if self.book and other.book:
                parts = pieces(self.book.sizes(a) + other.book.sizes(b))
                if any(self.book.decode(a[at]).tolist() != other.book.decode(b[at]).tolist() for at in parts):
                    return False
            elif not np.array_equal(a, b, equal_nan=True):
                return False
        return True


def in_one_book(each: Sequence[Coded]) -> tuple[list[Node], Book]:
    """The nodes, with their codes moved so that one book serves them all."""
    books = list({id(own.book): own.book for own in each if own.book}.values())
    starts = dict(
        zip(map(id, books), accumulate((book.starts[-1] for book in books), initial=0), strict=False)
    )
    nodes = [
        builders.apply(_moved, [own.node, n]) if (n := starts[id(own.book)]) else own.node for own in each
    ]
    return nodes, Book([part for book in books for part in book.parts])


def _moved(codes: np.ndarray, start: int) -> np.ndarray:
    return np.where(codes == MISSING, MISSING, codes + start)


def of_texts(function: Callable[..., np.ndarray], operands: Sequence[Any], **options: object) -> Node:
    """An element-wise function that gives numbers or booleans. Operands that are not `Coded` are passed as they are."""
    own = _OfTexts(
        function, [each.book if isinstance(each, Coded) else _Given(each) for each in operands], options
    )
    nodes = [each.node for each in operands if isinstance(each, Coded)]
    book = next(each for each in own.operands if isinstance(each, Book))
    if len(nodes) == 1 and book.starts[-1] <= _TABLED and not hasattr(book.dtype, "na_object"):
        own.table = own(np.arange(max(book.starts[-1], 1)))
    return builders.apply(own, nodes)


class _Given:
    def __init__(self, value: object) -> None:
        self.value = value

    def identity(self) -> object:
        return np.asarray(self.value).tolist()


class _OfTexts:
    def __init__(
        self,
        function: Callable[..., np.ndarray],
        operands: list[Book | _Given | None],
        options: dict[str, object],
    ) -> None:
        self.function, self.operands, self.options = function, operands, options
        self.table: np.ndarray | None = None
        # An expression's fingerprint takes only the name of a function.
        facts = repr(([each and each.identity() for each in operands], options)).encode()
        self.__name__ = f"{function.__name__}_{hashlib.sha256(facts).hexdigest()[:16]}"

    def __call__(self, *blocks: np.ndarray) -> np.ndarray:
        if self.table is not None:
            return self.table.take(blocks[0], mode="clip")
        whole = np.broadcast_arrays(*blocks)
        results = []
        for start in range(0, max(whole[0].size, 1), step := allowances.SMALL_BATCH.count(ITEM_BYTES)):
            results += self._of([each.flat[start : start + step] for each in whole])
        return np.concatenate(results).reshape(whole[0].shape)

    def _of(self, blocks: list[np.ndarray]) -> list[np.ndarray]:
        books = [each for each in self.operands if not isinstance(each, _Given)]
        sizes = np.zeros(len(blocks[0]), np.int64)
        for at, book in enumerate(books):
            if book:  # the engine tries a function on values that no cell has
                blocks[at] = blocks[at].clip(
                    MISSING if hasattr(book.dtype, "na_object") else 0, book.starts[-1] - 1
                )
                sizes += book.sizes(blocks[at])
        results = []
        for part in list(pieces(sizes)) or [slice(0)]:
            own = (
                book.decode(each[part]) if book else each[part]
                for book, each in zip(books, blocks, strict=True)
            )
            arguments = [each.value if isinstance(each, _Given) else next(own) for each in self.operands]
            results.append(self.function(*arguments, **self.options))
        return results
