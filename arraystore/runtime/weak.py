"""A weak dictionary that forgets an entry without running Python code.

Those of `weakref` do it in a Python callback. Ctrl-C in one is discarded, and the entry stays,
with any pin that its key holds.
"""

import weakref
from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakValues(MutableMapping[K, V]):
    def __init__(self) -> None:
        self._refs: dict[K, weakref.ref[V]] = {}

    def __getitem__(self, key: K) -> V:
        if (value := self._refs[key]()) is None:
            raise KeyError(key)
        return value

    def get(self, key: K, default: None = None) -> V | None:  # type: ignore[override]
        ref = self._refs.get(key)
        return None if ref is None else ref()

    def __setitem__(self, key: K, value: V) -> None:
        self._refs[key] = weakref.ref(value, partial(self._refs.pop, key))

    def __delitem__(self, key: K) -> None:
        del self._refs[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._refs.copy())

    def __len__(self) -> int:
        return len(self._refs)
