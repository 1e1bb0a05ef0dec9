"""Changing one thing in a store's newest version, and making every checksum above it sound again."""

import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

import arraystore
from arraystore.read.catalog.logged import takes_writes
from arraystore.storage.codecs import codec_of
from arraystore.storage.history.access import open_repository
from arraystore.storage.refs import REF, segment_name

PARTS = (
    "page",
    "tile header",
    "index node",
    "statistics",
    "write record",
    "reference",
    "compressed block",
    "version file",
    "log record",
)

_EDGES = [0, 1, 2, 3, 4, 7, 8, 16, 33, 255, 256, 2**15, 2**16, 2**24, 2**26, 2**30, 2**31, 2**32 - 1, 2**40]
_EDGES += [2**62, 2**63 - 1, 2**63, 2**64 - 1]
_JSON: list[Any] = [
    None,
    True,
    False,
    -1,
    1.5,
    1e300,
    float("nan"),
    10**30,
    "",
    "x",
    "\ud800",
    [],
    {},
    [[]],
    {"a": 1},
]
_JSON += [
    "row",
    "column",
    "z",
    "blocked",
    "interleaved",
    "btree",
    "labtree",
    "atmatrix",
    "fragments",
    "bitplanes",
]
_JSON += [
    "alto",
    "csc",
    "csr",
    "toc",
    "int8",
    "int32",
    "float64",
    "bool",
    "object",
    "bfloat16",
    "datetime64[s]",
]


def mutated(rng: Random, data: bytes, widths: tuple[int, ...] = (1, 2, 4, 8)) -> bytes:
    """Mostly a number changed in place, since a wrong length is refused before the loops are reached."""
    kind, width = rng.random(), rng.choice(widths)
    if kind < 0.05 or len(data) < width:
        return data + rng.randbytes(rng.choice([1, 8, 19]))
    if kind < 0.12:
        return data[: rng.choice([rng.randrange(len(data)), len(data) - width])]
    near = rng.randrange(min(len(data), rng.choice([32, 128, 1024])))
    at = rng.choice([near, near, len(data) - 1 - near, rng.randrange(len(data))]) // width * width
    old = int.from_bytes(data[at : at + width], "little")
    if kind < 0.2:
        run = len(data[at : at + rng.choice([16, 256, 4096])])
        return data[:at] + rng.choice([bytes(run), b"\xff" * run, rng.randbytes(run)]) + data[at + run :]
    new = _near(rng, old, 8 * width) % (1 << 8 * width)
    return (data[:at] + new.to_bytes(width, "little") + data[at + width :])[: len(data)]


