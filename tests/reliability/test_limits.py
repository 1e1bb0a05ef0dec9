"""Past each limit in docs/guide.md, writing and reading are refused at once, in a child with little memory."""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import arraystore
from arraystore import CorruptionError, InvalidError
from arraystore.storage.codecs import Codec
from arraystore.tiles.tile import Header
from tests.paths import ROOT
from tools.prove.fuzz.mutation import Block, Editor

ADDRESS_SPACE = 1 << 30
CPU_SECONDS = 30  # for all cases together, which would each take hours or gigabytes if they were not refused


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


WRITES = {
    "axes": (lambda path: arraystore.create(path, (1,) * 33), "32 axes"),
    "length": (lambda path: arraystore.create(path, (2**62 + 1,)), r"2\*\*62"),
    "keys": (lambda path: arraystore.create(path, (2**40, 2**40), layout="btree"), "limit of a tree"),
    "tile": (lambda path: arraystore.create(path, (2**20, 2**20), tile=(2**20, 2**20)), "512 MiB"),
    "attribute size": (
        lambda path: arraystore.create(path, (1,), attrs={"a": np.broadcast_to(0, 2**40)}),
        "1 MiB",
    ),
    "attribute depth": (lambda path: arraystore.create(path, (1,), attrs={"a": nested(33)}), "32 levels"),
    "name": (lambda path: arraystore.create(path, (1,), name="n" * 256), "255"),
    "budget": (lambda path: arraystore.configure(memory=1000), "1MiB"),
}


def with_record(path, **fields):
    arraystore.save(path, np.ones((4, 4))).close()
    editor = Editor(path)
    editor.fields["body"]["arrays"]["data"] |= fields
    editor.finish()


def deep_json(path):
    with_record(path)
    Editor(path).finish(b"[" * 1_000_000)


def huge_version(path):
    with_record(path)
    os.truncate(path / "versions/1", 1 << 36)


def sparse_store(path, layout):
    """An editor for a store of one cell, and its root."""
    with arraystore.create(path, (2**20, 2**20), layout=layout, sparse=True) as x, x.transaction():
        x[3, 4], x.keep = 1, 99  # a new policy keeps it out of the log
    editor = Editor(path)
    return editor, editor.roots["array/data"]


def publish(editor, root):
    editor.roots["array/data"] = root
    editor.link()
    editor.finish()


def huge_block(path):
    editor, root = sparse_store(path, "fragments")
    root.ref["size"] = 2**32 - 1
    publish(editor, root)


def huge_tile(path):
    """A few kilobytes that name a page of 64 MiB 60,000 times."""
    editor, root = sparse_store(path, "fragments")
    tile, codec, count = root.children[0], Codec("zstd"), 60_000
    page = Block(editor.put(codec.encode(bytes(1 << 26))), [], b"", "page", tile)
    page.ref["size"], page.ref["codec"] = 1 << 26, codec.id
    tile.children = [page] * count
    tile.payload = Header(3, 8, 1, count, 2, count, 0, 0).pack() + np.array([3, 4, 4, 5]).tobytes() * count
    editor.store(tile)
    publish(editor, root)


def stacked(editor, rows, children):
    node = Block(None, children, np.array(rows).tobytes(), "index node", None)
    editor.store(node)
    return node


def table_chain(path, layout, depth, shared):
    """Each node adds up. If `shared`, it lists the one below twice, so that there are 2**depth ways down."""
    editor, root = sparse_store(path, layout)
    tile, leaf = root.children[0], np.frombuffer(root.payload, np.int64)
    node, row = tile, leaf
    for _ in range(depth):
        other, beside = (node, row) if shared else (tile, leaf)
        node, row = stacked(editor, [row, beside], [node, other]), np.append(row[:4], row[4:] + beside[4:])
    publish(editor, stacked(editor, [row], [node]))


def tree_chain(path, depth, shared):
    editor, node = sparse_store(path, "btree")
    stamp, row = np.split(np.frombuffer(node.payload, np.int64).copy(), [3])
    for level in range(1, depth):
        row[1] = level
        node = stacked(editor, [*stamp, *row, *row] if shared else [*stamp, *row], [node] * (1 + shared))
    publish(editor, node)


