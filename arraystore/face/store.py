"""`Store`, and the functions that open one for a single array."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.face import collections
from arraystore.face.array import Array, created, new_array
from arraystore.face.handle import Handle
from arraystore.layouts.registry import check_fits
from arraystore.model.conventions import DIMENSIONS, TABLE, XARRAY
from arraystore.model.owned import listed
from arraystore.model.schema import OrderName
from arraystore.model.tensors import from_tensor, is_tensor
from arraystore.read.catalog.options import DEFAULT_NAME
from arraystore.read.head import list_names, no_such_array
from arraystore.runtime.errors import NotFoundError, UnsupportedError
from arraystore.runtime.exports import optional_import
from arraystore.runtime.progress import Progress
from arraystore.storage.disk.local import Location, files_at
from arraystore.storage.history.withdrawal import withdrawn_on_failure
from arraystore.write.save_options import (
    UNSET,
    AxisLabels,
    Categories,
    CodecOption,
    Dims,
    EncodingOption,
    LayoutOption,
    Lengths,
    NoOptions,
    SaveOptions,
    Unset,
)
from arraystore.write.sessions.session import Session

if TYPE_CHECKING:
    import anndata
    import pandas
    import xarray

    from arraystore.upkeep.stats import StoreStats
    from arraystore.write.new_array import NewArray

_NAMING = ("dims", "labels", "categories")
_OPTIONS = {*SaveOptions.__annotations__, "shape", "dtype", "ragged"} - {"name"}
_NO_OPTIONS = {"sparse": None, "ragged": False, "overwrite": False, "keep": None}


class Store(Handle):
    """Named arrays that share one version and one transaction.

    Parameters
    ----------
    path
        The store's folder, or an `s3://` URL or `S3`.
    mode
        "r" to read, "r+" to write as well, "a" to create the store too if it is not there.
    version
        A version number or tag to read, instead of the newest. Such a handle is read-only, except that
        with mode "r+" it can `restore`, even if the newest version is damaged.
    """

    def __init__(
        self, path: Location, mode: Literal["r", "r+", "a"] = "r", *, version: int | str | None = None
    ) -> None:
        self._session = Session.open(path, mode, version, ("r", "r+", "a"))
        self._name = None

    @classmethod
    def _of(cls, session: Session) -> "Store":
        store = cls.__new__(cls)
        store._session, store._name = session, None
        return store

    def save(
        self,
        name: str,
        data: object,
        *,
        dtype: DTypeLike | Unset = UNSET,
        shape: Lengths | Unset = UNSET,
        layout: LayoutOption | Unset = UNSET,
        sparse: bool | None = None,
        tile: Lengths | Unset | None = UNSET,
        order: OrderName | Unset | None = UNSET,
        encoding: EncodingOption | Unset = UNSET,
        interleave: Sequence[int] | Unset | None = UNSET,
        codec: CodecOption | Unset = UNSET,
        fill_value: object = UNSET,
        ragged: bool = False,
        dims: Dims | Unset = UNSET,
        labels: AxisLabels | Unset = UNSET,
        categories: Categories | Unset = UNSET,
        attrs: Mapping[str, object] | Unset | None = UNSET,
        overwrite: bool = False,
        keep: int | None = None,
        progress: Progress | None = None,
        **options: Unpack[NoOptions],
    ) -> Array:
        """Store `data` as a new array called `name`. The keywords are those of `arraystore.save`."""
        given = _given(locals())
        data = from_tensor(data) if is_tensor(data) else data
        if type(data) is not np.ndarray and (saver := collections.saver_of(data)):
            with collections.one_commit(self._session, "save"):
                saver.save(self, name, data, progress, given)
        elif not (
            given == _NO_OPTIONS and progress is None and _bulk().save_small(self._session, name, data)
        ):
            new_array(self._session, name, data, progress, given).create(self._session)
        return Array(self._session, name, shared=True)

    def create(
        self,
        name: str,
        shape: Lengths,
        dtype: DTypeLike = "float64",
        *,
        layout: LayoutOption = "fragments",
        sparse: bool | None = None,
        tile: Lengths | None = None,
        order: OrderName | None = None,
        encoding: EncodingOption = "auto",
        interleave: Sequence[int] | None = None,
        codec: CodecOption = "auto",
        fill_value: object = None,
        ragged: bool = False,
        dims: Dims = None,
        labels: AxisLabels = None,
        categories: Categories = None,
        attrs: Mapping[str, object] | None = None,
        overwrite: bool = False,
        keep: int | None = None,
        **options: Unpack[NoOptions],
    ) -> Array:
        """Add an array that holds only its fill value. The keywords are those of `arraystore.create`."""
        _empty(name, _given(locals())).create(self._session)
        return Array(self._session, name, shared=True)

    def update(self, collection: object) -> None:
        """Store every part of a collection, in one commit.

        Parameters
        ----------
        collection
            A dict, such as a `state_dict`, of arrays, tensors, numbers, None, texts and bytes, and of dicts, lists
            and tuples of those. An array is named by the path of its keys, as in "model/fc.weight". As in
            `dict.update`, each key that is given replaces all that it held, and the other keys stay.
            A data frame, an Arrow table or the path of a CSV or Parquet file replaces the table "data".
            An xarray Dataset's variables replace the arrays of their names, and must fit the others on their axes.
            An AnnData, backed or not, replaces the one that the store holds.
        """
        handler = collections.handler_of(collection)
        with collections.one_commit(self._session, "update"):
            handler.update(self, collection)

    def append(self, collection: object, *, dim: str | None = None) -> None:
        """Add a collection's parts to the ends of the arrays with the same names, in one commit.

        Parameters
        ----------
        collection
            Of a kind that `update` takes. A table's columns are matched by name, and new texts join the categories.
            A Dataset has every variable on the axis `dim`. Its other coordinates must equal the store's.
            An AnnData's genes are matched by name, and new ones come last.
        dim
            The name of the axis that grows.
        """
        handler = collections.handler_of(collection)
        work = partial(handler.append, self, collection, dim)
        if handler.__name__.endswith(".nested"):  # a dict may hold iterators, which cannot be read again
            with collections.one_commit(self._session, "append"):
                return work()
        collections.append_rows(self._session, work)

    def to_dict(self, *, framework: Literal["numpy", "torch"] = "numpy") -> dict[Any, Any]:
        """Load the whole store: the dicts that `update` was given, and any other array under its name.

        Parameters
        ----------
        framework
            With "torch", arrays of numbers come as tensors on the CPU.
        """
        return collections.handler("nested").to_dict(self, framework)

    def to_pandas(self, name: str | None = None) -> "pandas.DataFrame":
        """Load a table, with its columns in their order and dtypes, and its index.

        Parameters
        ----------
        name
            Its matrix, or any other matrix or vector. By default "data", or else the store's only table.
        """
        return collections.handler("tables").to_pandas(self, name)

    def to_xarray(self, *, drop_variables: str | Iterable[str] | None = None) -> "xarray.Dataset":
        """This version as a lazy Dataset: a variable for each array, and a coordinate for each axis with labels.

        Parameters
        ----------
        drop_variables
            Those to leave out.
        """
        with optional_import("this needs the xarray package", "xarray", "xarray"):
            return collections.handler("xarray.reader").to_xarray(self, drop_variables)

    def to_anndata(self, rows: slice | ArrayLike | None = None) -> "anndata.AnnData":
        """Load the AnnData that the store holds. Sparse matrices come as CSR.

        Parameters
        ----------
        rows
            The cells to load: a slice, positions, a mask or names. By default, all.
        """
        return collections.handler("anndata").to_anndata(self, rows)

    def stats(self) -> "StoreStats":
        """Sizes of the store and of each committed array, and what `compact` and `vacuum` would gain."""
        from arraystore.upkeep import stats

        return stats.store_stats(self._session.head, advised=not self._session.fixed)

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise no_such_array(self.path, name, list(self._session.catalog().arrays))
        return Array(self._session, name, shared=True)

    def __setitem__(self, name: str, data: object) -> None:
        if isinstance(data, Array) and (data._session, data.name) == (self._session, name):
            return  # the last step of `store[name] *= 2`
        raise UnsupportedError(
            f"an array cannot be assigned; call save({name!r}, data), with overwrite=True to replace one"
        )

    def __delitem__(self, name: str) -> None:
        from arraystore.write import statements

        statements.delete(self._session, name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name.isprintable() and name in self._session.names(name)

    def __iter__(self) -> Iterator[str]:
        return iter(listed(self._session.names()))

    def __len__(self) -> int:
        return len(listed(self._session.names()))

    def __repr__(self) -> str:
        names = [] if self._session.closed else list(self._session.catalog().arrays)
        state = "closed" if self._session.closed else f"version {self.version}, arrays {list_names(names)}"
        return (
            f"<arraystore.Store {state}, mode {'r+' if self._session.writable else 'r'!r}, at {self.path!r}>"
        )


def save(
    path: Location,
    data: object,
    *,
    name: str = DEFAULT_NAME,
    dtype: DTypeLike | Unset = UNSET,
    shape: Lengths | Unset = UNSET,
    layout: LayoutOption | Unset = UNSET,
    sparse: bool | None = None,
    tile: Lengths | Unset | None = UNSET,
    order: OrderName | Unset | None = UNSET,
    encoding: EncodingOption | Unset = UNSET,
    interleave: Sequence[int] | Unset | None = UNSET,
    codec: CodecOption | Unset = UNSET,
    fill_value: object = UNSET,
    ragged: bool = False,
    dims: Dims | Unset = UNSET,
    labels: AxisLabels | Unset = UNSET,
    categories: Categories | Unset = UNSET,
    attrs: Mapping[str, object] | Unset | None = UNSET,
    overwrite: bool = False,
    keep: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[NoOptions],
) -> Array:
    """Stream `data` into a new array, in a new or existing store, and return the array, writable.

    Parameters
    ----------
    path
        The store's folder, or an `s3://` URL or `S3`.
    data
        An ndarray, a memmap, a SciPy sparse array, an `Array`, an `Expression`, a Dask array, a tensor that
        offers DLPack, or anything with a shape, a dtype and slicing.
        With `shape=`, an iterable of (coordinates, values) batches in any order.
        Coordinates are an (n, ndim) array or a tuple of one array for each axis. Values given for one cell
        are summed. Texts, or an iterator of texts or of batches of them, make a text array.
        A data frame or an Arrow table makes this its matrix, beside an array for each column that cannot share it.
        A DataArray brings its dims, labels and attributes, and an array for each of its other coordinates.
    name
        The array's name in the store.
    dtype
        A cast that may round floats, but not otherwise change values. By default, the data's dtype.
    shape
        The array's shape, if `data` is an iterable of batches.
    layout
        "fragments" (the default), "btree", "labtree" or "atmatrix", or a `Fragments`, `BTree`, `LABTree` or
        `ATMatrix` with settings.
    sparse
        Store only the cells that are not zero, and read them as SciPy arrays. By default, as the data is.
    tile
        The shape of the unit of writing and parallel work. By default, a few MiB of whole rows.
    order
        Of the cells in a tile: "row" (the default), "column" or "z". For a tree, the order of its keys.
    encoding
        The light form that the pool holds and kernels compute on: "auto" (the default), an encoding's name, or
        a workload to choose for: "size", "products" or "rows". To round floats as they are written, a `Lossy`
        or the name of one of its formats, such as "float16" or "int8".
    interleave
        For the "alto" encoding, the axis that gives each bit of a cell's key, lowest bit first.
    codec
        Compression on disk: "auto" (the default), None, a name such as "entropy" or "shuffle+lz4", or a
        numcodecs codec.
    fill_value
        What unwritten cells hold. By default, that of a stored array that is copied, or else zero.
    ragged
        The data is sequences of different lengths, in a list or an iterator.
    dims, labels, categories
        A name for each axis; a dict of labels by axis; a dict of texts by the label of a coded column.
        By default, those of a stored array or an expression. None gives none.
    attrs
        JSON attributes. By default, those of a stored array that is copied.
    overwrite
        Replace an array of that name, in a new version. Otherwise it is an error. If the data is made from that
        array, each keyword that is left out keeps the array's setting, where it still applies. To go back to a
        default, give it, as in `tile=None` or `encoding="auto"`.
    keep
        A policy for the whole store: each commit vacuums all but this many versions. It is refused if it would
        shorten the history of other arrays; `Store.keep` sets it for them all.
    progress
        Called with the raw bytes done and their total.
    """
    if hasattr(path, "shape"):
        raise UnsupportedError("save takes the store's path first, and then the data")
    given = _given(locals())
    if type(data) is np.ndarray or not collections.saver_of(data):
        return created(path, new_array(path, name, data, progress, given))
    with withdrawn_on_failure(files := files_at(path)):
        session = Session.open(files, "a", None, ("a",))
        try:
            Store._of(session).save(name, data, progress=progress, **given)
        except BaseException:
            session.head.pin.release()  # the traceback would keep it
            raise
    return Array(session, name, shared=False)


def create(
    path: Location,
    shape: Lengths,
    dtype: DTypeLike = "float64",
    *,
    name: str = DEFAULT_NAME,
    layout: LayoutOption = "fragments",
    sparse: bool | None = None,
    tile: Lengths | None = None,
    order: OrderName | None = None,
    encoding: EncodingOption = "auto",
    interleave: Sequence[int] | None = None,
    codec: CodecOption = "auto",
    fill_value: object = None,
    ragged: bool = False,
    dims: Dims = None,
    labels: AxisLabels = None,
    categories: Categories = None,
    attrs: Mapping[str, object] | None = None,
    overwrite: bool = False,
    keep: int | None = None,
    **options: Unpack[NoOptions],
) -> Array:
    """Make an array that holds only its fill value, and return it, writable. Unwritten cells cost nothing.

    Parameters
    ----------
    path
        The store's folder, or an `s3://` URL or `S3`. The store is created if need be.
    shape, dtype
        As in NumPy.
    name
        The array's name in the store.
    layout
        "fragments", "btree", "labtree" or "atmatrix", or a `Fragments`, `BTree`, `LABTree` or `ATMatrix`.
    sparse
        Store only the cells that are not zero, and read them as SciPy arrays.
    tile
        The shape of the unit of writing and parallel work. By default, a few MiB of whole rows.
    order
        Of the cells in a tile: "row" (the default), "column" or "z". For a tree, the order of its keys.
    encoding
        The light form that the pool holds and kernels compute on: "auto", an encoding's name, or
        a workload to choose for: "size", "products" or "rows". To round floats as they are written, a `Lossy`
        or the name of one of its formats, such as "float16" or "int8".
    interleave
        For the "alto" encoding, the axis that gives each bit of a cell's key, lowest bit first.
    codec
        Compression on disk: "auto", None, a name such as "entropy" or "shuffle+lz4", or a numcodecs codec.
    fill_value
        What unwritten cells hold. By default, zero.
    ragged
        Make `shape[0]` empty sequences. Any further lengths are the shape of their elements.
    dims, labels, categories
        A name for each axis; a dict of labels by axis; a dict of texts by the label of a coded column.
    attrs
        JSON attributes.
    overwrite
        Replace an array of that name, in a new version. Otherwise it is an error.
    keep
        A policy for the whole store: each commit vacuums all but this many versions. It is refused if it would
        shorten the history of other arrays; `Store.keep` sets it for them all.
    """
    return created(path, _empty(name, _given(locals())))


@cache
def _bulk() -> ModuleType:
    from arraystore.write import bulk

    return bulk


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a call was given, out of its `locals()`. Misspelt ones stay in, to be refused by name."""
    known = {key: value for key, value in arguments.items() if value is not UNSET and key in _OPTIONS}
    return known | arguments["options"]


