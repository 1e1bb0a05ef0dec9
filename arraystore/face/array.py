"""`Array`: a stored array, with NumPy's manners."""

import sys
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import partial
from threading import Thread
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import DTypeLike

from arraystore.face import collections, neighbours, refusals
from arraystore.face.expression import Arithmetic, Expression, check_loadable, expression_of
from arraystore.face.handle import Handle
from arraystore.face.immediate import Immediate
from arraystore.face.methods import Methods
from arraystore.face.names import Labels, keyed
from arraystore.layouts.registry import LayoutName
from arraystore.model.conventions import COLUMNS, DIMENSIONS, TABLE
from arraystore.model.lossy import ErrorBound
from arraystore.model.owned import CODED, labels_role, owned_name
from arraystore.model.schema import OrderName, Schema
from arraystore.model.tensors import from_tensor, is_tensor
from arraystore.model.texts import RAGGED
from arraystore.read.catalog.options import DEFAULT_NAME
from arraystore.read.head import Head
from arraystore.read.indexing import answers
from arraystore.read.indexing.keys import Key
from arraystore.read.items import ItemSnapshot, decoded, dtype_of, nbytes_of
from arraystore.read.lineage import Descent, Lineage
from arraystore.read.names import categories_of, dims_of, labels_of
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import Error, InvalidError, UnsupportedError
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.progress import Progress
from arraystore.storage.codecs import describe_codec
from arraystore.storage.disk.local import Location
from arraystore.write import assignment
from arraystore.write.conflicts.reads import MOST_KEYS
from arraystore.write.save_options import AxisLabels, Categories, CodecName, Dims, EncodingOption, Lengths
from arraystore.write.sessions import access
from arraystore.write.sessions.session import Session
from arraystore.write.sessions.views import ViewSession

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from distributed import Client

    from arraystore.engine.sources.source import Source
    from arraystore.layouts.trees import BTree
    from arraystore.layouts.trees.keyspace import CellOrder
    from arraystore.upkeep.stats import ArrayStats
    from arraystore.write.names import Names
    from arraystore.write.new_array import NewArray
    from arraystore.write.transaction import Transaction

_SCALARS = frozenset({bool, int, float, complex, *np.sctypeDict.values()})
_ITERATION_BYTES = 1 << 20


