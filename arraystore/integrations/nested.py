"""Nested dicts in a store: each array under the path of its keys, and all the rest in one attribute.

That attribute is the outline. In it None, booleans, integers, finite floats and texts stand for themselves, and
anything else is a list that begins with its kind: `["tuple", 0.9, 0.99]`, `["dict", "w", ["array"], 7, None]`.
An array's name follows its kind only where it is not the path. A plain dict of arrays needs no outline.
A data frame is a table, and an array of records has an array for each field.
"""

import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import chain, count, groupby
from typing import Any

import numpy as np

from arraystore.face.collections import handler
from arraystore.face.store import Store
from arraystore.model.conventions import OUTLINE
from arraystore.model.dtypes import is_storable
from arraystore.model.tensors import from_tensor, is_tensor
from arraystore.read.catalog.attrs import MAX_DEPTH
from arraystore.read.catalog.options import MAX_NAME_LENGTH
from arraystore.read.head import list_names
from arraystore.runtime.errors import Error, InvalidError, NotFoundError, UnsupportedError
from arraystore.write import bulk
from arraystore.write.sessions import access

Node = Any  # JSON
Path = tuple[object, ...]

_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict, "records": dict}
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
_SPELT: dict[str, Callable[[str], object]] = {"float": float, "complex": complex, "bytes": bytes.fromhex}
_TABLES = ("frame", "series", "column")  # the last is one of pandas' own arrays, such as a Categorical
_STORED = ("array", "scalar", *_TABLES)
_METADATA = ["metadata"]  # the key of what PyTorch hangs on a state_dict: the version of each module


def update(store: Store, collection: Mapping[object, object]) -> None:
    old, paths = _outline(store)
    others = {name for key, names in _keys(store, old).items() if key not in collection for name in names}
    outliner = _Outliner(others)
    new = outliner.node(collection, ())
    # A key that named an array and now holds something else replaces it too.
    for name in dict.fromkeys(
        [*paths.values(), *_owned(store, old), *(key for key in collection if isinstance(key, str))]
    ):
        if name not in outliner.arrays and name not in others and name in store:
            del store[name]
    frames = {name: outliner.arrays.pop(name) for name in outliner.tables}
    _save(store, outliner.arrays)
    for name in frames:  # so that the arrays of no table's columns take the name of a later table
        store.create(name, (), overwrite=True)
    for name, (path, frame) in frames.items():
        with _naming(path):
            handler("tables").save(store, name, frame, None, {"overwrite": True})
    is_plain = all(type(key) is str and "/" not in key for key in new[1::2])
    if old == ["dict"] == new[:1] and is_plain and all(node == ["array"] for node in new[2::2]):
        return
    keys, nodes = {_key(key): key for key in (*old[1::2], *new[1::2])}, _items(old) | _items(new)
    kind = "ordered" if _Metadata in nodes else new[0]
    try:
        store.attrs[OUTLINE] = [kind, *chain.from_iterable((keys[key], nodes[key]) for key in nodes)]
    except InvalidError as error:
        raise InvalidError(f"the keys and plain values of this dict cannot be stored: {error}") from None


def append(store: Store, collection: Mapping[object, object], dim: str | None) -> None:
    paths, leaves = _outline(store)[1], dict(_leaves(collection, ()))
    arrays = {path: store[paths.get(path) or _name(path)] for path in leaves}
    along = [] if dim is None else [x for name in store if dim in ((x := store[name]).dims or ())]
    if dim is not None and {x.name for x in arrays.values()} != {x.name for x in along if x.dims[0] == dim}:
        raise InvalidError(
            f"the dict must hold just the arrays whose first axis is named {dim!r}: "
            + list_names([x.name for x in along if x.dims[0] == dim])
        )
    for path, rows in leaves.items():
        with _naming(path):
            arrays[path].append(rows)
    if len({x.shape[x.dims.index(dim)] for x in along}) > 1:
        raise InvalidError(f"{list_names([x.name for x in along])} would differ in length along {dim!r}")


def to_dict(store: Store, framework: str) -> dict[Any, Any]:
    if framework not in ("numpy", "torch"):
        raise InvalidError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    store = copy(store)
    store._session, loaded = access.all_at_once(store._session)
    outline, paths = _outline(store)
    result, named = _built(store, outline, (), loaded, framework), {*paths.values(), *_owned(store, outline)}
    for name in store:
        if name not in named:
            values = loaded[name] if name in loaded else store[name][...]
            result[name] = _as_tensors(values) if framework == "torch" else values
    return result


def keys(store: Store) -> dict[object, list[str]]:
    """The keys that `update` was given, each with the names of its arrays."""
    return _keys(store, _outline(store)[0])


