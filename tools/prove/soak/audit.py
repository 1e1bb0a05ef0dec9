"""After the run: the store against the log, and the late samples against the early ones."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from arraystore import Store
from tools.prove.soak import journal, model
from tools.prove.soak.actors import ROLES, Actor
from tools.prove.soak.model import require
from tools.prove.soak.processes import LASTING, Run

SETTLED = 60  # seconds; a shorter run is still filling its caches in the early window
_COMMITTING = ("writer", "appender", "counter", "ranker", "indexer")
_EARLY, _LATE = (0.2, 0.4), (0.8, 1.0)
_SAMPLED = {  # the label, the unit, and the growth that is put down to chance
    "memory": ("resident MB, less the pool", 1e6, 8),
    "allocated": ("MB in use from malloc", 1e6, 2),
    "objects": ("thousands of Python objects", 1e3, 20),
    "threads": ("threads", 1, 2),
    "descriptors": ("descriptors", 1, 4),
}


@dataclass(frozen=True)
class Trend:
    """Medians of the two windows."""

    name: str
    early: float
    late: float
    limit: float

    @property
    def grew(self) -> bool:
        return not self.late <= self.limit  # also if a window has no samples


def check_log(actors: list[Actor]) -> None:
    """Every acknowledged commit is there, once, and beyond those at most one for each kill."""
    logs = {actor: journal.read(actor.folder, actor.name) for actor in actors}
    for actor, log in logs.items():
        require(len(log), f"{actor.name} did nothing")
        require((np.diff(log["version"]) >= 0).all(), f"{actor.name} went back in time")
    commits = [n for actor, log in logs.items() if actor.role in _COMMITTING for n in log["version"]]
    require(len(set(commits)) == len(commits), "two commits got one version number")
    with Store(actors[0].store) as store:
        store.verify()
        ledger, rows = model.check_accounts(store), store["events"][:]
        model.check_documents(store)
        last = {
            "counter": store["counter"][0],
            "ranker": store["ranks"].max(),
            "indexer": len(store["tokens"]),
        }
    for role, greatest in last.items():
        tickets = [n for actor, log in logs.items() if actor.role == role for n in log["extra"]]
        require(len(set(tickets)) == len(tickets), f"two {role}s drew one number, so a write was lost")
        require(max(tickets, default=0) <= greatest, f"the last write of a {role} was lost")
    model.check_events(rows, np.arange(len(rows)))
    require(len(rows) % model.BATCH == 0, "the last append is torn")
    keys = rows[:: model.BATCH, :3]
    require(np.array_equal(rows[:, :3], keys.repeat(model.BATCH, axis=0)), "two appends are interleaved")
    require(len(np.unique(keys, axis=0)) == len(keys), "an append was made twice")
    for actor, log in logs.items():
        if actor.role == "writer":
            _check_writer(actor, log, int(ledger[actor.index]))
        elif actor.role == "appender":
            _check_appender(actor, log, keys)


def _check_writer(actor: Actor, log: np.ndarray, stored: int) -> None:
    unlogged = np.diff([0, *log["number"], stored + 1]) - 1
    require((unlogged >= 0).all(), f"a commit of {actor.name} was lost")
    require((unlogged <= np.diff([0, *log["life"], actor.life])).all(), f"{actor.name} has a commit too many")


def _check_appender(actor: Actor, log: np.ndarray, keys: np.ndarray) -> None:
    places = log["extra"] // model.BATCH
    expected = np.column_stack([np.full(len(log), actor.index), log["life"], log["number"]])
    found = places.max() < len(keys) and np.array_equal(keys[places], expected)
    require(found, f"an append of {actor.name} was lost or moved")
    require(
        (keys[:, 0] == actor.index).sum() <= len(log) + actor.life, f"{actor.name} has an append too many"
    )


def check_leftovers(path: Path) -> None:
    """With everyone gone, compaction and vacuum free whatever the killed processes left."""
    with Store(path, "r+") as store:
        for name in store.tags:
            store.untag(name)
        for step in range(2):  # a leftover goes once the version that its writer began at has expired
            store.attrs["tidied"] = step
            store.vacuum(keep=1)
            store.compact()
        store.vacuum(keep=1)
        store.verify()
        stats = store.stats()
    require(stats.versions == 1, f"vacuum left {stats.versions} versions")
    require(not list(path.glob("*/.tmp-*")), "vacuum left temporary files")
    require(
        stats.disk_bytes <= 2 * stats.live_bytes + (1 << 16),
        f"{stats.disk_bytes:,} bytes remain for {stats.live_bytes:,} live ones",
    )


def _window(run: Run, times: np.ndarray, span: tuple[float, float]) -> np.ndarray:
    share = (times - run.started) / (run.ended - run.started)
    return (span[0] <= share) & (share <= span[1])


def _medians(run: Run, times: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    early, late = (values[_window(run, times, span)] for span in (_EARLY, _LATE))
    return (float(np.median(early)), float(np.median(late))) if len(early) and len(late) else (np.nan, np.nan)


def trends(run: Run) -> list[Trend]:
    folder, found = run.actors[0].folder, []
    for position in range(len(LASTING)):
        samples = journal.read(folder, f"process-{position}", dtype=journal.SAMPLE)
        for field, (label, unit, slack) in _SAMPLED.items():
            early, late = _medians(run, samples["time"], samples[field] / unit)
            found.append(Trend(f"Process {position}: {label}", early, late, early + slack))
    times, sizes = np.array(run.disk, float).reshape(-1, 2).T
    early, late = _medians(run, times, sizes / 1e6)
    # Tags and readers keep a few copies of the appended rows, and the history between vacuums varies.
    appends = sum(len(journal.read(folder, each.name)) for each in run.actors if each.role == "appender")
    appended = appends * model.batch(0, 0, 0).nbytes / 1e6
    return [*found, Trend("MB on disk", early, late, 3 * early + 3 * appended + 2)]


def stalled(run: Run) -> list[str]:
    """The actors that finished no round in the late window."""
    logs = {actor.name: journal.read(actor.folder, actor.name) for actor in run.actors}
    return [name for name, log in logs.items() if not _window(run, log["time"], _LATE).any()]


def summary(run: Run, found: list[Trend]) -> str:
    logs = {
        role: np.concatenate(
            [journal.read(each.folder, each.name) for each in run.actors if each.role == role]
        )
        for role in ROLES
    }
    counts = {
        "Seconds": round(run.ended - run.started),
        "Processes killed": run.kills,
        "Transactions acknowledged": len(logs["writer"]),
        "Conflicts retried": logs["writer"]["extra"].sum(),
        "Appends acknowledged": len(logs["appender"]),
        "Writes that rested on reads": sum(len(logs[role]) for role in ("counter", "ranker", "indexer")),
        "Snapshots checked": len(logs["reader"]),
        "Loader epochs": len(logs["loader"]),
        "Compactions": len(logs["compactor"]),
        "Vacuums": len(logs["vacuum"]),
    }
    lines = ["| Work | Count |", "|---|--:|", *(f"| {name} | {count:,} |" for name, count in counts.items())]
    if found:
        lines += ["", "| Median | Early | Late | Limit |", "|---|--:|--:|--:|"]
        lines += [
            f"| {each.name} | {each.early:.1f} | {each.late:.1f} | {each.limit:.1f} |" for each in found
        ]
    return "\n".join(lines)
