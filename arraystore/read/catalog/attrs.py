"""User attributes: a mapping of JSON values, in which every change is one write to the store."""

import math
import numbers
import reprlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import numpy as np

from arraystore.read.catalog.documents import as_json
from arraystore.runtime.errors import InvalidError, UnsupportedError

MAX_DEPTH = 32
MAX_BYTES = 1 << 20
_MAX_INTEGER_BITS = 2048  # Python can be set to refuse the text of an integer much longer
_TOO_LARGE = "attributes are limited to 1 MiB of JSON; store large values as an array of their own"


class Attrs(MutableMapping[str, Any]):
    """JSON attributes. The lists and dicts it hands out cannot be changed: assign a new value instead.

    `get()` returns the current attributes, and `change(updates, removed_keys)` is one atomic write.
    `read(key)` is `get()` for a caller that goes on to use that key or, given None, any of them.
    """

    def __init__(
        self,
        get: Callable[[], Mapping[str, object]],
        change: Callable[[dict[str, object], list[str]], None],
        read: Callable[[str | None], Mapping[str, object]] | None = None,
    ) -> None:
        self._get, self._change, self._read = get, change, read or (lambda _: get())

    def __getitem__(self, key: str) -> Any:
        return _freeze(self._read(key)[key])

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._read(key)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._read(None)))

    def __len__(self) -> int:
        return len(self._read(None))

    def __setitem__(self, key: str, value: object) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        if key not in self._get() and key not in self:  # only its absence is a read
            raise KeyError(key)
        self._change({}, [key])

    def update(self, other: Any = (), /, **more: object) -> None:
        """Set several attributes in one write: all of them or, if one is refused, none."""
        if updates := _Converter().convert(dict(other, **more), "attrs", 0):
            check_attrs_size(updates)
            self._change(updates, [])

    def setdefault(self, key: str, default: object = None) -> Any:
        """The stored value, after storing `default` if there was none."""
        if key not in self:
            self[key] = default
        return self[key]  # not `default`, whose changes would be lost silently

    def clear(self) -> None:
        """Remove every attribute in one write."""
        if keys := list(self._get()):
            self._change({}, keys)

    def asdict(self) -> dict[str, Any]:
        """A copy made of plain dicts and lists, which you may change."""
        return _thaw(dict(self._read(None)))

    def __repr__(self) -> str:
        brief = reprlib.Repr()
        brief.maxdict = brief.maxlist = 20
        brief.maxstring = 100
        return f"Attrs({brief.repr(self.asdict())})"


def check_attrs_size(mapping: Mapping[str, object], more: int = 0) -> None:
    """Refuse attributes that, with `more` bytes, take over 1 MiB as compact UTF-8 JSON."""
    size = len(as_json(dict(mapping))) + more
    if size > MAX_BYTES:
        raise InvalidError(f"these attributes take {size:,} bytes, but {_TOO_LARGE}")


def check_stored_attrs(mapping: Mapping[str, object]) -> None:
    """Hold attributes read from a version to the limits on written ones, without copying them."""
    level: list[dict | list] = [dict(mapping)]
    for _ in range(MAX_DEPTH + 1):
        items = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return check_attrs_size(mapping) if mapping else None
    raise InvalidError(f"attributes are nested more than {MAX_DEPTH} levels deep")


class _Converter:
    """Copies a value into plain JSON types, and stops as soon as it is certain to be too large."""

    def __init__(self) -> None:
        self._items = 0

    def convert(self, value: object, path: str, depth: int) -> Any:
        self._items += 1
        if self._items + (value.size if isinstance(value, np.ndarray) else 0) > MAX_BYTES // 2:
            raise InvalidError(f"{path} is too large: {_TOO_LARGE}")  # an item and its comma take two bytes
        if isinstance(value, np.ndarray | np.generic):
            value = _from_numpy(value, path)
        if not isinstance(value, Mapping | list | tuple):
            return _scalar(value, path)
        if depth > MAX_DEPTH:
            raise InvalidError(f"{path} is nested more than {MAX_DEPTH} levels deep, or contains itself")
        if not isinstance(value, Mapping):
            return [self.convert(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
        for key in value:
            if not isinstance(key, str):
                raise UnsupportedError(f"{path} has the key {key!r}, but JSON keys must be strings")
        return {_scalar(k, path): self.convert(v, f"{path}[{k!r}]", depth + 1) for k, v in value.items()}


def _from_numpy(value: np.ndarray | np.generic, path: str) -> object:
    if value.dtype.kind in "mM":  # tolist() would turn some units into bare integers
        raise UnsupportedError(f"{path} has dtype {value.dtype}, which JSON lacks; store it as a string")
    return value.tolist()


def _scalar(value: object, path: str) -> object:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        if int(value).bit_length() > _MAX_INTEGER_BITS:
            raise InvalidError(f"{path} is an integer of over {_MAX_INTEGER_BITS} bits; store it as a string")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidError(f"{path} is {value}, but JSON has no NaN or infinity; use None or a string")
        return float(value)
    if isinstance(value, str):
        try:
            return value.encode().decode()  # also makes a plain str of a subclass
        except UnicodeEncodeError:
            raise InvalidError(f"{path} has text that is not valid Unicode: {value[:100]!r}") from None
    raise UnsupportedError(
        f"{path} is of type {type(value).__name__}, but attributes hold only JSON: "
        "None, booleans, numbers, strings, lists, and dicts with string keys"
    )


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "this value cannot be changed in place, because the store would not see it; assign "
        "a new one, as in attrs['k'] = [*attrs['k'], item] or attrs['k'] = {**attrs['k'], 'name': item}"
    )


# Copies and pickles of these two are plain, since a copy is what one makes in order to edit.
class FrozenDict(dict[Any, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


class _FrozenList(list[object]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


def _freeze(value: object) -> object:
    if isinstance(value, dict):
        return FrozenDict((key, _freeze(item)) for key, item in value.items())
    return _FrozenList(map(_freeze, value)) if isinstance(value, list) else value


def _thaw(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _thaw(item) for key, item in value.items()}
    return list(map(_thaw, value)) if isinstance(value, list) else value
