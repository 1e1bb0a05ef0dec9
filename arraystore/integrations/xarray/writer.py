"""Datasets and DataArrays into a store. The caller has a transaction open.

Each variable becomes an array, except that the coordinate of an axis becomes the labels of the arrays on that axis.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends.api import DATAARRAY_VARIABLE

from arraystore.face import neighbours
from arraystore.face.array import Array
from arraystore.face.expression import Expression
from arraystore.face.store import DEFAULT_NAME, Store
from arraystore.integrations.xarray.notes import Note, form_of, joined_attrs, notes_in, split_attrs, to_store
from arraystore.integrations.xarray.reader import Part, axes_of, decoded, parts_of, same
from arraystore.model import texts
from arraystore.model.conventions import CODING, COLUMNS, DIMENSIONS, XARRAY
from arraystore.model.dtypes import exact_cast
from arraystore.model.selection import Region
from arraystore.read.head import list_names
from arraystore.read.names import labels_of
from arraystore.read.retiler import Chunked
from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.progress import Progress

_MEANING = ("units", "calendar", *CODING)  # attributes without which the same numbers are other values


def update(store: Store, given: xr.Dataset | xr.DataArray) -> None:
    if isinstance(given, xr.DataArray):
        if given.name is None or given.name in given.coords:
            return save(store, _name_of(given), given, None, {"overwrite": True})
        given = given.to_dataset()
    notes = notes_in(store.attrs)
    with _naming("the Dataset"):
        attrs, note = split_attrs(given.attrs)
    kept = {key: node for key, node in notes.get("", {}).get("attrs", {}).items() if key not in given.attrs}
    if stale := [key for key in given.attrs if key not in attrs and key != XARRAY and key in store.attrs]:
        store._session.run("attrs", lambda txn: txn.change_attrs(None, {}, stale))
    store.attrs.update(attrs)
    notes[""] = {"attrs": kept | note.get("attrs", {})}
    _write(store, given, notes, lambda name: {"overwrite": True})


def save(
    store: Store, name: str, given: xr.DataArray, progress: Progress | None, options: Mapping[str, Any]
) -> None:
    """The options are for the array itself. Under the default name, xarray still sees it under its own."""
    if name in given.coords and not given.variable.identical(given.coords[name].variable):
        raise InvalidError(f"{name!r} names a coordinate of the DataArray; save it under another name")
    dataset = given.coords.to_dataset() if name in given.coords else given.to_dataset(name=name)
    notes, overwrite = notes_in(store.attrs), options.get("overwrite", False)
    parts = parts_of([store[each] for each in given.coords if each != name and each in store], notes)
    shared = [each for each, part in parts.items() if _equal(part.variable(), given.coords[each].variable)]

    def options_for(each: str) -> dict[str, Any]:
        return (
            {**options, "progress": progress} if each == name else {"overwrite": overwrite or each in shared}
        )

    others = [each for each in store if each != name and each not in given.coords] if notes else []
    if overwrite and name in notes and all("coordinate" in notes.get(each, ()) for each in others):
        while others:  # coordinates of the DataArray that is replaced
            del store[others.pop()]
    own = DATAARRAY_VARIABLE if given.name is None else given.name
    is_free = name == DEFAULT_NAME and own != name and isinstance(own, str) and own not in given.coords
    _write(store, dataset, notes, options_for, {name: own if is_free else name})


def _name_of(given: xr.DataArray) -> Any:
    return DEFAULT_NAME if given.name is None else given.name


def _write(
    store: Store,
    dataset: xr.Dataset,
    notes: dict[str, Note],
    options_for: Callable[[str], dict[str, Any]],
    alone: Mapping[str, str] | None = None,
) -> None:
    """`alone` has the array that `save` was called for, and its variable's name. It need not fit other arrays."""
    variables, indexes = _variables(dataset), _indexes(dataset)
    used = {dim for name, each in variables.items() for dim in each.dims if dim != name}
    renamed = [store[name] for name, note in notes.items() if "name" in note and name in store and not alone]
    names = {name: part.array.name for name, part in parts_of(renamed, notes).items()}
    others = set(store) - {*variables, *names.values()} if notes.keys() & dataset.coords.keys() else ()
    for dim in {dim for each in others for dim in store[each].dims if dim} & notes.keys() & variables.keys():
        with _naming(f"beside the other arrays on that axis, {dim!r}"):  # they share its note
            shown = store[dim].attrs.asdict() if dim in store else {}
            _check_meaning(variables[dim], joined_attrs(shown, notes[dim], has_array=dim in store))
            _fitted(variables[dim], dict(notes[dim]))
    labels: dict[str, np.ndarray] = {}
    for name, variable in dataset.variables.items():
        is_labels = variable.dims == (name,) and name in used and name not in store
        with _naming(repr(name)):
            form = form_of(variable) if name in variables else {}
            note = {"dims": list(variable.dims)} | form | indexes.get(name, {})
            note |= split_attrs(_attrs(variable), has_array=name in variables and not is_labels)[1]
            if name in dataset.coords:
                note["coordinate"] = True
            if variable.dims == (name,) and name not in dataset.xindexes:
                note["index"] = False
            if (own := (alone or {}).get(name, name)) != (stored := names.get(name, name)):
                note["name"] = own
            notes[stored] = note
            if variable.dims == (name,) and name in used and name in variables:
                labels[name] = to_store(variable.values, form)
            if is_labels:
                variables.pop(name, None)
    for name, variable in variables.items():
        with _naming(repr(name)):
            data, options = _source(variable, notes[stored := names.get(name, name)]), options_for(name)
            options.setdefault("dims", variable.dims)
            options.setdefault("labels", [None if dim == name else labels.get(dim) for dim in variable.dims])
            attrs = split_attrs(_attrs(variable))[0]
            if attrs or not alone:  # or else those of an array that it is made from, as for any data
                options.setdefault("attrs", attrs)
            if "dtype" in notes[stored]:
                options.setdefault("dtype", texts.dtype_of(data) if type(data) is np.ndarray else data.dtype)
            store.save(stored, data, **options)
    _set_notes(store, notes)
    if not alone:
        parts = parts_of((store[name] for name in store), notes)
        dims = {*dataset.dims, *variables} & {dim for part in parts.values() for dim in part.dims}
        axes = {dim: parts[dim].variable() for dim in dims if dim in parts}
        remedy = "nothing was stored. Give all the arrays on that axis together, or delete the others first"
        axes_of(parts, decoded(axes, parts, {})[0], notes, dims, remedy)


