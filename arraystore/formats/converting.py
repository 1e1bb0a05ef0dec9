"""Changing the layout, order, tiling or compression of stored arrays."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from arraystore.array import Array
from arraystore.engine.statements import Progress
from arraystore.errors import InvalidError
from arraystore.formats.importing import import_contents, save_all
from arraystore.formats.incoming import Contents, Member, pick_members
from arraystore.layouts.registry import layout_settings
from arraystore.layouts.trees.settings import BTree
from arraystore.storage.local import LocalFiles
from arraystore.store import Store


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **changes: Any,
) -> Store:
    """Save one array, or all, again with other options of `save`, in one commit. Returns the store written.

    Without a target, the result is a new version of the source.
    """
    location = LocalFiles(source).location
    in_place = target is None or LocalFiles(target).location == location
    if in_place and not changes:
        raise InvalidError(
            "nothing to change; give --layout, --order, --tile, --codec or --encoding, or a target"
        )
    with ExitStack() as stack:
        store = stack.enter_context(Store(location, mode="r+" if in_place else "r"))
        if in_place:
            # The arrays are read inside it, so that a write meanwhile is a conflict rather than lost.
            stack.enter_context(store.transaction())
        names = pick_members(Path(location), list(store), None if name is None else [name])
        arrays = [store[each] for each in names]
        members = [Member(x.name, x, x.nbytes, options=_settings(x, changes)) for x in arrays]
        if target is not None and not in_place:
            contents = Contents(members, store.attrs.asdict() if name is None else {})
            return import_contents(
                contents, Path(LocalFiles(target).location), progress, {"overwrite": overwrite}
            )
        save_all(store, members, progress, {"overwrite": True})
    return Store(location, mode="r+")


def _settings(x: Array, changes: dict[str, Any]) -> dict[str, Any]:
    """The changes, and the array's own settings for the rest. A new order or layout picks its own tile."""
    schema, order = x._schema, changes.get("order", x.order)
    layout = layout_settings(schema.layout)
    if isinstance(layout, BTree) and order != x.order and (layout.linearization != "blocked" or order == "z"):
        # The new order replaces the linearization, unless it can be the order within blocks.
        layout = replace(layout, linearization=None, block=None, block_order="row", bits=None)
    kept = {"order": x.order, "encoding": x.encoding, "codec": schema.codec, "layout": layout}
    changes = {key: value for key, value in changes.items() if (key, value) != ("layout", x.layout)}
    if order == x.order and "layout" not in changes:
        kept["tile"] = x.tile
    return kept | changes