def block_chain(path):
    editor, root = sparse_store(path, "fragments")
    node = stacked(editor, [0, 3, 4], [])
    for _ in range(101):
        node = stacked(editor, [], [node])
    editor.roots["wrote/data"] = node
    publish(editor, root)


def read(x):
    x[:9, :9]


READS = {
    "axes": (partial(with_record, shape=[1] * 33, tile=[1] * 33), read, "32 axes"),
    "length": (partial(with_record, shape=[2**62 + 1, 4]), read, r"2\*\*62"),
    "tile": (partial(with_record, tile=[2**20, 2**20]), read, "512 MiB"),
    "attribute size": (partial(with_record, attrs={"a": "x" * 2**20}), read, "1 MiB"),
    "attribute depth": (partial(with_record, attrs={"a": nested(33)}), read, "32 levels"),
    "version depth": (deep_json, read, "not a version"),
    "version size": (huge_version, read, "64 MiB"),
    "block size": (huge_block, read, "block is larger"),
    "pages of a tile": (huge_tile, lambda x: list(x.cells()), "pages are larger"),
    "block depth": (block_chain, arraystore.Array.verify, "100 deep"),
    "btree depth": (partial(tree_chain, depth=70, shared=False), read, "impossible node"),
    "btree sharing": (partial(tree_chain, depth=50, shared=True), read, "out of order"),
}
for _layout, _depth, _edit in [
    ("fragments", 16, lambda x: x.resize((9, 4))),
    ("atmatrix", 64, lambda x: x.__setitem__((3, 5), 2)),
]:
    _deep = partial(table_chain, layout=_layout, depth=_depth + 1, shared=False)
    _shared = partial(table_chain, layout=_layout, depth=40, shared=True)
    READS[f"{_layout} depth"] = _deep, read, f"{_depth} levels"
    READS[f"{_layout} sharing"] = _shared, read, "node twice"
    READS[f"{_layout} sharing, stats"] = _shared, arraystore.Array.stats, "node twice|levels deep"
    READS[f"{_layout} sharing, editing"] = _shared, _edit, "node twice|levels deep|overlap"


def answer(call, *arguments):
    try:
        call(*arguments)
    except arraystore.Error as error:
        return [kind.__name__ for kind in type(error).__mro__], str(error)
    return [], "accepted"


def use_at(path, use):
    with arraystore.open(path, "r+") as x:
        use(x)


def child(folder):
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    arraystore.configure(memory="64MB", threads=1)
    answers = {f"write {name}": answer(write, folder / name) for name, (write, _) in WRITES.items()}
    for name, (make, use, _) in READS.items():
        make(path := folder / f"read {name}")
        answers[path.name] = answer(use_at, path, use)
    print(json.dumps(answers))


@pytest.fixture(scope="module")
def answers():
    if sys.platform != "linux":
        pytest.skip("only Linux enforces RLIMIT_AS")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        done = subprocess.run(
            [sys.executable, "-m", "tests.reliability.test_limits", folder],
            cwd=ROOT,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_each_limit_is_refused_by_name(answers):
    expected = {f"write {name}": (InvalidError, words) for name, (_, words) in WRITES.items()}
    expected |= {f"read {name}": (CorruptionError, words) for name, (_, _, words) in READS.items()}
    wrong = {
        name: answers[name]
        for name, (kind, words) in expected.items()
        if kind.__name__ not in answers[name][0] or not re.search(words, answers[name][1])
    }
    assert not wrong


def test_values_at_the_limits_are_kept(fast_path):
    attrs = {"deep": nested(32), "long": "x" * (2**20 - 100)}
    arraystore.create(fast_path, (2**62, *(1,) * 31), name="n" * 255, attrs=attrs).close()
    with arraystore.open(fast_path) as x:
        assert (x.ndim, x.attrs.asdict()) == (32, attrs)


if __name__ == "__main__":
    child(Path(sys.argv[1]))