def _empty(name: str, options: dict[str, Any]) -> "NewArray":
    from arraystore.write.new_array import NewArray

    options = {key: value for key, value in options.items() if value is not None or key not in _NAMING}
    return NewArray.empty(name, options.pop("shape"), options.pop("dtype"), **options)


def _is_main(session: Session, names: list[str]) -> bool:
    """Whether the other arrays only go with "data", as a table's columns and a DataArray's coordinates do."""
    notes = session.catalog().attrs.get(XARRAY)
    notes = (
        {name: note for name, note in notes.items() if isinstance(note, dict)}
        if isinstance(notes, dict)
        else {}
    )
    is_data_array = all("coordinate" in notes.get(name, ()) for name in names if name != DEFAULT_NAME)
    return is_data_array or TABLE in session.entry(DEFAULT_NAME).attrs


def open(
    path: Location,
    mode: Literal["r", "r+"] = "r",
    *,
    name: str | None = None,
    version: int | str | None = None,
) -> Array:
    """Open an array.

    Parameters
    ----------
    path
        The store's folder, or an `s3://` URL or `S3`.
    mode
        "r" to read, "r+" to write as well.
    name
        Needed only if the store has several arrays, and is not one table, DataArray or AnnData.
    version
        A version number or tag to read, instead of the newest. Such a handle is read-only.
    """
    session = Session.open(path, mode, version, ("r", "r+"))
    if name is None:
        names = listed(session.catalog().arrays)
        if DEFAULT_NAME in names and len(names) > 1 and _is_main(session, names):
            names = [DEFAULT_NAME]
        elif "X" in names and session.entry("X").attrs.get(DIMENSIONS) in (["obs", "var"], ("obs", "var")):
            names = ["X"]
        if len(names) != 1:
            found = f"the arrays {list_names(names)}; choose one with name=" if names else "no arrays"
            raise NotFoundError(f"{session.repo.location} holds {found}")
        name = names[0]
    elif name not in listed([str(name)]):
        raise no_such_array(session.repo.location, name, list(session.catalog().arrays))
    check_fits(session.entry(name).schema)
    return Array(session, name, shared=False)
