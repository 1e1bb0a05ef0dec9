"""Appending a sample: an outer join by gene, in which the stored cells and genes keep their places."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from arraystore.face.array import Array
from arraystore.face.store import Store
from arraystore.formats.incoming import key_of
from arraystore.formats.single_cell import parts
from arraystore.formats.single_cell.parts import FRAMES, UNS, dims_of
from arraystore.formats.single_cell.stored import Annotated
from arraystore.integrations import tables
from arraystore.model.conventions import COLUMNS, TABLE
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.read.head import list_names
from arraystore.read.names import labels_of
from arraystore.read.retiler import Chunked, cut, grown
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.warning import warn
from arraystore.write.sparse.batches import Batches


class _Axis:
    """The stored length, the names that the sample adds, and the place of each of the sample's indices."""

    def __init__(self, stored: Annotated, dim: str, theirs: pd.Index) -> None:
        self.old = stored.lengths.get(dim, 0)
        self.ours = stored.names(dim) if dim != "obs" and self.old else theirs[:0]
        if dim == "obs" or not self.old:
            self.places = self.old + np.arange(len(theirs))
        elif self.ours.equals(theirs) or theirs.empty:
            self.places = np.arange(len(theirs))
        elif twice := [name for each in (self.ours, theirs) for name in each[each.duplicated()]]:
            raise InvalidError(
                f"genes cannot be matched by name while {list_names(sorted(set(twice)))} name several; "
                "call var_names_make_unique() on each sample first"
            )
        else:
            self.places = self.ours.get_indexer(theirs)
            self.places[self.places < 0] = self.old + np.arange((self.places < 0).sum())
        self.is_new = self.places >= self.old
        self.added = theirs[self.is_new]
        self.length = self.old + len(self.added)


def append(store: Store, adata: anndata.AnnData) -> None:
    stored, given = Annotated(store), parts.parts_of(adata)
    if ("raw/X" in given) != ("raw/X" in stored.arrays):
        ours = "raw/X" in stored.arrays
        raise InvalidError(
            f"{'the store' if ours else 'the sample'} has `raw` and the other has not; "
            f"set the sample's to {'a copy of itself' if ours else 'None'}"
        )
    axes = {dim: _Axis(stored, dim, given[name]().index) for dim, name in FRAMES.items() if name in given}
    names = [name for name in dict.fromkeys([*stored.arrays, *given]) if name != UNS]
    values = {name: given[name]() for name in names if name in given}
    frames = [name for name in names if name in stored.frames or isinstance(values.get(name), pd.DataFrame)]
    differing: list[str] = []
    for name in frames:
        if name in stored.matrices or not isinstance(values.get(name, pd.DataFrame()), pd.DataFrame):
            raise InvalidError(f"{name!r} is a data frame on one side and an array on the other")
    for name in frames:
        dim = str(dims_of(name, 1)[0])
        frame = values.get(name, given[FRAMES[dim]]()[[]])
        with parts.naming(name):
            if dim == "obs":
                _add_cells(store, stored, name, frame)
            else:
                differing += _add_genes(store, stored, name, frame, axes[dim])
    for name in (name for name in names if name not in frames):
        data = parts.member_of(name, given).data if name in given else None
        with parts.naming(name):
            differing += _add_matrix(store, stored, name, data, values.get(name), axes)
    if (uns := _merged(old := stored.uns(), adata.uns, UNS, differing)) is not old:
        store.update({UNS: uns})
    if differing:
        warn(f"the sample has other values for {', '.join(differing)}; the store keeps its own")


