"""The layouts by name. A layout's settings object is what users pass, and what a store records."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal

from arraystore.layouts.atmatrix import ATMatrix
from arraystore.layouts.fragments import Fragments
from arraystore.layouts.protocol import Layout
from arraystore.layouts.trees import BTree, LABTree
from arraystore.model.schema import Schema
from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.storage.blocks import Blocks

LayoutName = Literal["fragments", "btree", "labtree", "atmatrix"]
LayoutSettings = Fragments | BTree | ATMatrix
LAYOUTS: dict[str, type[LayoutSettings]] = {
    Fragments.name: Fragments,
    BTree.name: BTree,
    LABTree.name: LABTree,
    ATMatrix.name: ATMatrix,
}


def layout_record(option: object) -> dict[str, Any]:
    """Check a `layout=` option and give it the form in which it is stored."""
    if isinstance(option, str) and option in LAYOUTS:
        option = LAYOUTS[option]()
    if not isinstance(option, LayoutSettings) or type(option) not in LAYOUTS.values():
        raise InvalidError(f"unknown layout {option!r}; choose from {', '.join(LAYOUTS)}")
    return {"name": option.name, **asdict(option)}


def layout_settings(record: Mapping[str, Any]) -> LayoutSettings:
    settings = dict(record)
    name = settings.pop("name")
    if name not in LAYOUTS:
        raise UnsupportedError(f"the layout {name!r} is not one that this release of arraystore knows")
    return LAYOUTS[name](**settings)


def layout_tile(record: Mapping[str, Any], shape: tuple[int, ...], item: int) -> tuple[int, ...] | None:
    """The default tile of a layout that has its own, for values of `item` bytes."""
    if isinstance(settings := layout_settings(record), ATMatrix):
        return settings._default_tile(shape, allowances.TILE() // item)
    return None


def check_fits(schema: Schema) -> Schema:
    """Refuse a schema that its layout cannot hold, and fix the settings whose defaults depend on it."""
    if isinstance(settings := layout_settings(schema.layout), BTree):
        settings._least_space(schema)
    return settings._fitted(schema) if isinstance(settings, ATMatrix) else schema


def probed(schema: Schema) -> Schema:
    """The schema of a new array, ready to be stored."""
    settings = layout_settings(schema.layout)
    return settings._probed(schema) if isinstance(settings, BTree) else schema


def bind_layout(schema: Schema, blocks: Blocks) -> Layout:
    return layout_settings(schema.layout)._bind(schema, blocks)