def value(store: Store, key: object) -> Any:
    """What one of those keys holds."""
    return _built(store, _items(_outline(store)[0])[key], (key,), {}, "numpy")


def _keys(store: Store, outline: Node) -> dict[object, list[str]]:
    return {
        key: [*dict(_names(node, (key,))).values(), *_owned(store, node, (key,))]
        for key, node in _items(outline).items()
    }


def _owned(store: Store, node: Node, path: Path = ()) -> list[str]:
    """The arrays that the tables in an outline have beside their matrices."""
    tables = [name for _, name in _names(node, path, _TABLES) if name in store]
    return [own for name in tables for own in handler("tables").own_names(store[name])]


def _built(store: Store, top: Node, start: Path, loaded: Mapping[str, np.ndarray], framework: str) -> Any:
    paths = dict(_names(top, start))

    def build(node: Node, path: Path, framework: str = framework) -> Any:
        if not isinstance(node, list):
            return node
        if (kind := node[0]) in _STORED:
            if (name := paths[path]) not in loaded and name not in store:
                raise NotFoundError(f"array {name!r} has been deleted; store {path[0]!r} again with update")
            if kind in _TABLES:
                frame = store.to_pandas(name)
                if kind == "series":
                    return frame.iloc[:, 0].rename(None if frame.columns[0] == "" else frame.columns[0])
                return frame if kind == "frame" else frame.iloc[:, 0].array
            values = loaded[name] if name in loaded else store[name][...]
            return values[()] if kind == "scalar" else _as_tensors(values) if framework == "torch" else values
        if kind == "records":
            return _records({key: build(item, (*path, key), "numpy") for key, item in _items(node).items()})
        if kind in _SPELT:
            return _SPELT[kind](node[1])
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](build(item, (*path, i)) for i, item in enumerate(node[1:]))
        result = _MAPPINGS[kind]()
        for key, item in _items(node).items():
            if key is _Metadata:
                result._metadata = build(item, (*path, key))
            elif (
                (own := paths.get((*path, key))) is None or own in loaded or own in store
            ):  # or it has been deleted
                result[key] = build(item, (*path, key))
        return result

    return build(top, start)


def _records(fields: dict[Any, np.ndarray]) -> np.ndarray:
    """Texts become objects, as NumPy's own cannot be fields."""
    dtype = [
        (key, object if each.dtype.kind == "T" else each.dtype, each.shape[1:])
        for key, each in fields.items()
    ]
    result = np.empty(len(next(iter(fields.values()))), dtype)
    for key, each in fields.items():
        result[key] = each
    return result


def _as_tensors(values: Any) -> Any:
    from arraystore.integrations.torch import to_tensor

    if isinstance(values, list):  # of a ragged array
        return list(map(_as_tensors, values))
    return values if values.dtype.kind in "mMT" else to_tensor(values)


def _outline(store: Store) -> tuple[Node, dict[Path, str]]:
    """The store's outline, and the name of the array at each path."""
    outline = store.attrs.get(OUTLINE, ["dict"])
    try:
        if outline[0] not in _MAPPINGS:
            raise ValueError
        return outline, dict(_names(outline, ()))
    except (LookupError, TypeError, ValueError):
        raise InvalidError(f"the attribute {OUTLINE!r} of {store.path} is no outline; delete it") from None


def _save(store: Store, arrays: dict[str, tuple[Path, Any]]) -> None:
    """Tied weights, which are views of the same memory, are stored once."""
    seen: dict[object, str] = {}
    firsts = {name: seen.setdefault(_memory(values) or name, name) for name, (_, values) in arrays.items()}
    kinds = groupby(arrays, lambda name: "tied" if firsts[name] != name else bulk.suits(arrays[name][1]))
    run = partial(store._session.run, "update")
    for kind, names in kinds:
        if kind is True:
            run(partial(bulk.save_all, arrays={name: arrays[name][1] for name in names}))
            continue
        for name in names:
            if kind == "tied":
                run(partial(bulk.save_again, name=name, other=firsts[name]))
            else:
                with _naming(arrays[name][0]):
                    store.save(name, arrays[name][1], overwrite=True)


def _memory(values: object) -> object:
    if type(values) is np.ndarray and is_storable(values.dtype):
        return values.__array_interface__["data"][0], values.shape, values.strides, values.dtype
    return None


class _Metadata:
    """Stands for `_METADATA` among the keys of a mapping."""