def _concatenated(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """By anndata's rules for dtypes, except that new categories come last and no integer is rounded."""
    bare = [
        each.set_axis(pd.Index([f"{i}-{j}" for j in range(len(each))], object))
        for i, each in enumerate(frames)
    ]
    joined = anndata.concat([anndata.AnnData(obs=each) for each in bare], join="outer").obs
    for key in joined.select_dtypes("floating"):
        columns = [each[key] for each in bare if key in each]
        if any(each.dtype.kind in "iu" and ((each > 2**53) | (each < -(2**53))).any() for each in columns):
            exact = pd.concat([each.convert_dtypes() for each in columns])
            if exact.dtype.kind not in "iu":
                raise InvalidError(f"column {key!r} has integers that the other side's dtype would round")
            joined[key] = exact
    for key, column in frames[0].items():
        if column.dtype == "category" and joined[key].dtype == "category" and not joined[key].cat.ordered:
            order = column.cat.categories.append(joined[key].cat.categories).unique()
            joined[key] = joined[key].cat.set_categories(order)
    return joined.set_axis(frames[0].index.append(frames[1].index).rename(frames[0].index.name))


def _save_frame(store: Store, name: str, frame: pd.DataFrame) -> None:
    attrs = (
        {k: v for k, v in store[name].attrs.asdict().items() if k not in (COLUMNS, TABLE)}
        if name in store
        else {}
    )
    tables.save(store, name, frame, None, {"overwrite": True, "dims": dims_of(name, 2), "attrs": attrs})


def _add_cells(store: Store, stored: Annotated, name: str, frame: pd.DataFrame) -> None:
    """The table is written again only if it gains a column, or one changes its dtype."""
    if name in stored.frames and stored.lengths["obs"]:
        first = tables.to_pandas(store, name, np.arange(1))
        joined = _concatenated([first, frame])

        def kinds(each: pd.DataFrame) -> list[object]:
            return [(key, str(kind), getattr(kind, "ordered", None)) for key, kind in each.dtypes.items()]

        if kinds(joined) == kinds(first):
            tables.append_to(store[name], joined.iloc[1:], None)
            return
    _save_frame(store, name, _concatenated([stored.frame(name), frame]))


def _add_genes(store: Store, stored: Annotated, name: str, frame: pd.DataFrame, axis: _Axis) -> list[str]:
    """A stored value stays, and the sample gives those that are missing. Returns the columns that disagree."""
    old = stored.frame(name, None, axis.ours)
    joined, differing = _concatenated([old, frame]).reset_index(drop=True), []
    theirs = axis.old + np.arange(len(frame))
    first = np.concatenate([np.arange(axis.old), theirs[axis.is_new]])
    second = first.copy()
    second[axis.places] = theirs
    columns = {}
    for key, column in joined.items():
        ours, other = column.iloc[first].reset_index(drop=True), column.iloc[second].reset_index(drop=True)
        columns[key] = merged = ours.where(ours.notna(), other)
        differing += [f"{name}[{key!r}]"] * bool((other.notna() & (merged != other)).any())
        if not merged.hasnans and (key in old) != (key in frame):
            columns[key] = merged.astype((old if key in old else frame)[key].dtype)
    index = old.index.append(axis.added).rename(old.index.name)
    new = pd.DataFrame(columns, pd.RangeIndex(len(index))).set_axis(index)
    if name not in store or not new.equals(old):
        _save_frame(store, name, new)
    return differing


def _add_matrix(
    store: Store, stored: Annotated, name: str, data: Any, value: Any, axes: Mapping[str, _Axis]
) -> list[str]:
    """`value` is the sample's matrix, or None, and `data` is the same as `save` takes it.

    Returns the name if the two disagree on genes that both have.
    """
    x = store[name] if name in stored.arrays else None
    like = data if x is None else x
    dims = dims_of(name, len(like.shape))
    own = data.shape if data is not None else (0,) * len(dims)
    if len(own) != len(dims):
        raise InvalidError(f"it has shape {own}, and the stored one has {like.shape}")
    places = [(axes[dim].places if dim else np.arange(n))[:n] for dim, n in zip(dims, own, strict=True)]
    old = tuple(axes[dim].old if dim else n for dim, n in zip(dims, like.shape, strict=True))
    new = tuple(axes[dim].length if dim else max(pair) for dim, *pair in zip(dims, old, own, strict=True))
    is_dense = not isinstance(data, Batches) and not (x is not None and x.sparse)
    blank = np.nan if is_dense and dims[:1] != dims[1:] else 0  # as in `anndata.concat`, where pairs have 0
    # What is known of stored genes is added only where the store lacks the whole matrix.
    start = old[0] if x is not None or dims[0] == "obs" else 0
    covered = (int((places[0] >= start).sum()), *own[1:]) == (new[0] - start, *new[1:])
    has_gaps = (not covered and new[0] > start) or (start > 0 and (x is None or old[1:] != new[1:]))
    dtype = like.dtype if x is None or data is None or _holds(x.dtype, data) else _common(x.dtype, data.dtype)
    dtype = _common(dtype, np.dtype(float)) if has_gaps and blank and dtype.kind not in "fc" else dtype
    if not all(_holds(dtype, side) for side in (x, data) if side is not None and side.dtype.kind in "iu"):
        raise InvalidError(f"it has integers that would be rounded as {dtype}, which the join needs")
    gap = np.array(blank).astype(dtype) if has_gaps else np.zeros((), dtype)

    labelled = [axes[str(dim)] for dim in dims] if parts.is_labelled(name) else []
    if x is None:
        names = [stored.names("obs"), labelled[1].ours.append(labelled[1].added)] if labelled else []
        labels = dict(enumerate(map(parts.labels_of, names)))
        x = store.create(
            name, (start, *new[1:]), dtype, sparse=not is_dense, fill_value=gap[()], dims=dims, labels=labels
        )
    if dtype != x.dtype:
        x = store.save(name, x, dtype=dtype, overwrite=True)
    if (before := x.shape)[1:] != new[1:]:
        has_labels = labelled and x.labels[1] is not None
        x.resize((start, *new[1:]), labels={1: parts.labels_of(labelled[1].added)} if has_labels else None)
        for axis in range(1, len(new)) if start and gap.tobytes() != x._schema.fill else ():
            x[(slice(None),) * axis + (slice(before[axis], None),)] = gap
    if new[0] > start:
        rows = _placed(data, [places[0] - start, *places[1:]], (new[0] - start, *new[1:]), gap)
        has_labels = labelled and (not start or labels_of(x._whole(), 0) is not None)
        x.append(rows, labels=parts.labels_of(labelled[0].added) if has_labels else None)
    agrees = not start or data is None or dims[0] == "obs" or _add_known(x, value, places, old)
    return [] if agrees else [name]


def _common(ours: np.dtype, theirs: np.dtype) -> np.dtype:
    with suppress(TypeError):
        return np.result_type(ours, theirs)
    raise InvalidError(f"no dtype holds both {ours} and {theirs}")


def _holds(dtype: np.dtype, data: Any) -> bool:
    """Whether every value fits the stored dtype exactly."""
    if data.dtype.kind in "OTU" or dtype.kind == "T":
        return data.dtype.kind in "OTU" and dtype.kind == "T"
    is_long = data.dtype.kind in "iu" and data.dtype.itemsize == 8  # NumPy counts its rounding as safe
    if np.can_cast(data.dtype, dtype) and not (is_long and dtype.kind in "fc"):
        return True
    if isinstance(data, Batches):
        blocks = (cells.values for cells in data.batches())
    else:
        regions = cut(Region.whole(data.shape), grown([1] * len(data.shape), data.shape, 32))
        pieces = (data[key_of(region, len(data.shape))] for region in regions)
        blocks = (each.data if hasattr(each, "nnz") else np.asarray(each) for each in pieces)
    with np.errstate(all="ignore"):
        return data.dtype.kind != "c" and all(
            np.array_equal(cast := b.astype(dtype), b, equal_nan=True)
            and (not is_long or np.array_equal(cast.real.astype(b.dtype), b))
            for b in blocks
        )


def _placed(data: Any, places: Sequence[np.ndarray], shape: tuple[int, ...], gap: np.ndarray) -> Any:
    """The sample's cells at their places, without those that have a negative row."""
    if data is None and not gap.any():
        return Batches(shape, gap.dtype, lambda: iter(()), "none", "row")
    if isinstance(data, Batches):

        def move(cells: Cells) -> Cells:
            coords = np.array([each[at] for each, at in zip(places, cells.coords, strict=True)])
            return Cells(coords, cells.values).where(coords[0] >= 0)

        return data.mapped(shape, move, keeps_order=all((np.diff(each) > 0).all() for each in places))

    def read(region: Region) -> np.ndarray:
        out = np.full(region.shape, gap)
        taken = [
            np.flatnonzero((lo <= at) & (at < hi))
            for at, lo, hi in zip(places, region.lo, region.hi, strict=True)
        ]
        if all(map(len, taken)):
            box = np.asarray(data[tuple(slice(each[0], each[-1] + 1) for each in taken)])
            targets = (at[each] - lo for at, each, lo in zip(places, taken, region.lo, strict=True))
            out[np.ix_(*targets)] = box[np.ix_(*(each - each[0] for each in taken))]
        return out

    source = Chunked(shape, gap.dtype, None, read)
    return read(Region.whole(shape)) if gap.dtype.kind == "T" or not all(shape) else source


def _add_known(x: Array, data: Any, places: Sequence[np.ndarray], old: tuple[int, ...]) -> bool:
    """Fill the gaps in the rows of genes that were stored. Returns whether those now agree with the sample's."""
    known = np.flatnonzero(places[0] < old[0])
    key, is_new = (places[0][known], *places[1:]), places[1] >= old[1] if old[1:] else False
    ours, theirs = (
        x.oindex[key],
        sparse.csr_array(data)[known] if sparse.issparse(data) else np.asarray(data)[known],
    )
    if x.sparse:
        theirs = sparse.csr_array(theirs)
        merged = ours + theirs.multiply(is_new).astype(x.dtype)
    else:
        theirs = sparse.csr_array(theirs).toarray() if sparse.issparse(theirs) else theirs
        merged = np.where(
            ((ours != ours).swapaxes(1 % x.ndim, -1) | is_new).swapaxes(1 % x.ndim, -1), theirs, ours
        )
    if not _same(merged, ours):
        x.oindex[key] = merged
    return _same(merged, theirs)


def _same(ours: Any, theirs: Any) -> bool:
    if sparse.issparse(ours) and sparse.issparse(theirs):
        return ours.shape == theirs.shape and not (ours != theirs).nnz
    if hasattr(ours, "equals"):
        return type(ours) is type(theirs) and ours.equals(theirs)
    a, b = (each.toarray() if sparse.issparse(each) else np.asarray(each) for each in (ours, theirs))
    return a.shape == b.shape and bool(np.all((a == b) | ((a != a) & (b != b))))


def _merged(ours: Any, theirs: Any, path: str, differing: list[str]) -> Any:
    """`ours` itself, unless the sample has keys that it lacks."""
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        with suppress(ValueError, TypeError):
            if _same(ours, theirs):
                return ours
        differing.append(path)
        return ours
    found = {
        key: _merged(ours[key], each, f"{path}[{key!r}]", differing) if key in ours else each
        for key, each in theirs.items()
    }
    return (
        ours if all(key in ours and each is ours[key] for key, each in found.items()) else {**ours, **found}
    )
