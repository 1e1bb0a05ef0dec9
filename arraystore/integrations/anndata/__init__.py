"""AnnData, for `Store.update`, `append` and `to_anndata`."""

from typing import Any

import anndata
import numpy as np
import pandas as pd

from arraystore.face.store import Store
from arraystore.formats.importer import save_all
from arraystore.formats.single_cell import parts
from arraystore.formats.single_cell.stored import Annotated, as_usual, nested
from arraystore.integrations.anndata import join
from arraystore.runtime.errors import InvalidError, NotFoundError


def update(store: Store, adata: anndata.AnnData) -> None:
    given = parts.parts_of(adata)
    members = [parts.member_of(name, given) for name in given if name != parts.UNS]
    parts.delete(store)
    for member in parts.tables_last(members):
        with parts.naming(member.name):
            save_all(store, [member], None, {})
    if adata.uns:
        store.update({parts.UNS: dict(adata.uns)})


def append(store: Store, adata: anndata.AnnData, dim: str | None) -> None:
    if dim not in (None, "obs"):
        raise InvalidError(f"an AnnData grows along 'obs', not {dim!r}; leave out dim=")
    (join.append if parts.stored_parts(store) else update)(store, adata)


def to_anndata(store: Store, rows: Any) -> anndata.AnnData:
    version = None
    while version != store.version:  # another thread's write moves the handle
        version, stored = store.version, Annotated(store)
        picked = None if rows is None else _positions(stored, rows)
        found, uns = stored.annotations(picked), stored.uns()
        for name, x in stored.matrices.items():
            key = [picked if dim == "obs" else slice(None) for dim in parts.dims_of(name, 0)]
            found[name] = as_usual(x[...] if picked is None else store[name].oindex[tuple(key)])
    if picked is not None:  # a selection drops the categories that it does not use, and their colours
        frames = {name: each for name, each in found.items() if hasattr(each, "iloc") and name[:4] != "raw/"}
        view = anndata.AnnData(**nested(frames), uns=uns)[:].copy()
        found, uns = found | {name: parts.parts_of(view)[name]() for name in frames}, view.uns
    return anndata.AnnData(**nested(found), uns=uns)


def _positions(stored: Annotated, rows: Any) -> np.ndarray:
    length = stored.lengths["obs"]
    if isinstance(rows, slice):
        return np.arange(*rows.indices(length))
    rows = np.atleast_1d(np.asarray(rows))
    if rows.ndim == 1 and rows.dtype.kind in "OTU":
        found, missing = stored.names("obs").get_indexer_non_unique(pd.Index(rows.astype(object)))
        if len(missing):
            raise NotFoundError(f"no cell is named {rows[missing[:1]].tolist()[0]!r}")
        return found
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise InvalidError("rows must be a slice, or a vector of positions, booleans or names")
    return np.arange(length)[rows if rows.size else []]
