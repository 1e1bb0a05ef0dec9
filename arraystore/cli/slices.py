"""A slice in NumPy's spelling, from text. The text is parsed and never run."""

import ast
from collections.abc import Sequence

from arraystore.runtime.errors import InvalidError, NotFoundError

Pick = int | range | list[int]
"""What a slice takes along one axis, with no negative indices. An integer drops the axis."""

_Item = int | str | slice | list[int | str] | None  # None stands for `...`
_MAX_CHARACTERS = 10_000


def parse_slice(text: str, shape: Sequence[int], columns: Sequence[str] | None) -> list[Pick]:
    """A pick for each axis. `columns` names the indices of the last one."""
    items = _items(text)
    given = [item for item in items if item is not None]
    if len(items) - len(given) > 1:
        raise InvalidError(f"the slice {text!r} has ... more than once")
    if len(given) > len(shape):
        raise InvalidError(f"the slice {text!r} has {len(given)} indices, but the shape is {tuple(shape)}")
    if sum(isinstance(item, list) for item in given) > 1:
        raise InvalidError(f"the slice {text!r} has several lists; give a list for one axis only")
    at = items.index(None) if None in items else len(given)
    given[at:at] = [slice(None)] * (len(shape) - len(given))
    last = len(shape) - 1
    return [_pick(item, i, shape[i], columns if i == last else None) for i, item in enumerate(given)]


def result_axes(picks: Sequence[Pick]) -> list[int]:
    """The axes that remain, in NumPy's order: a list that a slice parts from an integer goes first."""
    axes = [axis for axis, pick in enumerate(picks) if not isinstance(pick, int)]
    advanced = [axis for axis, pick in enumerate(picks) if not isinstance(pick, range)]
    if advanced and advanced[-1] - advanced[0] >= len(advanced):
        axes.sort(key=lambda axis: not isinstance(picks[axis], list))
    return axes


def _items(text: str) -> list[_Item]:
    try:
        if len(text) > _MAX_CHARACTERS:
            raise ValueError
        match ast.parse(f"x[{text.strip() or '...'}\n]", mode="eval").body:
            case ast.Subscript(ast.Name(), ast.Tuple(nodes)):
                return list(map(_item, nodes))
            case ast.Subscript(ast.Name(), node):
                return [_item(node)]
        raise ValueError
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InvalidError(
            f"{text!r:.200} is not a slice; give what goes between NumPy's brackets, as in '10:20, ::2', "
            """'..., -1' or ':5, ["age", "height"]'"""
        ) from None


def _item(node: ast.expr) -> _Item:
    match node:
        case ast.Constant(value) if value is ...:
            return None
        case ast.Slice(start, stop, step):
            return slice(*(part and _integer(part) for part in (start, stop, step)))
        case ast.List(nodes):
            return list(map(_index, nodes))
    return _index(node)


def _index(node: ast.expr) -> int | str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else _integer(node)


def _integer(node: ast.expr) -> int:
    match node:
        case ast.Constant(value) if type(value) is int:
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_integer(operand)
    raise ValueError


def _pick(
    item: int | str | slice | list[int | str], axis: int, length: int, names: Sequence[str] | None
) -> Pick:
    if isinstance(item, slice):
        if item.step == 0:
            raise InvalidError("a slice's step cannot be zero")
        return range(length)[item]
    if isinstance(item, list):
        return [_position(each, axis, length, names) for each in item]
    return _position(item, axis, length, names)


def _position(index: int | str, axis: int, length: int, names: Sequence[str] | None) -> int:
    if isinstance(index, int):
        if not -length <= index < length:
            raise InvalidError(f"the index is out of bounds for axis {axis}, whose length is {length:,}")
        return index % length
    if names is None:
        raise InvalidError(f"axis {axis} has no names, so {index!r} means nothing there; give a number")
    if index not in names:
        known = ", ".join(f"{name!r:.60}" for name in names[:20]) + (", ..." if len(names) > 20 else "")
        raise NotFoundError(f"there is no column {index!r}; the columns are {known}")
    return names.index(index)
