"""What is done to a store while it crashes, and what NumPy says it holds after each call."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import arraystore
from arraystore import Store
from arraystore.storage.disk.local import LocalFiles
from arraystore.upkeep.backup import copy_store

# Small nodes, so that a small matrix has several tiles and levels.
LAYOUTS = {
    "fragments": arraystore.Fragments(capacity=64),
    "btree": arraystore.BTree(capacity=64, fanout=4),
    "labtree": arraystore.LABTree(capacity=64, fanout=4),
    "atmatrix": arraystore.ATMatrix(block=8, fanout=4),
}
SHAPE = (16, 16)


@dataclass(frozen=True)
class Kind:
    """Of array."""

    layout: str
    sparse: bool

    def __str__(self) -> str:
        return f"{'sparse' if self.sparse else 'dense'} {self.layout}"

    def options(self) -> dict[str, Any]:
        return {"layout": LAYOUTS[self.layout], "tile": (8, 16)}

    def values(self, seed: int, shape: tuple[int, int] = SHAPE) -> np.ndarray:
        rng = np.random.default_rng(seed)
        return rng.random(shape) * (rng.random(shape) < (0.25 if self.sparse else 1))

    def given(self, values: np.ndarray) -> Any:
        return scipy.sparse.csr_array(values) if self.sparse else values


KINDS = [Kind(layout, sparse) for layout in LAYOUTS for sparse in (False, True)]


@dataclass(frozen=True)
class Contents:
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def __eq__(self, other: Any) -> bool:
        alike = self.attrs == other.attrs and self.arrays.keys() == other.arrays.keys()
        return alike and all(np.array_equal(self.arrays[name], other.arrays[name]) for name in self.arrays)


@dataclass(frozen=True)
class Model:
    """The contents of each commit that changed any, of which the last `kept` must still open, and the tags."""

    commits: tuple[Contents, ...] = (Contents(),)
    kept: int = 1
    tags: Mapping[str, Contents] = field(default_factory=dict)

    @property
    def head(self) -> Contents:
        return self.commits[-1]

    def committing(self, contents: Contents) -> "Model":
        return replace(self, commits=(*self.commits, contents), kept=self.kept + 1)


class User:
    """Keeps one handle open from call to call."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def store(self) -> Store:
        return Store(self.path, "r+")

    @property
    def is_open(self) -> bool:
        return "store" in self.__dict__

    @property
    def version(self) -> int:
        return self.store.version if self.is_open else 0

    def close(self) -> None:
        if self.is_open:
            self.__dict__.pop("store").close()


@dataclass(frozen=True)
class Call:
    """One acknowledged operation, on the store and on the model."""

    run: Callable[[User], object]
    model: Callable[[Model], Model]


@dataclass(frozen=True)
class Scenario:
    """`setup` runs undisturbed. With none, the calls start where there is no store."""

    setup: list[Call]
    calls: list[Call]
    locks: bool = True
    local: bool = True  # or else a network mount
    staged: bool = False  # a new store appears whole, never empty
    backup: bool = False  # the store is a copy, with its source's version numbers
    gaps: bool = False  # a held version may outlast later ones
    vacuumed: bool = False  # by someone else, so no old version need be there

    @cached_property
    def models(self) -> list[Model]:
        """Before each of the calls, and after the last."""
        models = [Model()]
        for call in self.setup + self.calls:
            models.append(call.model(models[-1]))
        return [replace(model, kept=1) if self.vacuumed else model for model in models[len(self.setup) :]]


def _adding(arrays: dict[str, np.ndarray]) -> Callable[[Model], Model]:
    return lambda model: model.committing(replace(model.head, arrays={**model.head.arrays, **arrays}))


def _save(kind: Kind, name: str, seed: int, keep: int | None = None) -> Call:
    values = kind.values(seed)
    options: dict[str, Any] = kind.options() | {"name": name, "keep": keep, "overwrite": True}

    def run(user: User) -> None:
        user.close()  # its pin would hold up the policy
        arraystore.save(user.path, kind.given(values), **options).close()

    def model(before: Model) -> Model:
        after = _adding({name: values})(before)
        return replace(after, kept=keep or after.kept)

    return Call(run, model)


def _interrupted_save(kind: Kind) -> Call:
    def interrupt(done: int, total: int) -> None:
        if done == total:
            raise InterruptedError

    def run(user: User) -> None:
        with suppress(InterruptedError):
            arraystore.save(user.path, kind.given(kind.values(1)), progress=interrupt, **kind.options())

    return Call(run, lambda model: model)