def _set_notes(store: Store, notes: dict[str, Note]) -> None:
    if notes != store.attrs.get(XARRAY):
        with _naming("the attributes of the coordinates, and those that JSON lacks,"):
            store.attrs[XARRAY] = notes


def _attrs(variable: xr.Variable) -> Mapping[str, object]:
    """Without those that `xr.DataArray(x)` takes from a stored array, for which there are dims and labels."""
    is_copied = isinstance(variable._data, Array | Expression)
    return {k: v for k, v in variable.attrs.items() if not (is_copied and k in (DIMENSIONS, COLUMNS))}


def _variables(dataset: xr.Dataset) -> dict[str, xr.Variable]:
    """All but the tuples of a MultiIndex, whose levels are variables too."""
    for name in (*dataset.variables, *dataset.dims):
        if not (isinstance(name, str) and name):
            raise UnsupportedError(
                f"{name!r} cannot name a variable or an axis in a store; rename it to a text"
            )
    stacked = {name for name, note in _indexes(dataset).items() if "levels" in note}
    return {name: each for name, each in dataset.variables.items() if name not in stacked}


def _indexes(dataset: xr.Dataset) -> dict[str, Note]:
    notes: dict[str, Note] = {}
    for name, index in dataset.xindexes.items():
        if type(index) is xr.indexes.PandasMultiIndex:
            notes[index.dim] = {"levels": list(index.index.names)}
        elif type(index) is not xr.indexes.PandasIndex:
            raise UnsupportedError(
                f"the {type(index).__name__} of {name!r} cannot be stored; remove it with drop_indexes"
            )
        elif name != index.dim:
            notes[name] = {"index": True}
    return notes


