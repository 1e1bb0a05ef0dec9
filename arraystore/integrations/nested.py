"""Nested dicts in a store: each array under the path of its keys, and all the rest in one attribute.

That attribute is the outline. In it None, booleans, integers, finite floats and texts stand for themselves, and
anything else is a list that begins with its kind: `["tuple", 0.9, 0.99]`, `["dict", "w", ["array"], 7, None]`.
An array's name follows its kind only where it is not the path. A plain dict of arrays needs no outline.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count
from typing import Any

import numpy as np

from arraystore.face.store import Store
from arraystore.model.tensors import from_tensor, is_tensor
from arraystore.read.catalog.attrs import MAX_DEPTH
from arraystore.read.catalog.options import MAX_NAME_LENGTH
from arraystore.runtime.errors import Error, InvalidError, UnsupportedError

OUTLINE = "__outline__"

Node = Any  # JSON
Path = tuple[object, ...]

_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
_SPELT: dict[str, Callable[[str], object]] = {"float": float, "complex": complex, "bytes": bytes.fromhex}
_STORED = ("array", "scalar")
_METADATA = ["metadata"]  # the key of what PyTorch hangs on a state_dict: the version of each module


def update(store: Store, collection: Mapping[object, object]) -> None:
    old = store.attrs.get(OUTLINE)
    kept = {} if old is None else _items(old)
    replaced = {key: kept[key] for key in collection if key in kept}
    others = {name for key in kept.keys() - replaced for name in _names(kept[key], (key,))}
    outliner = _Outliner(others)
    new = outliner.node(collection, ())
    # A key that named an array and now holds something else replaces it too.
    stale = [key for key in collection if isinstance(key, str) and key not in others]
    stale += [name for key, node in replaced.items() for name in _names(node, (key,))]
    for name in stale:
        if name not in outliner.arrays and name in store:
            del store[name]
    for name, (path, values) in outliner.arrays.items():
        try:
            store.save(name, values, overwrite=True)
        except (UnsupportedError, InvalidError) as error:
            raise _at(path, error) from None
    is_plain = all(type(key) is str and "/" not in key for key in new[1::2])
    if old is None and new[0] == "dict" and is_plain and all(node == ["array"] for node in new[2::2]):
        return
    keys = [*(old or ())[1::2], *new[1::2]]
    nodes = kept | _items(new)
    spelt = {_key(key): key for key in keys}
    store.attrs[OUTLINE] = [new[0], *chain.from_iterable((spelt[key], nodes[key]) for key in nodes)]


def append(store: Store, collection: Mapping[object, object], dim: str | None) -> None:
    if dim is not None:
        raise UnsupportedError("a dict's arrays grow along their first axes, so it takes no dim=")
    for path, rows in _leaves(collection, ()):
        try:
            store[_name(path)].append(rows)
        except (UnsupportedError, InvalidError) as error:
            raise _at(path, error) from None


def to_dict(store: Store, framework: str) -> dict[Any, Any]:
    if framework not in ("numpy", "torch"):
        raise InvalidError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    outline = store.attrs.get(OUTLINE) or ["dict"]
    arrays = {name: store[name][...] for name in store}
    values = arrays
    if framework == "torch":
        from arraystore.integrations.torch import to_tensor

        values = {
            name: to_tensor(each) if each.dtype.kind not in "mMOT" else each for name, each in arrays.items()
        }

    def build(node: Node, path: Path) -> Any:
        if not isinstance(node, list):
            return node
        kind = node[0]
        if kind in _STORED:
            name = _name_in(node, path)
            store[name]
            return values[name] if kind == "array" else arrays[name][()]
        if kind in _SPELT:
            return _SPELT[kind](node[1])
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](build(item, (*path, i)) for i, item in enumerate(node[1:]))
        result = _MAPPINGS[kind]()
        for key, item in _items(node).items():
            if key is _Metadata:
                result._metadata = build(item, (*path, key))
            else:
                result[key] = build(item, (*path, key))
        return result

    result, listed = build(outline, ()), set(_names(outline, ()))
    for name in values:
        if name not in listed:
            result[name] = values[name]
    return result


class _Metadata:
    """Stands for `_METADATA` among the keys of a mapping."""


class _Outliner:
    """Makes the outline of a value, and gathers its arrays under names that are not `taken`."""

    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        self.arrays: dict[str, tuple[Path, object]] = {}

    def node(self, value: object, path: Path) -> Node:
        if is_tensor(value) or hasattr(value, "shape"):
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

    def _stored(self, value: object, path: Path) -> Node:
        try:
            values = from_tensor(value) if is_tensor(value) else value
        except UnsupportedError as error:
            raise _at(path, error) from None
        name = wanted = _name(path)
        if not self._is_free(name):
            stem = "".join(c if c.isprintable() else "_" for c in wanted)[-(MAX_NAME_LENGTH - 10) :]
            name = next(filter(self._is_free, (f"{stem}~{n}" for n in count(1))))
        self.arrays[name] = path, values
        kind = "scalar" if isinstance(value, np.generic) else "array"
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
    return dict(zip(map(_key, node[1::2]), node[2::2], strict=True)) if node[0] in _MAPPINGS else {}


def _names(node: Node, path: Path) -> Iterator[str]:
    """Of the arrays in an outline."""
    if isinstance(node, list) and node[0] in _STORED:
        yield _name_in(node, path)
    elif isinstance(node, list):
        for key, item in _items(node).items():
            yield from _names(item, (*path, key))


def _leaves(value: object, path: Path) -> Iterator[tuple[Path, object]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def _name_in(node: Node, path: Path) -> str:
    return node[1] if len(node) > 1 else _name(path)


def _at(path: Path, error: Error) -> Error:
    return type(error)(f"{''.join(f'[{key!r:.100}]' for key in path)} cannot be stored: {error}")