class Array(Handle, Immediate):
    """An array in a store. Get one from `save`, `create`, `open` or a `Store`.

    Indexing follows NumPy, and reads return fresh arrays. A write outside a transaction is durable when
    it returns. `x[i] += 1` raises `ConflictError` if another writer has changed the cell since it was read.
    Reductions and products are computed at once. Other arithmetic gives an `Expression`.
    """

    _name: str

    def __init__(self, session: Session, name: str, *, shared: bool) -> None:
        self._session, self._name, self._shared = session, name, shared

    @property
    def name(self) -> str:
        """The array's name in its store."""
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return access.shape(self._session, self._name)

    @property
    def dtype(self) -> np.dtype:
        """The type of the values, as reads return them."""
        return (
            dtype_of(self._session.snapshot(self._name)) if (schema := self._schema).holds else schema.dtype
        )

    @property
    def ragged(self) -> bool:
        """Whether each row is a sequence of its own length."""
        return self._schema.holds == RAGGED

    @property
    def dims(self) -> tuple[str | None, ...]:
        """Each axis's name, or None. Assign to it to name them."""
        dims = dims_of(access.named(self._session, self._name, DIMENSIONS))
        return neighbours.dims_for(sys._getframe().f_back, dims)

    @dims.setter
    def dims(self, dims: Dims) -> None:
        from arraystore.write import names, statements

        statements.rename(self._session, lambda txn: names.set_dims(txn, self._name, dims))

    @property
    def labels(self) -> Labels:
        """`x.labels[axis]` is an axis's labels, or None. Assign to it to label the axis."""
        return Labels(self.dims, self._labels, self._relabel)

    @labels.setter
    def labels(self, labels: AxisLabels) -> None:
        from arraystore.write.names import by_axis

        given = {} if labels is None else by_axis(self._session.snapshot(self._name), _frozen_labels(labels))
        with self.transaction():
            for axis in range(self.ndim):
                self._relabel(axis, given.get(axis))

    def _labels(self, axis: int) -> np.ndarray | None:
        snapshot = access.named(self._session, self._name, COLUMNS * (axis == 1), labels_role(axis))
        return None if (found := labels_of(snapshot, axis)) is None else found[...]

    def _relabel(self, axis: int, labels: object) -> None:
        from arraystore.write import names, statements

        labels = _frozen(labels)
        statements.rename(self._session, lambda txn: names.set_labels(txn, self._name, axis, labels))

    @property
    def categories(self) -> Mapping[Any, np.ndarray]:
        """The texts of each coded column, by its label or else its index: code `i` stands for text `i`.

        Assign a whole dict to change them.
        """
        found = categories_of(access.named(self._session, self._name, "", CODED))
        return keyed(found, self._labels(1) if found and self.ndim > 1 else None)

    @categories.setter
    def categories(self, categories: Categories) -> None:
        from arraystore.write import names, statements

        def change(txn: "Transaction") -> None:
            rewrites.check_not_behind(txn, owned_name(self._name, CODED))
            names.set_categories(txn, self._name, names.by_column(txn.snapshot(self._name), categories))

        from arraystore.write.conflicts import rewrites

        statements.rename(self._session, change)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._schema.shape)

    @property
    def tile(self) -> tuple[int, ...]:
        """The shape of the unit of writing and parallel work."""
        return self._schema.tile[: self.ndim]

    @property
    def layout(self) -> LayoutName:
        """The layout's name: "fragments", "btree", "labtree" or "atmatrix"."""
        return self._schema.layout["name"]

    @property
    def order(self) -> OrderName:
        """The order of the cells in a tile: "row", "column" or "z"."""
        return self._schema.order

    @property
    def encoding(self) -> EncodingOption:
        """The `encoding` option, in a form that `create` takes. `stats` says what each tile got."""
        return cast(EncodingOption, self._schema.encoding_option)

    @property
    def error_bound(self) -> ErrorBound | None:
        """How far a lossy encoding may move a written value. None if values are stored exactly."""
        return self._schema.error_bound

    @property
    def codec(self) -> CodecName:
        """The `codec` option by name, or "none". `stats` says what each page got."""
        return cast(CodecName, describe_codec(self._schema.codec))

    @property
    def fill_value(self) -> Any:
        """What unwritten cells hold."""
        if (schema := self._schema).holds:
            return cast(ItemSnapshot, self._session.snapshot(self._name)).decode(schema.fill_value)
        return schema.fill_value

    @property
    def sparse(self) -> bool:
        """Whether only entries are stored, and reads give SciPy arrays."""
        return self._schema.sparse

    @property
    def nnz(self) -> int:
        """How many cells have other bits than the fill value. For a dense array, this reads them all."""
        from arraystore.read.sparse import shares

        if self.sparse:
            return shares.count_entries(self._view())
        return sum(len(values) for _, values in self.cells())

    @property
    def interleave(self) -> tuple[int, ...] | None:
        """For "alto" and "hicoo", the axis that gives each bit of a cell's key, lowest bit first."""
        return self._schema.bits or None

    @property
    def oindex(self) -> "OuterIndex":
        """Outer indexing: in `x.oindex[rows, cols]`, each index array picks along its own axis."""
        return OuterIndex(self)

    @property
    def precision(self) -> int | None:
        """The bits of a view from `at_precision`, or else None."""
        return self._session.bits if isinstance(self._session, ViewSession) else None

    def at_precision(self, bits: int) -> "Array":
        """A read-only view of this version of a "bitplanes" array, which reads `bits` bits of each cell, from 1 to 32.

        A value errs by at most about 2 ** -(bits + 1) of its column's range in its tile. NaN, infinities, and
        cells that updates hold outside the planes come back as they are.
        """
        self._view().at_precision(bits)  # refuses now what no read could do
        cluster = self._session.cluster if isinstance(self._session, ViewSession) else None
        return Array(ViewSession(self._base, int(bits), cluster), self._name, shared=False)

    def on(self, client: "Client") -> "Array":
        """A read-only view of this version, whose products, reductions and solvers run on a Dask cluster.

        Each worker of the `dask.distributed.Client` gets the same tiles in every scan, and must see the store at
        the same location. Indexing reads in this process. An operator that cannot use the cluster raises.
        """
        from arraystore.integrations import dask

        self._snapshot()
        session = ViewSession(self._base, self.precision, dask.DaskCluster(client))
        return Array(session, self._name, shared=False)

    def to_dask(self, chunks: Lengths | None = None) -> "DaskArray":
        """This version as a Dask array, which keeps it from `vacuum`. A sparse matrix has SciPy chunks.

        Parameters
        ----------
        chunks
            A length for each axis, or -1 for all of it, which is rounded up to whole tiles. By default, one tile.
        """
        from arraystore.integrations import dask

        return dask.to_dask(self._snapshot(), self._name, chunks)

    def lazy(self) -> Expression:
        """The array as it is now, as an expression, whose selections, reductions and products also wait."""
        if isinstance(snapshot := self._whole(), ItemSnapshot):
            from arraystore.face.functions.items import ItemExpression
            from arraystore.ops.expressions.coded import Coded

            return ItemExpression(Coded.of(snapshot))
        return expression_of(snapshot)

    @property
    def _items(self) -> Expression | None:
        return self.lazy() if self._schema.holds else None

    @property
    def T(self) -> Any:
        """The transpose, as an expression. Products such as `x.T @ u` are computed at once."""
        return self.lazy().T if self._schema.holds else super().T

    def __len__(self) -> int:
        if not (shape := self.shape):
            raise TypeError("len() of unsized object")
        return shape[0]

    def __getitem__(self, key: Key) -> Any:
        # A cached cell takes a microsecond or two, and each call would add a twentieth. So a read whose record
        # exists is noted here, and only the others go through `access`.
        session, name = self._session, self._name
        if type(key) is Expression and key.dtype == bool and key.ndim:
            return self.lazy()[key].compute()
        if (
            "xarray" in sys.modules
            and (part := neighbours.lazy_part(self, key, sys._getframe().f_back)) is not None
        ):
            return part
        if (
            key is ... or (type(key) is slice and key.start is key.stop is key.step is None and self.ndim)
        ) and (values := access.everything(session, name)) is not None:
            return values
        if session.transactions and (txn := session.current()):
            reads, draft = txn.own_reads.get(name), txn.drafts.get(name)
            if reads is None or txn.is_shared or (draft and draft.entry.schema.shape != reads.shape):
                return access.noted(session, name, key)
            if draft and (cell := access.single_cell(txn, name, key)):
                reads.note_cell(cell)
                return draft.cell(cell)
            snapshot = txn.snapshot(name)
        elif not session.writable:
            reads, snapshot = None, session.snapshots.get(name) or session.snapshot(name)
        else:
            try:
                reads, snapshot = session.remembered.newest[name], session.snapshots[name]
            except KeyError:  # it is the first read here, or the handle is closed
                reads = None
            if reads is None or reads.entry is not snapshot.origin.entry:
                return access.noted(session, name, key)
        if type(key) is tuple and (value := snapshot.resident.cell(key)) is not None:
            if reads is not None and not reads.whole:
                if len(reads.cells) < MOST_KEYS:
                    reads.cells.append(key)
                else:
                    reads.note_cell(key)
            return value
        if reads is None or reads.whole:
            return snapshot.index(key)
        try:
            value = snapshot.index(key)
        except IndexError:
            reads.length += 1
            raise
        reads.note(key, type(value) is snapshot.scalar)
        return value

    def __setitem__(self, key: Key, value: object) -> None:
        txn = self._session.current() if type(value) in _SCALARS else None
        if txn and (cell := access.single_cell(txn, self._name, key)):
            return txn.assign_cell(self._name, cell, value)
        author = neighbours.author_of_write(sys._getframe().f_back)
        if type(value) in _SCALARS and not (txn or author):
            from arraystore.write import shortcuts

            if shortcuts.assign_cell(self._session, self._name, key, value):
                return
        if type(key) is Expression and key.dtype == bool and key.ndim and _is_scalar(value):
            from arraystore.engine import stream

            self._assign(key._stream(), value, stream.masked_writes, _lineage(key))
        else:
            if isinstance(value, Array | Expression) and CODED in self._schema.owns:
                _check_codes(self.lazy()[key], value)
            inputs = [*_lineage(key).inputs, *_lineage(value).inputs]
            self._assign(key, value, assignment.writes, Lineage(inputs), author)

    def _assign(
        self,
        key: object,
        value: object,
        plan: assignment.Plan,
        lineage: Lineage,
        author: Thread | None = None,
    ) -> None:
        from arraystore.write.statements import assign, is_masked

        masked = is_masked(key, plan)
        if isinstance(key, Array | Expression):
            key = _frozen(key) if masked else np.asarray(key)
        assign(self._session, self._name, key, _frozen(value), plan, lineage, author, masked=masked)

    def sort(self, axis: int = -1, kind: Any = None, *, stable: bool | None = None) -> None:
        """Sort in place, in one commit. An axis with labels or coded columns is refused, as those would not move."""
        from arraystore.write.names import axis_of

        own = self._whole()
        along = axis_of(self.dims, axis)
        if labels_of(own, along) is not None or (along == 1 and CODED in own.schema.owns):
            raise UnsupportedError(
                f"sorting would part the values from the labels or categories of axis {along}; "
                "save x.lazy()[order] with overwrite=True, which moves both"
            )
        super().sort(along, kind, stable=stable)

    def _overwrite(self, values: object) -> None:
        author = neighbours.author_of_write(neighbours.first_outsider(sys._getframe()))
        self._assign(..., values, assignment.writes, Lineage(_lineage(values).inputs), author)

    def __delitem__(self, key: Key) -> None:
        raise UnsupportedError(
            "cells cannot be deleted; assign the fill value, resize, or save the rows to keep with overwrite=True"
        )

    def __iter__(self) -> Iterator[Any]:
        snapshot, length = self._whole(), len(self)
        if self.sparse:
            return (snapshot[row] for row in range(length))
        if isinstance(snapshot, ItemSnapshot):
            return (row for batch in decoded(snapshot, snapshot.codes) for row in batch)
        step = max(_ITERATION_BYTES * length // max(nbytes_of(snapshot), 1), 1)
        return (row for start in range(0, length, step) for row in snapshot[start : start + step])

    def cells(
        self, order: "str | BTree | CellOrder | None" = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The cells whose bits differ from the fill value, each once, as the array is at this call.

        Parameters
        ----------
        order
            None for storage order, which reads each page once. Or "row", "column", "z", a registered name, a
            `BTree` for the order of its keys, or an object such as a registered factory returns. Those may
            sort through a temporary file.

        Yields
        ------
        coords, values
            An (n, ndim) int64 array, and the n values. The budget sets the size of a batch.
        """
        from arraystore.face import cells

        if self._schema.holds:
            self._view()  # which refuses it
        return cells.cells(self._session, self._name, order)

    def append(self, rows: object, at: int | None = None, *, labels: object = None) -> int:
        """Add rows, or one row, at the end of the first axis, and return the index of the first.

        Parameters
        ----------
        rows
            A cast to the array's dtype may round floats, but is refused if it changes values otherwise.
            Masked floats become NaN. A data frame's columns are matched by name to the labels of axis 1.
            So are those of a stored array or an expression, if it has the same labels in another order.
            The matrix of a table also takes a file's path, and then grows with the table's other arrays and
            categories, as in `Store.append`.
        at
            Raise `ConflictError` unless the array has exactly this length, which makes a retry safe.
        labels
            Of the new rows, if the first axis has labels. By default, those of a stored array or an expression.

        Returns
        -------
        int
            Inside a transaction, an object that acts as one. If it is used before the commit, the transaction
            conflicts with another writer's append. Otherwise the rows move up, and it then says where they are.
        """
        from arraystore.write.statements import append

        if labels is None and type(rows) is not np.ndarray and self._takes_table(rows):
            work = partial(collections.handler("tables").append_to, self, rows, at)
            start = collections.append_rows(self._session, work)
            return start if self._session.current() else int(start)
        own = None
        if isinstance(rows, Array | Expression) and rows.ndim == self.ndim:
            rows, own = _matched(self, rows)
        return append(self._session, self._name, _frozen(rows), at, _frozen(labels), own)

    def _takes_table(self, rows: object) -> bool:
        entry = self._session.entry(self._name)
        if len(entry.schema.shape) != 2 or entry.schema.holds or not collections.is_table(rows, or_file=True):
            return False
        return TABLE in entry.attrs or bool(entry.schema.owns) or not collections.is_table(rows)

    def resize(self, shape: Lengths, *, labels: AxisLabels = None) -> None:
        """Change the length of any axes. Cells keep their indices, and new cells hold the fill value.

        An axis with labels that grows needs `labels`, a dict by axis of those of the new indices.
        Raises `ConflictError` if another writer has changed the array since the handle's version.
        """
        from arraystore.write import statements

        statements.resize(self._session, self._name, shape, _frozen_labels(labels))

    def stats(self) -> "ArrayStats":
        """Sizes, encodings and structure of the committed array."""
        from arraystore.upkeep import stats

        return stats.array_stats(self._session.head, self._name)

    def close(self) -> None:
        """Release the version, so that `vacuum` may remove it. A store that the array came from stays open."""
        if self._shared:
            self._session = Session(self._session.head, writable=False, fixed=True)
            self._shared = False
        self._session.close()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if refusals.is_scipy_product():
            return refusals.DECLINED
        if copy is False:
            raise ValueError("a stored array cannot be viewed without a copy")
        if self.sparse and self.ndim > 1:
            refusals.refuse_sparse_to_sklearn("x[...]")
        check_loadable(self.nbytes, "write x[...]")
        if self._schema.holds:
            return np.asarray(self.lazy().toarray(), dtype)
        values = access.everything(self._session, self._name)
        return np.asarray(answers.read(self._view(), ...) if values is None else values, dtype)

    @property
    def nbytes(self) -> int:
        """The size of the values in memory, or about that for texts and sequences. `stats` gives the size on disk."""
        return nbytes_of(self._session.snapshot(self._name)) if self._schema.holds else super().nbytes

    def toarray(self) -> np.ndarray:
        """The values as a NumPy array, even if they are sparse, and whatever their size. Sequences are objects."""
        if self.ragged:
            return np.fromiter(self[...], object)
        return self[...] if self._schema.holds else super().toarray()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError("the truth value of an array with other than one element is ambiguous")
        return bool(np.asarray(self))

    def __repr__(self) -> str:
        try:
            nbytes = self.nbytes if self._schema.holds else self._schema.nbytes
            size = "sparse" if self.sparse else format_bytes(nbytes)
            kind = "ragged " * self.ragged + str(self.dtype)
            state = f"{self._schema.shape} {kind}, {size}, {self.layout}, version {self.version}"
            state += f", {self.precision} bits" if self.precision else ""
        except Error:
            state = "closed" if self._session.closed else "deleted"
        mode = "r+" if self._session.writable else "r"
        return f"<arraystore.Array {self._name!r} {state}, mode {mode!r}, at {self.path!r}>"

    def __str__(self) -> str:
        from arraystore.face.corners import corners
        from arraystore.ops.expressions.coded import Coded

        try:
            return f"{self!r}\n{corners(Coded.of(self._session.snapshot(self._name)))}".rstrip()
        except Error:  # closed or deleted, as the `repr` says
            return repr(self)

    @property
    def _schema(self) -> Schema:
        return self._session.entry(self._name).schema

    @property
    def _base(self) -> Head:
        return txn.base if (txn := self._session.current()) else self._session.head

    def _view(self) -> Snapshot:
        """The array as this thread sees it now, with its transaction's writes."""
        if (snapshot := access.whole(self._session, self._name)).schema.holds:
            raise UnsupportedError(
                f"array {self._name!r} holds {'sequences' if self.ragged else 'texts'}, and this needs an array "
                "of numbers; index it, and work on what that gives"
            )
        return snapshot

    def _whole(self) -> Snapshot:
        """`_view`, for a caller that also takes texts and sequences."""
        return access.whole(self._session, self._name)

    def _source(self, client: object = None) -> "Source":
        from arraystore.engine.sources.of_nodes import stored_source

        return stored_source((self if client is None else self.on(client))._view())

    def _snapshot(self) -> Snapshot:
        """A view that can outlive any transaction."""
        snapshot = self._view()
        if snapshot.reopen is None:
            raise InvalidError(f"array {self._name!r} has uncommitted writes; end the transaction first")
        return snapshot


def _save_like(path: Location, data: object, options: dict[str, Any], made_from: Lineage | None) -> Array:
    name, progress = options.pop("name", DEFAULT_NAME), options.pop("progress", None)
    return created(path, new_array(path, name, data, progress, options, made_from))


def _functions() -> ModuleType:
    from arraystore.face import functions

    return functions


Arithmetic._save_like = staticmethod(_save_like)
Methods._functions = staticmethod(_functions)


def new_array(
    target: Location | Session,
    name: str,
    data: object,
    progress: Progress | None,
    options: Mapping[str, object],
    made_from: Lineage | None = None,
) -> "NewArray":
    from arraystore.write.new_array import NewArray, store_id_at

    def store_id() -> str | None:
        return target.head.version.store_id if isinstance(target, Session) else store_id_at(target)

    if "labels" in options:
        options = {**options, "labels": _frozen_labels(options["labels"])}
    if type(data) is np.ndarray and made_from is None:
        return NewArray.of(name, data, None, progress, options, Lineage(), store_id)
    made_from = made_from or _lineage(data)
    attrs, names = data.attrs if isinstance(data, Array) else None, _names(data, made_from, options)
    if neighbours.is_dask(data):
        from arraystore.integrations import dask

        data = dask.as_source(data)
    else:
        data = _frozen(data)
    return replace(NewArray.of(name, data, attrs, progress, options, made_from, store_id), names=names)


def _names(data: object, lineage: Lineage, given: Container[str]) -> "Names":
    """What the data brings."""
    from arraystore.write.names import Names

    if not isinstance(data := neighbours.unwrapped(data), Expression):
        found = (Names.of(each, lineage.descent(each)) for each in lineage.inputs)
        return next(filter(None, found), Names())
    from arraystore.ops.expressions import names

    node = data._cells._node
    labels = {axis: own for axis in range(node.ndim) if (own := names.labels_of(node, axis))}
    return Names(names.dims_of(node), labels, {} if "categories" in given else names.categories_of(node))


def _frozen(value: object) -> object:
    """A stored array or an expression as a source of its present values, which no write can change."""
    if isinstance(value, Expression):
        return value._stream()
    if is_tensor(value):
        return from_tensor(value)
    return value._whole() if isinstance(value, Array) else value


def _frozen_labels(labels: object) -> object:
    if isinstance(labels, Mapping):
        return {axis: _frozen(each) for axis, each in labels.items()}
    return list(map(_frozen, labels)) if isinstance(labels, list | tuple | Labels) else labels


def _is_scalar(value: object) -> bool:
    return type(value) in _SCALARS or isinstance(value, str | None)


def _matched(table: Array, rows: Array | Expression) -> tuple[Array | Expression, object]:
    """Rows to append, with their columns in the table's order, and their labels."""
    from arraystore.ops.expressions import names
    from arraystore.write import frames

    own = table._session.snapshot(table._name)
    ours = labels_of(own, 1) if table.ndim > 1 else None
    if ours is not None and (theirs := rows.labels[1]) is not None:
        order = frames.order_of(list(theirs), list(ours[...]))
        rows = rows.lazy()[:, order] if order and order != sorted(order) else rows
    node = rows.lazy()._cells._node
    if categories := categories_of(own):
        names.check_codes_agree(names.categories_of(node), categories, "append a data frame, or recode them")
    return rows, names.labels_of(node, 0) if table.ndim and labels_role(0) in own.schema.owns else None


def _check_codes(cells: Expression, values: Array | Expression) -> None:
    """Refuse codes that would stand for other texts in these cells."""
    from arraystore.ops.expressions import names

    ours, theirs = (names.categories_of(each.lazy()._cells._node) for each in (cells, values))
    if ours and cells.ndim == values.ndim:
        names.check_codes_agree(theirs, ours, "recode them, or assign a NumPy array of the codes")


def _lineage(data: object) -> Lineage:
    data = neighbours.unwrapped(data)
    if isinstance(data, Array):
        return Lineage([data._whole()], lambda x: Descent.permuting(x.shape, range(len(x.shape))))
    if isinstance(data, Expression):
        from arraystore.ops.expressions.names import lineage_of

        return lineage_of(data._cells._node)
    if neighbours.is_dask(data):
        return Lineage([each for source in neighbours.dask_sources(data) for each in _lineage(source).inputs])
    read = getattr(data, "_snapshot", None)  # by a reader of `to_dask`
    return Lineage([read] if isinstance(read, Snapshot) else ())


def created(path: Location, new: "NewArray") -> Array:
    return Array(new.create_at(path), new.name, shared=False)


class OuterIndex:
    """What `Array.oindex` gives: index it to read or write."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: Key) -> Any:
        return access.outer(self._array._session, self._array.name, key)

    def __setitem__(self, key: Key, value: object) -> None:
        self._array._assign(key, value, assignment.outer_writes, _lineage(value))