@dataclass(frozen=True)
class _Sliced:
    """A variable that is not in memory, as `save` and `append` take it."""

    variable: xr.Variable
    convert: Callable[[np.ndarray], np.ndarray]
    dtype: np.dtype
    sequential = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.shape

    def __getitem__(self, key: object) -> np.ndarray:
        return self.convert(self.variable[key].values)


@dataclass(frozen=True)
class _Read(Chunked):
    _snapshot: object = None  # that it comes from, by which an overwrite knows what it rests on


def _source(variable: xr.Variable, form: Note) -> Any:
    data = variable._data
    if isinstance(data, Array | Expression) or (
        neighbours.is_dask(data) and variable.dtype.kind not in "OSUT"
    ):
        return data
    if hasattr(data, "__array_function__") and not (isinstance(data, np.ndarray) or neighbours.is_dask(data)):
        raise UnsupportedError(f"it holds a {type(data).__name__}; convert it with as_numpy()")
    if variable._in_memory or not variable.size:
        return to_store(variable.values, form)
    if "dtype" in form:
        dtype = variable.dtype if variable.dtype.kind == "T" else np.dtype("T")
        dtype = np.dtypes.StringDType(na_object=np.nan) if variable.dtype.kind == "O" else dtype
        return _Sliced(variable, partial(to_store, form=form), dtype)

    def read(region: Region) -> np.ndarray:
        key = tuple(map(slice, region.lo, region.hi))[: variable.ndim]
        return to_store(variable[key].values, form).astype(dtype, copy=False).reshape(region.shape)

    dtype = np.dtype(np.int64) if "calendar" in form else variable.dtype.newbyteorder("=")
    preferred = variable.encoding.get("preferred_chunks", {})
    chunks = tuple(map(preferred.get, variable.dims))
    # A store's chunks are only a size that suits Dask: it reads any region for about the cost of its cells.
    is_chunked = chunks and all(isinstance(side, int) for side in chunks) and "array" not in variable.encoding
    origin = getattr(neighbours.unwrapped(data), "_snapshot", None)
    return _Read(variable.shape, dtype, chunks if is_chunked else None, read, _snapshot=origin)


