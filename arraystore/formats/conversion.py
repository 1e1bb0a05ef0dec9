"""Changing the layout, order, tiling or compression of stored arrays."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from arraystore.face.array import Array
from arraystore.face.store import Store
from arraystore.formats.importer import import_contents, save_all
from arraystore.formats.incoming import Contents, Member, pick_members
from arraystore.layouts.registry import layout_settings
from arraystore.layouts.trees.settings import BTree
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Progress
from arraystore.storage.disk.local import Location, files_at, same_store


def convert(
    source: Location,
    target: Location | None = None,
    *,
    name: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **changes: object,
) -> Store:
    """Save one array, or all, again with other options of `save`, in one commit. Returns the store written.

    Without a target, the result is a new version of the source.
    """
    files = files_at(source)
    written = files if target is None else files_at(target)
    in_place = same_store(files, written)
    if in_place and not changes:
        raise InvalidError(
            "nothing to change; give --layout, --order, --tile, --codec or --encoding, or a target"
        )
    with ExitStack() as stack:
        store = stack.enter_context(Store(files, mode="r+" if in_place else "r"))
        if in_place:
            # The arrays are read inside it, so that a write meanwhile is a conflict rather than lost.
            stack.enter_context(store.transaction())
        names = pick_members(files.location, list(store), None if name is None else [name])
        arrays = [store[each] for each in names]
        members = [Member(x.name, x, x.nbytes, options=_settings(x, changes)) for x in arrays]
        if not in_place:
            contents = Contents(members, store.attrs.asdict() if name is None else {})
            return import_contents(
                contents,
                Path(files.location),
                written if written.remote else Path(written.location),
                progress,
                {"overwrite": overwrite},
            )
        save_all(store, members, progress, {"overwrite": True})
    return Store(files, mode="r+")


def _settings(x: Array, changes: dict[str, object]) -> dict[str, object]:
    """The changes, and the array's own settings for the rest. A new order or layout picks its own tile."""
    schema, order = x._schema, changes.get("order", x.order)
    layout = layout_settings(schema.layout)
    if isinstance(layout, BTree) and order != x.order and (layout.linearization != "blocked" or order == "z"):
        # The new order replaces the linearization, unless it can be the order within blocks.
        layout = replace(layout, linearization=None, block=None, block_order="row", bits=None)
    kept: dict[str, object] = {
        "order": x.order,
        "encoding": x.encoding,
        "codec": schema.codec,
        "layout": layout,
    }
    changes = {key: value for key, value in changes.items() if (key, value) != ("layout", x.layout)}
    if order == x.order and "layout" not in changes:
        kept["tile"] = x.tile
    return kept | changes