def _near(rng: Random, old: int, bits: int) -> int:
    flipped = old ^ 1 << rng.randrange(bits)
    return rng.choice(
        [old + 1, old - 1, old * 2 + 8, old // 2, flipped, rng.randrange(40), *rng.sample(_EDGES, 3)]
    )


@dataclass(eq=False)
class Block:
    ref: np.ndarray  # one REF record, or what a mutation made of it
    children: list["Block"]
    payload: bytes
    part: str
    parent: "Block | None"

    def family(self) -> Iterator["Block"]:
        yield self
        for child in self.children:
            yield from child.family()


class Editor:
    """The newest version of a store, with its blocks in memory. New blocks go to one more segment."""

    def __init__(self, path: Path, nonce: int = 1, back: int = 0) -> None:
        self.path, self._nonce, self._segment = path, nonce, bytearray()
        self.number = (
            max(int(file.name) for file in (path / "versions").iterdir() if file.name.isdecimal()) - back
        )
        self.fields = json.loads((path / f"versions/{self.number}").read_bytes()[16:])
        self._files = {f"segments/{file.name}": file.read_bytes() for file in (path / "segments").iterdir()}
        record = next(iter(self.fields["body"]["arrays"].values()))
        self._rank, self._tree = len(record["tile"]), "tree" in record["layout"]["name"]
        self.roots = {
            name: self._load(
                np.frombuffer(bytes.fromhex(text), REF), "index node" if "array/" in name else "write record"
            )
            for name, text in self.fields["roots"].items()
        }

    def stored(self, ref: np.ndarray) -> bytes:
        base, nonce, offset, length = ref.item(0)[:4]
        return self._files[segment_name(base, nonce)][offset : offset + length]

    def _load(self, ref: np.ndarray, part: str, parent: Block | None = None) -> Block:
        data = self.stored(ref)
        *_, size, _, count, codec = ref.item(0)
        if codec:
            codec_of(codec).decode(np.frombuffer(data, np.uint8), out := np.empty(size, np.uint8))
            data = out.tobytes()
        block = Block(ref.copy(), [], data[count * REF.itemsize :], part, parent)
        if part == "index node":
            numbers = self.entries(block.payload, count)
            tiles = numbers[:, 1] == 0 if self._tree else numbers[:, 2 * self._rank] == 1
            parts = ["tile header" if tile else part for tile in tiles] + ["statistics"] * (
                count - len(tiles)
            )
        else:
            parts = ["page" if part == "tile header" else part] * count
        refs = np.frombuffer(data, REF, count)
        block.children = [self._load(refs[i : i + 1], parts[i], block) for i in range(count)]
        return block

    def entries(self, payload: bytes, children: int) -> np.ndarray:
        """Those of an index node, or none if they do not fit its children. Each block of statistics adds a number."""
        skipped, width = 8 * (1 + self._rank) * self._tree, 2 * self._rank + (8 if self._tree else 5)
        count, odd = divmod(len(payload) - skipped - 8 * children, 8 * (width - 1))
        count *= not odd and 0 < count <= children
        return np.frombuffer(payload[skipped:][: 8 * count * width], np.int64).reshape(count, width)

    def put(self, stored: bytes, children: int = 0) -> np.ndarray:
        record = (
            0,
            self._nonce,
            len(self._segment),
            len(stored),
            len(stored),
            kernels.crc32c(stored),
            children,
            0,
        )
        self._segment += stored
        return np.array([record], REF)

    def store(self, block: Block | None) -> None:
        """Write the block as it now is, and then each block above it."""
        while block is not None:
            refs = b"".join(child.ref.tobytes() for child in block.children)
            block.ref = self.put(refs + block.payload, len(block.children))
            block = block.parent

    def add_up(self, node: Block) -> None:
        """Make the entries above a changed index node agree with it, or reading would stop at them."""
        rank, skipped = self._rank, 8 * (1 + self._rank) * self._tree
        while (parent := node.parent) and len(rows := self.entries(node.payload, len(node.children))):
            above = self.entries(parent.payload, len(parent.children)).copy()
            entry, lows = rows.sum(axis=0), 8 * self._tree
            entry[lows : lows + rank] = rows[:, lows : lows + rank].min(axis=0)
            entry[lows + rank : lows + 2 * rank] = rows[:, lows + rank : lows + 2 * rank].max(axis=0)
            position = parent.children.index(node)
            if self._tree:
                entry[[0, 1, 3, 4]] = *above[position, :2], rows[0, 3], rows[-1, 4]
            above[position] = entry
            rest = parent.payload[skipped + above.nbytes :]
            parent.payload, node = parent.payload[:skipped] + above.tobytes() + rest, parent

    def link(self) -> None:
        self.fields["roots"] = {name: block.ref.tobytes().hex() for name, block in self.roots.items()}

    def finish(self, text: bytes | None = None) -> None:
        (self.path / segment_name(0, self._nonce)).write_bytes(self._segment)
        file = self.path / f"versions/{self.number}"
        covered = file.read_bytes()[12:16] + (json.dumps(self.fields).encode() if text is None else text)
        file.unlink()
        file.write_bytes(b"ARRSTORE" + struct.pack("<I", kernels.crc32c(covered)) + covered)


def mutate_store(rng: Random, path: Path) -> str:
    """Returns which of `PARTS` was changed."""
    editor = Editor(path, rng.getrandbits(63))
    blocks = [block for root in editor.roots.values() for block in root.family()]
    choices = {part: [block for block in blocks if block.part == part] for part in PARTS}
    choices["page"] = choices["page"] or choices["tile header"]  # which then hold their pages
    choices["reference"] = choices["version file"] = choices["log record"] = blocks
    choices["compressed block"] = [block for block in blocks if block.ref["codec"][0]]
    weights = [
        weight * bool(choices[part]) for part, weight in zip(PARTS, (7, 5, 5, 4, 1, 2, 1, 3, 2), strict=True)
    ]
    [part] = rng.choices(PARTS, weights)
    if part == "log record":
        _log_a_mutant(rng, path)
        return part
    if part == "version file":
        if rng.random() < 0.15:  # only history, verify and vacuum read an older one
            editor = Editor(path, back=1)
        _mutate_json(rng, editor.fields)
        editor.finish(mutated(rng, json.dumps(editor.fields).encode(), (1,)) if rng.random() < 0.05 else None)
        return part
    # The largest blocks are those in the store's own encoding; the later commit added small ones.
    [block] = rng.choices(choices[part], [len(block.payload) ** 0.5 + 1 for block in choices[part]])
    if part == "reference":
        _mutate_ref(rng, block, blocks)
        editor.store(block.parent)
    elif part == "compressed block":
        old, block.ref = block.ref, editor.put(mutated(rng, editor.stored(block.ref)))
        for name in ("size", "children", "codec"):
            block.ref[name] = old[name]
        editor.store(block.parent)
    else:
        keep = 24 * (part == "page" != block.part)
        for _ in range(rng.choice([1, 1, 2, 4])):
            block.payload = block.payload[:keep] + _mutated_payload(rng, block.payload[keep:], part)
        if part == "index node" and rng.random() < 0.8:
            editor.add_up(block)
        editor.store(block)
    editor.link()
    editor.finish()
    return part


def _log_a_mutant(rng: Random, path: Path) -> None:
    """Make a small commit, and log a changed copy of its record after it."""
    with arraystore.open(path, "r+") as x, x.transaction():
        x.attrs["step"] = 1
        if takes_writes(x._schema):
            values = ([1], [2]) if x.ragged else ("1", "2") if x.dtype.kind == "T" else (1, 2)
            x[(0,) * x.ndim], x[(slice(1, 2),) * x.ndim] = values
            if x._schema.holds:
                x.append([values[0]], labels=["new"])
            elif math.prod(x.shape[1:]) < 1000:
                x.append(np.ones(x.shape[1:], x.dtype))
    repo = open_repository(path)
    with repo.turn():
        newest, appender = repo.appender(repo.newest())
        record, note = newest.version.log[-1], {"operation": "write", "changes": {"data": {}}}
        end = 20 + int.from_bytes(record[16:20], "little")
        edits = json.loads(record[20:end])
        if (kind := rng.random()) < 0.75:
            holder, key = rng.choice(list(_places(edits if kind < 0.6 else note)))
            old = holder[key]
            holder[key] = (
                _near(rng, old, 12) if isinstance(old, int) and rng.random() < 0.7 else rng.choice(_JSON)
            )
        text = json.dumps(edits).encode()
        record = record[:16] + struct.pack("<I", len(text)) + text + record[end:]
        assert appender and appender.add(
            note | {"operation": "write"}, record if kind < 0.75 else mutated(rng, record)
        )
        appender.commit(repo.guard)


def _mutated_payload(rng: Random, payload: bytes, part: str) -> bytes:
    return mutated(rng, payload, (8,)) if part in ("index node", "write record") else mutated(rng, payload)


def _mutate_ref(rng: Random, block: Block, blocks: list[Block]) -> None:
    if rng.random() < 0.6:  # a sound block in the wrong place
        alike = [other for other in blocks if other.part == block.part]
        block.ref = rng.choice(rng.choice([alike, blocks])).ref.copy()
        return
    name = rng.choice(["base", "offset", "length", "size", "size", "children", "children", "codec"])
    bits = 8 * REF[name].itemsize
    block.ref[name] = _near(rng, int(block.ref[name][0]), bits) % (1 << bits)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    keys = value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _mutate_json(rng: Random, fields: dict[str, Any]) -> None:
    holder, key = rng.choice(list(_places(rng.choice([fields, fields["body"]["arrays"]]))))
    old, kind = holder[key], rng.random()
    if kind < 0.1:
        del holder[key]
    elif isinstance(old, bool) and kind < 0.8:
        holder[key] = not old
    elif isinstance(old, int) and kind < 0.8:
        holder[key] = _near(rng, old, 12)
    elif isinstance(old, list) and kind < 0.6:
        holder[key] = rng.choice([old[1:], old * 2, old[::-1], [*old, 1], old * 40])
    else:
        holder[key] = rng.choice([*_JSON, *_EDGES[::3]])