class _Outliner:
    """Makes the outline of a value, and gathers its arrays under names that are not `taken`."""

    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        self.arrays: dict[str, tuple[Path, object]] = {}
        self.tables: list[str] = []  # those of the arrays that are data frames

    def node(self, value: Any, path: Path) -> Node:
        if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame):
            return self._stored(value, path, "frame")
        if (
            pandas
            and isinstance(value, pandas.Series)
            and not value.index.equals(pandas.RangeIndex(len(value)))
        ):
            return self._stored(value.to_frame("" if value.name is None else value.name), path, "series")
        if pandas and isinstance(value, pandas.api.extensions.ExtensionArray):
            return self._stored(pandas.DataFrame({"values": value}), path, "column")
        if isinstance(value, np.ndarray) and value.dtype.names and value.ndim == 1:
            return ["records", *self.node({key: value[key] for key in value.dtype.names}, path)[1:]]
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, np.ndarray) and value.dtype == object and not value.size:
            value = value.astype("T")
        if is_tensor(value) or (hasattr(value, "shape") and hasattr(value, "dtype")):
            return self._stored(value, path)
        if not isinstance(value, Mapping | list | tuple) or hasattr(value, "_fields"):
            return _constant(value, path)
        if len(path) >= MAX_DEPTH - 2:
            raise _at(path, InvalidError(f"it is nested {len(path)} levels deep, or contains itself"))
        if not isinstance(value, Mapping):
            kind = "list" if isinstance(value, list) else "tuple"
            return [kind, *(self.node(item, (*path, i)) for i, item in enumerate(value))]
        node: list[Node] = [next((kind for kind, of in _MAPPINGS.items() if isinstance(value, of)), "dict")]
        for key, item in value.items():
            node += _constant(key, (*path, key)), self.node(item, (*path, key))
        if node[0] == "ordered" and hasattr(value, "_metadata"):
            node += _METADATA, self.node(value._metadata, (*path, _Metadata))
        return node

    def _stored(self, value: object, path: Path, kind: str = "array") -> Node:
        values = value
        if is_tensor(value):
            with _naming(path):
                values = from_tensor(value)
        name = wanted = _name(path)
        if not self._is_free(name):
            stem = "".join(c if c.isprintable() else "_" for c in wanted)[-(MAX_NAME_LENGTH - 10) :]
            name = next(filter(self._is_free, (f"{stem}~{n}" for n in count(1))))
        self.arrays[name] = path, values
        self.tables += [name] * (kind in _TABLES)
        kind = "scalar" if isinstance(value, np.generic) else kind
        return [kind] if name == wanted else [kind, name]

    def _is_free(self, name: str) -> bool:
        is_valid = 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()
        return is_valid and name not in self.arrays and name not in self._taken


def _constant(value: Any, path: Path) -> Node:
    """The outline of a key, or of a value that is neither an array nor a container."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind in (float, complex, bytes):
        return [kind.__name__, value.hex() if kind is bytes else repr(value)]
    if kind is tuple:
        return ["tuple", *(_constant(item, path) for item in value)]
    raise _at(
        path,
        UnsupportedError(
            f"it is of type {kind.__name__}, and nothing is pickled; a store takes arrays, tensors, numbers, "
            "None, texts and bytes, in dicts, lists and tuples"
        ),
    )


def _key(node: Node) -> object:
    if not isinstance(node, list):
        return node
    if node == _METADATA:
        return _Metadata
    return tuple(map(_key, node[1:])) if node[0] == "tuple" else _SPELT[node[0]](node[1])


def _items(node: Node) -> dict[object, Node]:
    """The outlines of what a container holds, by key or index."""
    if node[0] in _SEQUENCES:
        return dict(enumerate(node[1:]))
    if node[0] not in _MAPPINGS:
        raise ValueError(node[0])
    return dict(zip(map(_key, node[1::2]), node[2::2], strict=True))


def _names(node: Node, path: Path, kinds: tuple[str, ...] = _STORED) -> Iterator[tuple[Path, str]]:
    """Of the arrays in an outline."""
    if isinstance(node, list) and node[0] in _STORED:
        if node[0] in kinds:
            yield path, node[1] if len(node) > 1 else _name(path)
    elif isinstance(node, list) and node[0] in _SPELT:
        _SPELT[node[0]](node[1])
    elif isinstance(node, list):
        for key, item in _items(node).items():
            yield from _names(item, (*path, key), kinds)


def _leaves(value: object, path: Path) -> Iterator[tuple[Path, object]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _name(path: Path) -> str:
    return "/".join(map(str, path))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, InvalidError) as error:
        raise _at(path, error) from None


def _at(path: Path, error: Error) -> Error:
    return type(error)(f"{''.join(f'[{key!r:.100}]' for key in path)} cannot be stored: {error}")