def append(store: Store, given: xr.Dataset | xr.DataArray, dim: str | None) -> None:
    """It reads neither the length nor the labels along `dim`, so other appenders only move its rows up."""
    if dim is None:
        raise InvalidError("name the axis that grows, as in append(dataset, dim='time')")
    notes = notes_in(store.attrs)
    parts = parts_of((store[name] for name in store), notes)
    dataset = given
    if isinstance(given, xr.DataArray):
        is_nameless = given.name is None and DATAARRAY_VARIABLE in parts
        dataset = given.to_dataset(name=DATAARRAY_VARIABLE if is_nameless else _name_of(given))
    along = {name: part for name, part in parts.items() if dim in part.dims}
    if not along and dim in dataset.dims and not parts.keys() & dataset.variables.keys():
        return update(store, given)
    variables = _variables(dataset)
    if dim not in dataset.dims and dim in variables:  # one step, as `isel(time=0)` leaves it
        grows = {dim, *along}
        variables = {n: v.set_dims((dim, *v.dims)) if n in grows else v for n, v in variables.items()}
    lengths = {part.snapshot.shape[part.dims.index(dim)] for part in along.values()}
    if len(lengths) != 1:
        found = f"differ in length along it: {list_names(list(along))}" if along else "have no such axis"
        raise InvalidError(f"nothing can be appended along {dim!r}, since the store's arrays {found}")
    if missing := [name for name in along if name not in variables]:
        raise InvalidError(f"the Dataset lacks {list_names(missing)}, which must grow along {dim!r} too")
    is_coded = not all(part.note for part in parts.values())
    wanted = {
        name: part for name, part in parts.items() if name in variables and (is_coded or name not in along)
    }
    stored = decoded({name: part.variable() for name, part in wanted.items()}, parts, {})[0]

    labelled = {
        (name, axis): each
        for name, part in along.items()
        for axis, each in enumerate(part.dims)
        if labels_of(part.snapshot, axis) is not None
        or (each == dim != name and dim not in parts and lengths == {0})
    }
    labels: dict[str, np.ndarray] = {}
    for name, variable in variables.items():
        with _naming(repr(name), "appended"):
            if name in labelled.values() and variable.dims == (name,):
                array, axis = next(key for key, each in labelled.items() if each == name)
                if (known := labels_of(along[array].snapshot, axis)) is not None:
                    _check_times(variable.dtype, known.dtype)
                    if name == dim:
                        _check_unrounded(variable, known.dtype)
                labels[name] = _fitted(variable, notes.setdefault(name, {}))(variable.values)
                if name not in parts:
                    _check_meaning(variable, joined_attrs({}, notes[name], has_array=False))
            elif name not in along and name not in parts:
                raise InvalidError("the store has no such array or labels; add it with update, or drop it")
            if name in parts and name not in along:
                if not _equal(stored[name], variable):
                    raise InvalidError(
                        f"it has no axis {dim!r} in the store, and differs from what is stored"
                    )
                _check_meaning(variable, stored[name].attrs)
    for (name, axis), each in labelled.items():
        if each != dim and each in labels and not same(along[name].array._labels(axis), labels[each]):  # type: ignore[arg-type]
            raise InvalidError(f"the labels along {each!r} differ from those of {name!r} in the store")
    for name, part in along.items():
        with _naming(repr(name), "appended"):
            axis, variable = part.dims.index(dim), variables[name]
            if sorted(variable.dims) != sorted(part.dims) or part.dims.count(dim) > 1:
                raise InvalidError(f"it has the axes {variable.dims}, and the array has {part.dims}")
            is_decoded = not (part.note or variable.attrs.keys() & {*_MEANING} & part.attrs.keys())
            is_unpacked = not (part.note or variable.attrs.keys() & {*CODING})  # `_coder` packs it
            _check_meaning(
                variable, {k: v for k, v in part.attrs.items() if not (is_unpacked and k in CODING)}
            )
            _check_times(variable.dtype, stored[name].dtype if is_decoded else part.array.dtype)
            convert = _fitted(variable, part.note) if part.note else _coder(stored[name], part, variable)
            own = labels.get(dim) if (name, axis) in labelled else None
            _grow(part, axis, variable, convert, own)
            if part.note:
                notes[part.array.name] = part.note
    if notes := {name: note for name, note in notes.items() if note}:
        _set_notes(store, notes)


def _check_meaning(variable: xr.Variable, stored: Mapping[str, object]) -> None:
    """Units may go unsaid on one side. But codes on one side and their values on the other would be mixed up."""
    for key in _MEANING:
        ours, theirs = stored.get(key), variable.attrs.get(key)
        if ours is None:
            differs = (
                key in CODING and theirs is not None and not same(np.asarray(theirs), np.asarray(np.nan))
            )
        elif theirs is None:
            differs = key in ("scale_factor", "add_offset", "_Unsigned")
        else:
            differs = not same(np.asarray(theirs), np.asarray(ours))
        if differs:
            raise InvalidError(f"it has {key}={theirs!r}, and the store has {ours!r}")


def _check_unrounded(labels: xr.Variable, dtype: np.dtype) -> None:
    """Values are rounded to an array's floats, but a rounded label would no longer find its row."""
    if dtype.kind == "f" and not same(exact_cast(labels.values, dtype), labels.values):
        raise InvalidError(
            f"it would be rounded to {dtype}; convert it with astype() if that is what you want"
        )


def _check_times(given: np.dtype, stored: np.dtype) -> None:
    """NumPy would take integers for counts of the stored unit."""
    if stored.kind in "mM" and given.kind in "iu":
        raise InvalidError(f"it holds {given}, and the store has {stored}")


