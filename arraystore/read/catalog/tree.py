"""The records of a store's arrays as a copy-on-write B+-tree of blocks, ordered by name.

1. A node's children are known by the first name under each, so no node keeps the name of a deleted array.
2. The top node lies in the version file, and all leaves are `height` levels below it.
3. A node that overflows is cut into equal parts, and an empty one is dropped. Only `compact` joins nodes.
4. Records that a commit does not change are copied as they are, and are checked only when they are used.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from arraystore.read.catalog.documents import Body, Roots, WellFormed, put_document, read_document
from arraystore.runtime.errors import CorruptionError
from arraystore.storage.disk.files import Files
from arraystore.storage.refs import Ref
from arraystore.storage.sink import Sink

LEAF_RECORDS = 16  # a commit rewrites this many for each array that it changes, and damage loses as many
_FANOUT = 32
_MAX_HEIGHT = 16


class Record(NamedTuple):
    """An array's JSON, and its blocks by kind: the root `KIND/NAME` of a version or a leaf."""

    fields: Body
    roots: Roots


def records_in(body: Body, roots: Roots) -> dict[str, Record]:
    records = {name: Record(fields, {}) for name, fields in body.get("arrays", {}).items()}
    for key, ref in roots.items():
        kind, _, name = key.partition("/")
        if name in records and kind != "wrote":
            records[name].roots[kind] = ref
    return records


def document_of(records: Mapping[str, Record]) -> tuple[Body, Roots]:
    roots = {f"{kind}/{name}": ref for name, record in records.items() for kind, ref in record.roots.items()}
    return {"arrays": {name: record.fields for name, record in records.items()}}, roots


class Link(NamedTuple):
    """The way to a node, whose names run from `first` to before `end`. A leaf has height 0."""

    ref: Ref
    height: int
    first: str
    end: str | None


@dataclass(frozen=True)
class Node:
    """A leaf has `records`, and any other node a child for each of its `names`."""

    height: int
    names: list[str]
    children: Roots
    records: dict[str, Record]

    @staticmethod
    def of(body: Body, roots: Roots) -> "Node":
        height = body["height"]
        if type(height) is not int or not 0 <= height <= _MAX_HEIGHT:
            raise ValueError("bad height")
        records = {} if height else records_in(body, roots)
        names = sorted(roots if height else records)
        if not names or not isinstance(names[0], str):
            raise ValueError("a node of the catalog names no array")
        return Node(height, names, roots if height else {}, records)

    def link(self, index: int, end: str | None) -> Link:
        name, after = self.names[index], self.names[index + 1 : index + 2]
        return Link(self.children[name], self.height - 1, name, after[0] if after else end)

    def links(self, end: str | None) -> list[Link]:
        return [self.link(index, end) for index in range(len(self.children))]


OnDamage = Callable[[Link], None]


class Tree:
    def __init__(self, files: Files, top: Node | None = None) -> None:
        self.files, self.top = files, top or Node(1, [], {}, {})
        self._last: tuple[Node, Ref] | None = None  # the leaf last found: names in turn are often neighbours

    def find(self, name: str) -> tuple[Record, Ref] | None:
        """An array's record, and the leaf that holds it."""
        if (last := self._last) and name in last[0].records:
            return last[0].records[name], last[1]
        node, end = self.top, None
        while index := bisect_right(node.names, name):
            link = node.link(index - 1, end)
            node, end = self.node(link), link.end
            if not node.height:
                self._last = node, link.ref
                return (node.records[name], link.ref) if name in node.records else None
        return None

    def node(self, link: Link) -> Node:
        node = read_document(self.files, link.ref, Node.of)
        if (node.height, node.names[0]) != (link.height, link.first) or (
            link.end and node.names[-1] >= link.end
        ):
            with WellFormed(self.files, link.ref):
                raise ValueError("a node does not fit its place in the catalog")
        return node

    def leaves(self, on_damage: OnDamage | None = None) -> Iterator[tuple[Node, Ref]]:
        waiting = self.top.links(None)[::-1]
        while waiting:
            link = waiting.pop()
            try:
                node = self.node(link)
            except CorruptionError:
                if on_damage is None:
                    raise
                on_damage(link)
                continue
            waiting += node.links(link.end)[::-1]
            if not node.height:
                yield node, link.ref

    def differing(self, other: "Tree") -> set[str]:
        """The names whose records differ. Nodes that the trees share are not read."""
        trees, found = (self, other), (dict[str, Record](), dict[str, Record]())
        levels = [tree.top.links(None) for tree in trees]
        for height in reversed(range(max(self.top.height, other.top.height))):
            shared = {link.ref for link in levels[0]} & {link.ref for link in levels[1]}
            for side, tree in enumerate(trees):
                links, levels[side] = [link for link in levels[side] if link.ref not in shared], []
                for link in links:
                    node = tree.node(link) if link.height == height else None
                    levels[side] += node.links(link.end) if node else [link]
                    found[side].update(node.records if node else {})
        return {name for name in {*found[0], *found[1]} if found[0].get(name) != found[1].get(name)}

    def write(self, changes: Mapping[str, Record | None], sink: Sink) -> tuple[int, Roots]:
        """Write the nodes that these changes replace. Returns the height and children of the new top."""
        height = self.top.height
        children = self._children(self.top, None, sorted(changes), changes, sink)
        while len(children) > _FANOUT:
            height, children = height + 1, _put_branches(children, height, sink)
        return height, children

    def _children(
        self, node: Node, end: str | None, names: list[str], changes: Mapping[str, Record | None], sink: Sink
    ) -> Roots:
        if not node.names:
            return _put_leaves(dict(changes), sink)
        children = dict(node.children)
        for index, group in groupby(names, lambda name: max(bisect_right(node.names, name) - 1, 0)):
            link = node.link(index, end)
            child = self.node(link)
            del children[link.first]
            if child.height:
                below = self._children(child, link.end, list(group), changes, sink)
                children |= _put_branches(below, child.height, sink)
            else:
                children |= _put_leaves(child.records | {name: changes[name] for name in group}, sink)
        return children


def _put_leaves(records: Mapping[str, Record | None], sink: Sink) -> Roots:
    kept, leaves = {name: record for name, record in records.items() if record}, {}
    for names in _parts(sorted(kept), LEAF_RECORDS):
        body, roots = document_of({name: kept[name] for name in names})
        leaves[names[0]] = put_document(sink, {"height": 0, **body}, roots)
    return leaves


def _put_branches(children: Roots, height: int, sink: Sink) -> Roots:
    return {
        names[0]: put_document(sink, {"height": height}, {name: children[name] for name in names})
        for names in _parts(sorted(children), _FANOUT)
    }


def _parts(names: Sequence[str], most: int) -> list[Sequence[str]]:
    count = -(-len(names) // most)
    return [names[a:b] for a, b in pairwise(len(names) * i // max(count, 1) for i in range(count + 1))]
