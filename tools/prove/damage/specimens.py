"""Small stores that have every kind of file and block, each with a NumPy model of its versions."""

import errno
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

import arraystore
from arraystore import ATMatrix, BTree, Fragments, LABTree
from arraystore.read.head import Head
from arraystore.storage.disk.files import NoLocksError
from arraystore.storage.disk.local import LocalFiles
from arraystore.storage.history.access import open_repository
from arraystore.storage.refs import Ref, as_refs, segment_name
from arraystore.storage.walk import walk
from arraystore.write.save_options import CodecName, EncodingOption

FILE_KINDS = (
    "newest version",
    "older version",
    "HEAD",
    ".ok",
    "tag",
    "removed tag",
    "tombstone",
    "log header",
)
BLOCK_KINDS = ("index node", "tile header", "page", "write record", "log records")
TAG = "early"


@dataclass(frozen=True)
class Recipe:
    layout: Any
    encoding: EncodingOption = "auto"
    codec: CodecName | None = None
    sparse: bool = False
    dtype: str = "float64"
    shape: tuple[int, int] = (320, 64)
    share: float = 1  # of the trials

    def __str__(self) -> str:
        form = "sparse" if self.sparse else "dense"
        return f"{self.layout.name} {form} {self.dtype} {self.encoding} {self.codec}"


_BTREE, _LABTREE = BTree(capacity=2048, fanout=4), LABTree(capacity=2048, fanout=4)
_ATMATRIX = ATMatrix(block=64, fanout=4, capacity=512)

RECIPES = [
    Recipe(Fragments(), "plain"),
    Recipe(_BTREE, codec="zstd"),
    Recipe(_LABTREE, codec="lz4", sparse=True),
    Recipe(_ATMATRIX, sparse=True),
    # Slices of this one are large enough to be read straight into their results, past the pool.
    Recipe(Fragments(), "plain", shape=(8300, 256), share=0.15),
    Recipe(Fragments(), "plain", "shuffle+zstd"),
    Recipe(Fragments(), "columns", "lz4"),
    Recipe(Fragments(), "dictionary", "gzip"),
    Recipe(Fragments(), "frame", "blosc", dtype="int64"),
    Recipe(Fragments(), "toc"),
    Recipe(Fragments(), "scaled", "auto"),
    Recipe(Fragments(), "bitplanes", dtype="float32"),
    Recipe(Fragments(), "float16", "delta+shuffle+lz4", dtype="float32"),
    Recipe(Fragments(capacity=512), "csr", sparse=True),
    Recipe(Fragments(capacity=512), "csc", "zstd", sparse=True),
    Recipe(Fragments(capacity=512), "alto", sparse=True),
    Recipe(_BTREE, sparse=True),
    Recipe(_LABTREE, "plain"),
    Recipe(_ATMATRIX, "plain", "lz4"),
]


@dataclass(frozen=True, order=True)
class Part:
    """A whole file, or a block in a segment."""

    file: str
    start: int
    length: int
    versions: tuple[int | str, ...] = ()  # those that need it


@dataclass(frozen=True)
class Specimen:
    path: Path
    models: dict[int | str, np.ndarray]  # by version number and tag
    newest: int
    expired: tuple[int, ...]
    parts: dict[str, list[Part]]  # by kind


class _WithoutLocks(LocalFiles):
    """A disk on which vacuum leaves tombstones."""

    def open(self, path: str, write: bool = False) -> Any:
        handle: Any = super().open(path, write)
        handle.lock = _refuse
        return handle


def _refuse(*, exclusive: bool) -> bool:
    raise NoLocksError(errno.ENOLCK, "this disk has no locks")


