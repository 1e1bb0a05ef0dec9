"""Reading the parts of an AnnData back from a store."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from arraystore.face.array import Array
from arraystore.face.collections import handler
from arraystore.face.expression import Expression
from arraystore.face.store import DEFAULT_NAME, Store
from arraystore.formats.incoming import pick_members
from arraystore.formats.single_cell.parts import FRAMES, UNS, dims_of, group_of, is_frame, stored_parts
from arraystore.formats.tables.stored import own_names
from arraystore.read.head import list_names
from arraystore.runtime.errors import InvalidError, NotFoundError, UnsupportedError


class Annotated:
    """The parts in a store, or one matrix as X. Their lengths have been checked to agree."""

    def __init__(self, source: Store | Array | Expression, names: Sequence[str] | None = None) -> None:
        self._store = store = source if isinstance(source, Store) else None
        self.arrays: dict[str, Array | Expression] = {}
        if not isinstance(source, Store):
            self.arrays["X"] = source
        else:
            self.arrays = {name: source[name] for name in (stored_parts(source) if names is None else names)}
            if not self.arrays and names is None:
                raise NotFoundError(f"{source.path} has no X, obs or var, but {list_names(list(source))}")
        self.frames = [name for name in self.arrays if store is not None and is_frame(store, name)]
        self.matrices = {name: x for name, x in self.arrays.items() if name not in self.frames}
        self.lengths: dict[str, int] = {}
        for name, x in self.arrays.items():
            if len(dims := dims_of(name, x.ndim)) != x.ndim or (x.ndim > 2 and None not in dims):
                raise InvalidError(f"{name!r} has shape {x.shape}, where an AnnData has the axes {dims}")
            if isinstance(x, Array) and x.ragged:
                raise UnsupportedError(f"{name!r} is ragged, and an AnnData's arrays are not")
            for dim, length in zip(dims, x.shape, strict=True):
                if dim and self.lengths.setdefault(dim, length) != length:
                    raise InvalidError(
                        f"{name!r} has shape {x.shape}, but the other parts have {self.lengths[dim]:,} along "
                        f"{dim!r}; mend or delete it, and add cells with store.append(adata)"
                    )
        self.lengths = {"obs": 0, "var": 0} | self.lengths

    def names(self, dim: str) -> pd.Index:
        """The labels of X have the last word."""
        for name, axis in (
            (("X", 0), ("obs", 0)) if dim == "obs" else ((FRAMES[dim][:-3] + "X", 1), (FRAMES[dim], 0))
        ):
            if name in self.arrays and (labels := self.arrays[name].labels[axis]) is not None:
                labels = labels[: self.lengths[dim]]  # an append may be under way
                return pd.Index(labels.astype(object) if labels.dtype.kind == "T" else labels)
        return pd.RangeIndex(self.lengths[dim]).astype(str)

    def frame(self, name: str, rows: np.ndarray | None = None, names: pd.Index | None = None) -> pd.DataFrame:
        """`names` are those of these rows, if they are known."""
        if names is None:
            names = self.names(str(dims_of(name, 1)[0]))[slice(None) if rows is None else rows]
        if name not in self.frames:
            return pd.DataFrame(index=names)
        frame = handler("tables").to_pandas(self._store, name, rows)
        if not np.array_equal(frame.index.astype(object), names):
            frame.index = names.rename(frame.index.name)
        return frame

    def annotations(self, rows: np.ndarray | None = None) -> dict[str, pd.DataFrame]:
        """Every frame, with one for each axis. `rows` picks cells."""
        found: dict[str, pd.DataFrame] = {}
        for dim in self.lengths:
            picked, wanted = rows if dim == "obs" else None, [FRAMES[dim], *self.frames]
            names = self.names(dim)[slice(None) if picked is None else picked]
            found |= {
                n: self.frame(n, picked, names) for n in dict.fromkeys(wanted) if dims_of(n, 1)[0] == dim
            }
        return found

    def uns(self) -> dict[str, Any]:
        has_uns = self._store is not None and UNS in handler("nested").keys(self._store)
        return as_usual(handler("nested").value(self._store, UNS)) if has_uns else {}


def as_usual(value: Any) -> Any:
    """In the types that anndata reads from a file: texts are objects, and sparse arrays are matrices."""
    if isinstance(value, dict):
        return {key: as_usual(each) for key, each in value.items()}
    if sparse.issparse(value) and value.ndim == 2:
        return sparse.csr_matrix(value)
    return value.astype(object) if isinstance(value, np.ndarray) and value.dtype.kind == "T" else value


def nested(parts: Mapping[str, object]) -> dict[str, Any]:
    """As the keywords of `AnnData`."""
    top: dict[str, Any] = {}
    for name, value in parts.items():
        level, path = top, name.split("/", (group_of(name) or name).count("/") + 1)
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = value
    return top


def exported(
    source: Store | Array | Expression, wanted: Sequence[str] | None
) -> tuple[dict[str, Array | Expression], dict[str, object]]:
    """The matrices to stream, and the rest, loaded. A store's only array is X, unless it is another part."""
    if isinstance(source, Store):
        parts, keys = stored_parts(source), handler("nested").keys(source)
        inner = {*keys.get(UNS, ()), *(own for name in parts for own in own_names(source[name]))}
        present = [name for name in source if name not in inner] + [UNS] * (UNS in keys)
        names = pick_members(source.path, present, wanted)
        others = [name for name in names if name not in (*parts, UNS)]
        if others == names and len(names) == 1:
            source = source[names[0]]
        elif others or (
            others := [key for key, held in keys.items() if key != UNS and not held and not wanted]
        ):
            raise UnsupportedError(
                f"an AnnData has no place for {list_names(others)}; save each under a name such as "
                f"'obsm/{DEFAULT_NAME}' or 'layers/{DEFAULT_NAME}', or pick the rest with members= (--member)"
            )
    found = Annotated(source, [name for name in names if name != UNS] if isinstance(source, Store) else None)
    texts = {name: as_usual(np.asarray(x)) for name, x in found.matrices.items() if x.dtype.kind == "T"}
    rest = found.annotations() | texts | {UNS: found.uns() if wanted is None or UNS in wanted else {}}
    return {name: x for name, x in found.matrices.items() if name not in texts}, rest
