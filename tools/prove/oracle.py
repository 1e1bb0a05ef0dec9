"""What must be true of a store after a scenario was cut short. Only the model is trusted."""

from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby
from pathlib import Path

import arraystore
from arraystore import Store, StoreNotFoundError
from arraystore.storage.disk.local import files_at
from arraystore.storage.history.access import open_repository
from tools.prove.scenarios import VACUUM, Contents, Model, Scenario, User, listed
from tools.prove.simulator import Simulator


@dataclass(frozen=True)
class Acknowledged:
    """How many of a scenario's calls have returned, and the newest version that the user was told of."""

    calls: int = 0
    version: int = 0


def read(store: Store) -> Contents:
    arrays = {name: store[name][...] for name in store}
    arrays = {name: x.toarray() if hasattr(x, "toarray") else x for name, x in arrays.items()}
    for name, x in arrays.items():
        if isinstance(x, list) or x.dtype.kind == "T":
            arrays[name] = listed(x, store[name].labels[0])
    return Contents(arrays, dict(store.attrs))


def inspect(path: Path, scenario: Scenario, known: Acknowledged) -> Acknowledged:
    """Check the store without repairing it, and tell how far it has come."""
    models = scenario.models[known.calls : known.calls + 2]
    try:
        store = Store(path)
    except StoreNotFoundError:
        assert not models[0].head.arrays, "the store is gone"
        return known
    with store:
        assert store.version >= known.version, f"version {known.version} is lost"
        assert len(store) or not scenario.staged, "the new store is empty"
        if files_at(path).names("retired"):  # only a vacuum reads the removed tags
            store.vacuum(keep=1, dry_run=True)
        return Acknowledged(
            known.calls + _which(path, store, models, scenario.gaps, scenario.backup), store.version
        )


def recover(user: User, scenario: Scenario, found: Acknowledged, machine: Simulator | None = None) -> None:
    """Check that the other calls can be made, and that vacuum then frees what the accident left.

    On a simulator, power is lost as soon as the last call returns, and the vacuum finds the disk full.
    """
    path = user.path
    for call in scenario.calls[found.calls :]:
        call.run(user)
    if not scenario.models[-1].head.arrays:
        Store(path, "a").close()
    user.store.attrs["again"] = True  # leftovers are freed once the version that they started from can go
    user.close()
    last = scenario.models[-1]
    again = Contents(last.head.arrays, {**last.head.attrs, "again": True})
    if machine:
        machine.disk = machine.disk.after(machine.disk.total_loss())
        machine.capacity = machine.used_bytes() if machine.locks and machine.local else None
    VACUUM.run(user)
    # A change of tags that was found, but never acknowledged, may have been lost with the power.
    before, after = (scenario.models[calls].tags for calls in (max(found.calls - 1, 0), found.calls))
    undone = {name: x for name, x in {**before, **last.tags}.items() if name in before or name not in after}
    tags = [last.tags, undone] if machine else [last.tags]
    _which(path, user.store, [Model((again,), 1, each) for each in tags])
    if machine:
        machine.heal()
    _check_all_can_be_freed(user.store, path, scenario)
    user.close()


def _which(path: Path, store: Store, models: list[Model], gaps: bool = False, skips: bool = False) -> int:
    """The position of the first model that the store matches, in every version and tag."""

    def read_at(version: int | str) -> Contents:
        with Store(path, version=version) as old:
            return read(old)

    arraystore.clear_cache()  # the pool outlives a simulated crash
    store.verify()
    head, tags = read(store), {name: read_at(name) for name in store.tags}
    assert any(model.head == head for model in models), "the newest version is not a commit that it may be"
    fitting = [position for position, model in enumerate(models) if (model.head, model.tags) == (head, tags)]
    assert fitting, f"the tags {sorted(tags)} are not those that were made"

    listed = [info.version for info in store.history()]
    numbers = [version.number for version in open_repository(path).history()]
    assert set(listed) == {*numbers, *store.tags.values()}, "the history is not the versions and the tags"
    if gaps:  # each commit changes something, so a version's number is its place in the model
        commits = models[fitting[0]].commits
        assert all(read_at(number) == commits[number] for number in numbers), "an old version has changed"
        return fitting[0]
    assert skips or numbers == list(range(numbers[0], numbers[-1] + 1)), f"the versions {numbers} have a gap"
    # Compaction, and vacuum without locks, add versions that repeat the one before.
    history = tuple(contents for contents, _ in groupby([*map(read_at, numbers[:-1]), head]))
    assert history == models[fitting[0]].commits[-len(history) :], "an old version has changed"
    assert len(history) >= min(models[position].kept for position in fitting), "an old version is gone"
    return fitting[0]


def _check_all_can_be_freed(store: Store, path: Path, scenario: Scenario) -> None:
    for name in store.tags:
        store.untag(name)
    with store.transaction():
        for name in store:
            del store[name]
    if scenario.backup:
        store.compact()  # which removes the receipts
    store.vacuum(keep=1, older_than=timedelta(0))
    files = files_at(path)
    left = [
        *(set(files.names("")) - {"segments", "versions", "tags", "retired"}),
        *(name for folder in ("segments", "tags", "retired") for name in files.names(folder)),
        *(
            name
            for name in files.names("versions")
            if name != "HEAD" and not name.removesuffix(".ok").isdigit()
        ),
    ]
    assert not left, f"vacuum leaves {left}"