def _edit(change: Callable[[Any, Any], None], *, buffer: int | None = None, rival: bool = False) -> Call:
    """`change(arrays, attrs)` in one transaction. A rival compacts meanwhile, so that it has to rebase."""

    def run(user: User) -> None:
        with user.store.transaction(buffer=buffer):
            change(user.store, user.store.attrs)
            if rival:
                with Store(user.path, "r+") as other:
                    other.compact()

    def model(before: Model) -> Model:
        arrays, attrs = {name: x.copy() for name, x in before.head.arrays.items()}, dict(before.head.attrs)
        change(arrays, attrs)
        return before.committing(Contents(arrays, attrs))

    return Call(run, model)


def _write(key: Any, value: float, *, rival: bool = False) -> Call:
    return _edit(lambda arrays, _: arrays["x"].__setitem__(key, value), rival=rival)


def _append(kind: Kind) -> Call:
    rows = kind.values(5, (11, SHAPE[1]))
    return Call(
        lambda user: user.store["x"].append(kind.given(rows)),
        lambda model: _adding({"x": np.vstack([model.head.arrays["x"], rows])})(model),
    )


def _append_row(kind: Kind) -> Call:
    row = kind.values(9, (1, SHAPE[1]))
    return Call(
        lambda user: user.store["x"].append(row),
        lambda model: _adding({"x": np.vstack([model.head.arrays["x"], row])})(model),
    )


def _cell(key: tuple[int, int], value: float) -> Call:
    return Call(lambda user: user.store["x"].__setitem__(key, value), _write(key, value).model)


def _beside_a_reader(call: Call, version: int) -> Call:
    def run(user: User) -> None:
        with suppress(arraystore.VersionExpiredError), Store(user.path, version=version):
            call.run(user)
            return
        call.run(user)

    return Call(run, call.model)


def _import(kind: Kind, folder: Path) -> Call:
    source, arrays = folder / "source.npz", {"a": kind.values(6)}
    options = kind.options()
    if kind.sparse:
        scipy.sparse.save_npz(source, kind.given(arrays["a"]))
        options["name"] = "a"
    else:
        arrays["b"] = kind.values(7)
        np.savez(source, a=arrays["a"], b=arrays["b"])
    return Call(lambda user: arraystore.import_file(source, user.path, **options).close(), _adding(arrays))


def _save_in_waste(kind: Kind) -> Call:
    """Leaves dead bytes in a segment, so that compaction has blocks to move on any layout."""
    values, waste = kind.values(1), np.random.default_rng(0).bytes(1000)

    def run(user: User) -> None:
        with Store(user.path, "a") as store, store.transaction():
            store.save("waste", np.frombuffer(waste, np.uint8))
            store.save("x", kind.given(values), **kind.options())
            del store["waste"]

    return Call(run, _adding({"x": values}))


def _backups(kind: Kind, folder: Path) -> list[Call]:
    """Copies of a store as it is at two times, between which it was written to, tagged, compacted and vacuumed."""
    source, first = folder / f"source of {kind}.arr", Contents({"x": kind.values(1)})
    second = Contents({"x": first.arrays["x"].copy(), "y": kind.values(2)})
    second.arrays["x"][2:6, :8] = 1

    if not source.exists():
        with Store(source, "a") as store:
            store.save("x", kind.given(first.arrays["x"]), **kind.options())
            store.tag("first")
            store["x"][2:6, :8] = 1
            store.save("y", kind.given(second.arrays["y"]), **kind.options())
            store.compact()
            store.vacuum(keep=1)
            store.tag("second")

    def copy(version: str | None, tags: bool, user: User) -> None:
        user.close()
        with Store(LocalFiles(source), version=version) as store:  # on the real disk, even under a simulator
            copy_store(store._session.head, user.path, tags, True, None)

    return [
        Call(partial(copy, "first", True), lambda model: Model((first,), 1, {"first": first})),
        Call(partial(copy, None, False), lambda model: model.committing(second)),
        Call(partial(copy, None, True), _tag("second").model),
    ]


def _items(ragged: bool) -> list[Call]:
    """A labelled text or ragged array is saved, appended to, and assigned to."""
    given: list[Any] = [[5, 1], [], [7], [2, 2, 2], [9]] if ragged else ["red", "", "red", "cyan", "blue"]
    labels = list("abcd")

    def holding(*picks: int) -> Callable[[Model], Model]:
        return _adding({"x": listed([given[at] for at in picks], labels[: len(picks)])})

    def save(user: User) -> None:
        arraystore.save(user.path, given[:3], name="x", ragged=ragged, labels={0: labels[:3]}).close()

    return [
        Call(save, holding(0, 1, 2)),
        Call(lambda user: user.store["x"].append(given[3:4], labels=labels[3:]), holding(0, 1, 2, 3)),
        Call(lambda user: user.store["x"].__setitem__(3, given[4]), holding(0, 1, 2, 4)),
    ]


def listed(items: Any, labels: Any) -> np.ndarray:
    """Texts or sequences with their labels, in a form that `Contents` compares."""
    return np.array(
        [f"{label}: {np.asarray(item).tolist()!r}" for label, item in zip(labels, items, strict=True)]
    )


