"""The names of owned arrays: ordinary arrays that hold part of another one, and are hidden from the store's listing.

An owned array is called after its owner and its role. The separator is not printable, so no user's name has it.
"""

from collections.abc import Iterable

SEPARATOR = "\x1f"
OFFSETS, VALUES = "offsets", "values"  # of a text or ragged array
CATEGORIES, CODED = "categories", "coded"  # each category's text, and its column


def labels_role(axis: int) -> str:
    return f"labels{axis}"


def roles(rank: int) -> set[str]:
    return {OFFSETS, VALUES, CATEGORIES, CODED, *map(labels_role, range(rank))}


def owned_name(owner: str, role: str) -> str:
    return owner + SEPARATOR + role


def owner_of(name: str) -> str:
    """The listed array that this one is, or is part of."""
    return name.partition(SEPARATOR)[0]


def listed(names: Iterable[str]) -> list[str]:
    return [name for name in names if SEPARATOR not in name]


def owners(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(owner_of, names)))


def holds_items(name: str) -> bool:
    """Whether it is the offsets or the values of a text or ragged array."""
    return name.endswith((SEPARATOR + OFFSETS, SEPARATOR + VALUES))