def _fitted(variable: xr.Variable, note: Note) -> Callable[[np.ndarray], np.ndarray]:
    """What converts the values for an array with this note, whose texts it widens if need be."""
    form = form_of(variable)
    if variable.size and form.get("calendar") != note.get("calendar"):
        ours, theirs = (each.get("calendar", ["NumPy's"])[0] for each in (note, form))
        raise InvalidError(f"its calendar is {theirs}, and the store's is {ours}")
    if "dtype" in form and "dtype" in note:
        old, new = np.dtype(note["dtype"]), np.dtype(form["dtype"])
        if (old.kind == "S") != (new.kind == "S"):
            raise InvalidError("bytes and texts cannot share an array")
        if old.kind in "SU":
            note["dtype"] = np.promote_types(old, new).str if new.kind == old.kind else "O"
    return partial(to_store, form=note)


def _coder(stored: xr.Variable, part: Part, given: xr.Variable) -> Callable[[np.ndarray], np.ndarray]:
    """What converts the values for an array that is read by the CF conventions, such as imported times."""
    coding = {key: stored.encoding[key] for key in _MEANING if key in stored.encoding}
    if not coding or coding.keys() & given.attrs.keys():
        return _fitted(given, {})
    dtype = part.array.dtype

    def encode(values: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # xarray warns where it rounds, which is refused here
            cells = xr.Variable("cell", values.ravel(), encoding=coding | {"dtype": dtype})
            codes = xr.conventions.encode_cf_variable(cells).values.astype(dtype)
            back = xr.Variable("cell", codes, coding)
            back = xr.conventions.decode_cf_variable("", back, decode_timedelta=values.dtype.kind == "m")
        if not same(back.values, values.ravel()):
            raise InvalidError(f"its values would change if stored as {dtype} with {coding}")
        return codes.reshape(values.shape)

    return encode


def _grow(
    part: Part,
    axis: int,
    variable: xr.Variable,
    convert: Callable[[np.ndarray], np.ndarray],
    labels: np.ndarray | None,
) -> None:
    x, dim, shape = part.array, part.dims[axis], part.snapshot.shape
    sizes, start = dict(zip(part.dims, shape, strict=True)), shape[axis]
    for other, length in variable.sizes.items():
        if other != dim and length != sizes[other]:
            raise InvalidError(
                f"it has length {length:,} along {other!r}, and the array has {sizes[other]:,}"
            )
    if axis:
        x.resize((*shape[:axis], start + variable.sizes[dim], *shape[axis + 1 :]), labels={axis: labels})
    for at, slab in _slabs(variable, dim):
        rows: Any
        if slab.nbytes > allowances.UNSPLIT() and not slab._in_memory:
            rows = _Sliced(slab.transpose(*part.dims), convert, x.dtype)
        else:
            rows = convert(slab.values).transpose(slab.get_axis_num(part.dims))
        if not axis:
            x.append(rows, labels=None if labels is None else labels[at])
            continue
        if isinstance(rows, np.ndarray) and x.dtype.kind != "T":
            rows = exact_cast(rows, x.dtype)
        x[(slice(None),) * axis + (slice(start + at.start, start + at.stop),)] = rows


def _slabs(variable: xr.Variable, dim: str) -> Iterator[tuple[slice, xr.Variable]]:
    length = variable.sizes[dim]
    step = allowances.DASK_BATCH.count(max(variable.nbytes // max(length, 1), 1))
    for start in range(0, length, step):
        yield (at := slice(start, min(start + step, length))), variable.isel({dim: at})


def _equal(stored: xr.Variable, given: xr.Variable) -> bool:
    if dict(stored.sizes) != dict(given.sizes):
        return False
    if not stored.ndim:
        return same(stored.values, given.values)
    dim = stored.dims[0]
    return all(
        same(slab.values, given.isel({dim: at}).compute().transpose(*stored.dims).values)
        for at, slab in _slabs(stored, dim)
    )


@contextmanager
def _naming(what: str, verb: str = "stored") -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, InvalidError) as error:
        raise type(error)(f"{what} cannot be {verb}: {error}") from None
