"""Testing the sweep itself: it must fail when any one of the product's syncs does nothing."""

import re
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from arraystore import Store, StoreNotFoundError
from tools.prove.scenarios import KINDS, Scenario, scenarios
from tools.prove.sweeps import Failure, Sweep

UNNOTICED = {
    "backup.update: tags": "the sweep does not repeat an update that it finds complete",
    "claim.claimed: the name of segments": "the root is synced again before the store is used",
    "claim.claimed: the root": "making segments/ repeats it",
    "receipts._write: the name of receipts": "receipts are hints",
    "creation.create_store: the name of segments": "the root is synced again before the store is used",
    "creation.publish_first: the name of staging": "the root is synced again after the rename",
    "importer._publish: the name of the root's parent": "that folder exists already in the scenario",
    "tags.retire_tag: the name of retired": "a removed tag is needed only by processes that have it open",
}
"""The syncs that the scenarios can do without, and why."""

_WRAPPERS = ("run", "write_synced")


def find_syncs(folder: Path) -> dict[str, list[str]]:
    """Every sync that the sweep meets, and the scenarios in which to miss it."""
    ordinary: dict[str, list[str]] = {}
    after_kills: dict[str, list[str]] = {}
    for name, scenario in scenarios(KINDS[0], folder).items():
        for sync in _met(scenario, folder, kills=False):
            ordinary.setdefault(sync, []).append(name)
        for sync in _met(scenario, folder, kills=True):
            after_kills.setdefault(sync, []).append(name)
    return dict(sorted((after_kills | ordinary).items()))


def notice(sync: str, names: list[str], folder: Path, seed: int = 0) -> str | None:
    """The first of these scenarios that fails without the sync."""
    available = scenarios(KINDS[0], folder)
    for name in names:
        sweep = Sweep(available[name], folder, seed, skips_sync=lambda path: _name_sync(path) == sync)
        try:
            sweep.crashes()
            sweep.double_crashes()
        except Failure:
            return name
    return None


def _met(scenario: Scenario, folder: Path, *, kills: bool) -> set[str]:
    met: set[str] = set()
    sweep = Sweep(scenario, folder, skips_sync=lambda path: met.add(_name_sync(path)))
    moments = sweep.moments
    if kills:
        for moment in moments:
            with sweep.running(moment.disk.copy()), suppress(StoreNotFoundError):
                Store(sweep.path).close()
    return met


def _name_sync(path: str) -> str:
    """Such as "tags.publish_tag: tags/*". A sync is known by its caller, so no order of steps is assumed."""
    callers = [
        (frame.f_globals["__name__"], frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    module, function = next(
        each for each in callers if each[0].startswith("arraystore.") and each[1] not in _WRAPPERS
    )
    store, _, inside = re.sub(r"(\.importing-\w+)/new", r"\1", path).partition("/")
    inside = re.sub(r"/.*", "/*", re.sub(r"\.(create|copy)-\w+", "staging", inside))
    what = inside or ("the root" if store else "the root's parent")
    made = ("tools.prove.simulator", "make_folder") in callers
    return f"{module.rpartition('.')[2]}.{function}: {'the name of ' if made else ''}{what}"