def build(recipe: Recipe, path: Path, rng: np.random.Generator) -> Specimen:
    def values(*shape: int) -> np.ndarray:
        # Small whole numbers, so that sums and every encoding here are exact.
        drawn = rng.integers(1, 200, shape).astype(recipe.dtype)
        return drawn * (rng.random(shape) < 0.15) if recipe.sparse else drawn

    (rows, columns), model = recipe.shape, values(*recipe.shape)
    x = arraystore.save(
        _WithoutLocks(path),
        sparse.csr_array(model) if recipe.sparse else model,
        layout=recipe.layout,
        encoding=recipe.encoding,
        codec=recipe.codec,
        tile=None if recipe.encoding == "alto" else (min(rows // 2, 2048), columns),
    )
    models: dict[int | str, np.ndarray] = {TAG: model.copy()}
    x.tag(TAG)
    x[10:90, 5:40] = model[10:90, 5:40] = values(80, 35)
    models[x.version] = model.copy()
    x.vacuum(keep=1, older_than=timedelta(0))
    x.refresh()
    models[x.version] = model.copy()
    x.tag("removed")
    x.untag("removed")
    model = np.concatenate([model, values(24, columns)])
    x.append(model[rows:])
    models[x.version] = model.copy()
    cells = np.divmod(rng.choice(300 * columns, 200, replace=False), columns)
    x[cells] = model[cells] = values(200) + 1
    models[x.version] = model.copy()
    x = arraystore.open(path, "r+")  # with locks, small commits are logged
    for step in range(6):
        if step % 3:
            x[step, 3] = model[step, 3] = step
        else:
            x[:, step::2] = model[:, step::2] = values(len(model), len(model.T[step::2]))
        models[x.version] = model.copy()
    return Specimen(path, models, x.version, (0, 1), _parts(path, models, x.version))


def _parts(path: Path, models: dict[int | str, np.ndarray], newest: int) -> dict[str, list[Part]]:
    parts: dict[str, list[Part]] = defaultdict(list)
    repo, users, kinds = open_repository(path), defaultdict[Ref, list[int | str]](list), {}
    pins = {name: repo.pin(name) for name in models}
    for file in sorted(
        each for folder in ("versions", "tags", "retired") for each in (path / folder).iterdir()
    ):
        name: int | str = int(file.name) if file.name.isdigit() else file.name
        own = tuple(each for each, pin in pins.items() if (pin.tag or pin.version.file) == name)
        part = Part(str(file.relative_to(path)), 0, file.stat().st_size, own)
        if file.suffix == ".log":
            logged = {
                each: pin.place
                for each, pin in pins.items()
                if pin.place and f"{pin.version.file}" == file.stem
            }
            end = max(place.offset for place in logged.values())
            parts["log records"].append(Part(part.file, 12, end - 12, tuple(logged)))
            parts["log header"].append(replace(part, length=12))
        else:
            parts[_file_kind(part, pins[newest].version.file)].append(part)
    for name, pin in pins.items():
        for ref, kind in _block_kinds(Head(repo, repo.pin(pin.tag or pin.version.file))).items():
            users[ref] += [name] if not (pin.version.depth and kind == "write record") else []
            kinds[ref] = kind
    for ref, kind in kinds.items():
        base, nonce, start, length = as_refs(ref)[["base", "nonce", "offset", "length"]].item(0)
        if length:
            parts[kind].append(Part(segment_name(base, nonce), start, length, tuple(users[ref])))
    return {kind: sorted(parts[kind]) for kind in (*FILE_KINDS, *BLOCK_KINDS) if parts[kind]}


def _file_kind(part: Part, newest: int) -> str:
    folder, name = part.file.split("/")
    if folder != "versions":
        return "tag" if folder == "tags" else "removed tag"
    if not name.isdigit():
        return "HEAD" if name == "HEAD" else ".ok"
    return "newest version" if int(name) == newest else "older version" if part.versions else "tombstone"


def _block_kinds(head: Head) -> dict[Ref, str]:
    def under(*roots: Ref) -> list[Ref]:
        return [ref.tobytes() for refs in walk(head.repo.files, roots) for ref in refs]

    snapshot = head.snapshot("data")
    assert snapshot.root
    tiles = [ref for _, ref in snapshot.layout.tiles(snapshot.root)]
    # A tile without children has its only page in its own block.
    headers = [ref for ref in tiles if as_refs(ref)["children"][0]]
    return (
        dict.fromkeys(under(*head.version.roots.values()), "write record")
        | dict.fromkeys(under(snapshot.root), "index node")
        | dict.fromkeys(under(*tiles), "page")
        | dict.fromkeys(headers, "tile header")
    )
