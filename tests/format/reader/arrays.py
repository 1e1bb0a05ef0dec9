"""The four layouts: from an array's record and root to its cells."""

import ml_dtypes
import numpy as np

from .keys import in_order, key_count, tree_coords
from .statistics import check_statistics
from .tiles import Tile


def dtype_of(record):
    return np.dtype(getattr(ml_dtypes, record["dtype"], record["dtype"])).newbyteorder("<")


def tile_at(folder, ref):
    children, payload = folder.block(ref)
    return Tile(payload, [folder.block(child)[1] for child in children])


def table_tiles(folder, ref, rank, depth=1):
    """(tile, lows, highs, depth) under a table, in its order."""
    children, payload = folder.block(ref)
    numbers, width = np.frombuffer(payload, "<i8"), 2 * rank + 5
    count = (len(numbers) - len(children)) // (width - 1)
    entries = numbers[: count * width].reshape(count, width)
    described = dict(zip(numbers[count * width :].tolist(), children[count:], strict=True))
    for place, (child, entry) in enumerate(zip(children[:count], entries, strict=True)):
        if entry[2 * rank] == 1:
            tile = tile_at(folder, child)
            tile.statistics = folder.block(described[place])[1] if place in described else None
            yield tile, entry[:rank], entry[rank : 2 * rank], depth
        else:
            yield from table_tiles(folder, child, rank, depth + 1)


def tree_leaves(folder, ref, rank, depth=1):
    """(tile, [first key], [last key + 1], depth) under an inner node."""
    children, payload = folder.block(ref)
    entries = np.frombuffer(payload, "<i8")[1 + rank :].reshape(len(children), 2 * rank + 8)
    for child, entry in zip(children, entries, strict=True):
        if entry[1] == 0:
            yield tile_at(folder, child), entry[3:4], entry[4:5], depth
        else:
            yield from tree_leaves(folder, child, rank, depth + 1)


WALKS = {
    "fragments": table_tiles,
    "atmatrix": table_tiles,
    "btree": tree_leaves,
    "labtree": tree_leaves,
}


def tiles_of(folder, version, name):
    record = version["body"]["arrays"][name]
    root = folder.root(version, f"array/{name}")
    walk = WALKS[record["layout"]["name"]]
    return list(walk(folder, root, max(len(record["shape"]), 1))) if root else []


def box_coords(lows, highs, order):
    """The cells of a box in the order of its dense tile."""
    shape = (highs - lows).tolist()
    coords = in_order(np.arange(key_count(order, shape)), order, shape)
    return coords[:, (shape > coords.T).all(axis=1)] + lows[:, None]


def read_cells(folder, version, name, bits=None):
    """The cells that differ from the fill value: coordinates in C order, and values."""
    record = version["body"]["arrays"][name]
    dtype, shape = dtype_of(record), record["shape"] or [1]
    raw = np.dtype(f"V{dtype.itemsize}")
    tree = WALKS[record["layout"]["name"]] is tree_leaves
    all_coords, all_values = [np.zeros((len(shape), 0), np.int64)], [np.zeros(0, raw)]
    for tile, lows, highs, _ in tiles_of(folder, version, name):
        if tile.sparse:
            coords, values = tile.cells()
        else:
            coords = box_coords(lows, highs, "row" if tree else record["order"])
            values = tile.matrix(bits).ravel()
            if not tree and tile.statistics and bits is None:
                box = np.empty(highs - lows, raw)
                box[tuple(coords - lows[:, None])] = values
                check_statistics(tile.statistics, box.view(dtype).reshape(len(box), -1))
        assert coords.shape[1] == len(values)
        assert ((lows <= coords.T) & (highs > coords.T)).all()
        all_coords.append(coords)
        all_values.append(values)
    if tree and len(all_coords) > 1:
        stamp = np.frombuffer(folder.block(folder.root(version, f"array/{name}"))[1], "<i8")
        keyed = stamp[1 : 1 + len(shape)].tolist()
        all_coords[1:] = [tree_coords(keys[0], record, keyed) for keys in all_coords[1:]]
    for place, data in record.get("logged", ()):
        if len(place) % 2:
            coords = np.frombuffer(data, "<i8", place[1] * place[2]).reshape(place[1:])
            data = data[coords.nbytes :]
        else:
            coords = box_coords(*np.reshape(place, (2, -1)), "row")
        all_coords.append(coords)
        all_values.append(np.frombuffer(data, raw))
    coords, values = np.hstack(all_coords)[:, ::-1], np.concatenate(all_values)[::-1]
    coords, newest = np.unique(coords, axis=1, return_index=True)
    values = values[newest]
    stored = values != np.frombuffer(bytes.fromhex(record["fill"]), raw)
    assert (shape > coords[:, stored].T).all()
    return coords[:, stored], values[stored].view(dtype)


def read_dense(folder, version, name, bits=None):
    record = version["body"]["arrays"][name]
    coords, values = read_cells(folder, version, name, bits)
    raw = np.dtype(f"V{values.itemsize}")
    dense = np.empty(record["shape"] or [1], raw)
    dense[...] = np.frombuffer(bytes.fromhex(record["fill"]), raw)[0]
    dense[tuple(coords)] = values.view(raw)
    return dense.view(values.dtype).reshape(record["shape"])


def read_items(folder, version, name):
    """The cells of a text or ragged array, in a flat list. A missing text is None."""
    record = version["body"]["arrays"][name]
    assert {"offsets", "values"} <= set(record["owns"])
    codes, offsets, values = (
        read_dense(folder, version, name + role) for role in ("", "\x1foffsets", "\x1fvalues")
    )
    items = [None if code == -1 else values[offsets[code] : offsets[code + 1]] for code in codes.flat]
    if record["holds"] == "ragged":
        return items
    return [item if item is None else item.tobytes().decode("utf-8") for item in items]