def _delete(name: str) -> Call:
    return _edit(lambda arrays, _: arrays.__delitem__(name))


def _tag(name: str) -> Call:
    return Call(
        lambda user: user.store.tag(name), lambda model: replace(model, tags={**model.tags, name: model.head})
    )


def _untag(name: str) -> Call:
    return Call(
        lambda user: user.store.untag(name),
        lambda model: replace(model, tags={key: model.tags[key] for key in model.tags if key != name}),
    )


def _restore(tag: str) -> Call:
    return Call(lambda user: user.store.restore(tag), lambda model: model.committing(model.tags[tag]))


def _several(arrays: Any, attrs: Any) -> None:
    arrays["x"][5:12, 3:] = 7
    arrays["y"][[0, 15], [2, 9]] = -1
    attrs["done"] = True


def _few(arrays: Any, attrs: Any) -> None:
    arrays["x"][[0, 15], [2, 9]] = -1
    attrs["done"] = True


def _scattered(arrays: Any, attrs: Any) -> None:
    """Five times the least buffer, which is 4 KiB, in writes that are small enough to be buffered."""
    rng = np.random.default_rng(8)
    for _ in range(11):
        cells = np.unravel_index(rng.choice(np.prod(SHAPE), 80, replace=False), SHAPE)
        arrays["x"][cells] = rng.random(80)
    attrs["done"] = True


VACUUM = Call(
    lambda user: user.store.vacuum(keep=1, older_than=timedelta(0)), lambda model: replace(model, kept=1)
)
_SHRINK = Call(
    lambda user: user.store["x"].resize((10, 11)),
    lambda model: _adding({"x": model.head.arrays["x"][:10, :11]})(model),
)
_COMPACT = Call(lambda user: user.store.compact(), lambda model: model)


def scenarios(kind: Kind, folder: Path) -> dict[str, Scenario]:
    """Each scenario by name. The file to import is put in `folder`."""
    saved = [_save(kind, "x", 1)]
    scattered = [_write(np.s_[2:6, :8], 1), _write(([3, 6], [2, 9]), 2)]
    littered = [*saved, _tag("gone"), _save(kind, "x", 2), _tag("old")]
    littered += [_write(np.s_[:8], 1), _write(np.s_[:8], 2)]
    imported, backups = _import(kind, folder), _backups(kind, folder)
    logs = [*saved, _cell((1, 2), 5), _cell((1, 2), 6), _save(kind, "y", 2), _cell((3, 4), 5)]
    logs += [_save(kind, "z", 3), _save(kind, "y", 4), _cell((3, 4), 6), _cell((3, 4), 7)]
    items = _items(ragged=kind.sparse)
    return {
        "commit": Scenario([*saved, _save(kind, "y", 2)], [_edit(_several)]),
        "append and shrink": Scenario(saved, [_append(kind), _SHRINK]),
        "spill": Scenario(saved, [_edit(_scattered, buffer=1)]),
        "compaction": Scenario([_save_in_waste(kind), _tag("old"), *scattered], [_COMPACT]),
        "rebase": Scenario([_save_in_waste(kind), *scattered], [_write(np.s_[10:12], 3, rival=True)]),
        "vacuum": Scenario(littered, [_untag("gone"), VACUUM]),
        "vacuum without locks": Scenario(littered, [_untag("gone"), VACUUM], locks=False),
        "keep policy": Scenario(saved, [_save(kind, "x", 3, keep=1)]),
        "tag and restore": Scenario([*saved, _tag("old"), scattered[0]], [_tag("new"), _restore("old")]),
        "first tag": Scenario(saved, [_tag("new")]),
        "import": Scenario(saved, [imported]),
        "import to a new path": Scenario([], [imported], staged=True),
        "save to a new path": Scenario([], saved),
        "interrupted save": Scenario([], [_interrupted_save(kind)]),
        "vacuum on a network mount": Scenario(littered, [_untag("gone"), VACUUM], local=False),
        "backup to a new path": Scenario([], backups[:1], staged=True, backup=True),
        "update of a backup": Scenario(backups[:1], backups[1:], backup=True),
        "small commits": Scenario(saved, [_cell((1, 2), 5), _append_row(kind), _edit(_few), _tag("new")]),
        "folding a log": Scenario([*saved, _cell((1, 2), 5)], [_save(kind, "y", 2), _cell((3, 4), 6)]),
        "vacuum of logs": Scenario(logs, [VACUUM, _cell((5, 6), 7)]),
        "vacuum around a reader": Scenario(logs, [_beside_a_reader(VACUUM, 2)], gaps=True),
        "erasure": Scenario([*saved, _save(kind, "y", 2), _delete("y")], [_COMPACT, VACUUM]),
        "texts or sequences": Scenario(items[:1], items[1:]),
        "erasure of an item": Scenario(items, [_COMPACT, VACUUM]),
    }
