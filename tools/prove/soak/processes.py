"""Running the actors in threads of several processes, and killing some of those."""

import ctypes
import multiprocessing
import os
import sys
import threading
import time
import traceback
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from random import Random

import arraystore
from arraystore.storage.history.access import open_repository
from tools.prove.soak import journal
from tools.prove.soak.actors import ROLES, Actor

_DEPENDENT = ("counter", "ranker", "indexer")
LASTING = [
    ("writer", "writer", "appender", "reader", "loader", "compactor", *_DEPENDENT),
    ("writer", "appender", "reader", "loader", "vacuum", *_DEPENDENT),
]
KILLED = [("writer", "appender", "vacuum", *_DEPENDENT), ("writer", "reader", "compactor")]
_MEMORY = "32MB"
_PATIENCE = 120  # seconds for every actor to finish a round, at the start and at the end


@dataclass(frozen=True)
class Run:
    actors: list[Actor]
    started: float  # once every actor had finished a round
    ended: float
    kills: int
    disk: list[tuple[float, int]]  # times and bytes
    failures: list[str]


class _Mallinfo(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


def run(folder: Path, seconds: float, seed: int) -> Run:
    crews, rng = _crews(folder), Random(seed)
    children = [_start(crew, seed, position) for position, crew in enumerate(crews)]
    try:
        deadline = time.time() + _PATIENCE
        while not all(map(_is_working, crews)) and _all_alive(children) and time.time() < deadline:
            time.sleep(0.05)
        started, kills, disk = time.time(), 0, []
        next_kill = started
        while time.time() < started + seconds and _all_alive(children):
            disk.append((time.time(), open_repository(crews[0][0].store).disk_bytes()))
            victim = rng.randrange(len(LASTING), len(crews))
            if time.time() >= next_kill and _is_working(crews[victim]):
                children[victim].kill()
                children[victim].join()
                crews[victim] = [replace(actor, life=actor.life + 1) for actor in crews[victim]]
                children[victim] = _start(crews[victim], seed, victim)
                kills, next_kill = kills + 1, time.time() + rng.uniform(0.5, 3)
            time.sleep(rng.uniform(0.1, 0.3))
        ended = time.time()
        (folder / "stop").touch()
        for child in children:
            child.join(max(ended + _PATIENCE - time.time(), 0))
        failures = [file.read_text() for file in sorted(folder.glob("*.error"))]
        for position, child in enumerate(children):
            if child.exitcode != 0:
                fate = "hung" if child.exitcode is None else f"ended with status {child.exitcode}"
                failures.append(f"process {position} {fate}")
    finally:
        for child in children:
            child.kill()
            child.join()
    return Run([actor for crew in crews for actor in crew], started, ended, kills, disk, failures)


def _crews(folder: Path) -> list[list[Actor]]:
    indices = {role: iter(range(100)) for role in ROLES}
    return [[Actor(role, next(indices[role]), folder) for role in roles] for roles in (*LASTING, *KILLED)]


def _all_alive(children: list[BaseProcess]) -> bool:
    return all(child.is_alive() for child in children)


def _is_working(crew: list[Actor]) -> bool:
    return all(actor.life in journal.read(actor.folder, actor.name, last=True)["life"] for actor in crew)


def _start(crew: list[Actor], seed: int, position: int) -> BaseProcess:
    # A fork server with the imports done, so that a restarted process spends its short life on the store.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "arraystore.loader", "scipy.sparse"])
    child = context.Process(target=_serve, args=(crew, seed, position))
    child.start()
    return child


def _serve(crew: list[Actor], seed: int, position: int) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    arraystore.configure(memory=_MEMORY, threads=2)
    folder, stop = crew[0].folder, threading.Event()
    threads = [threading.Thread(target=_act, args=(actor, seed, stop)) for actor in crew]
    for thread in threads:
        thread.start()
    while not stop.wait(0.2) and not (folder / "stop").exists() and parent.is_alive():
        if position < len(LASTING):
            journal.add(folder, f"process-{position}", *_sample(), dtype=journal.SAMPLE)
    stop.set()
    for thread in threads:
        thread.join()


def _act(actor: Actor, seed: int, stop: threading.Event) -> None:
    work, pause = ROLES[actor.role]
    rng = Random(f"{seed} {actor.name} {actor.life}")
    try:
        for entry in work(actor, rng):
            journal.add(actor.folder, actor.name, actor.life, *entry)
            if stop.wait(rng.uniform(0, 2 * pause)):
                return
    except Exception:
        (actor.folder / f"{actor.name}.error").write_text(f"{actor.name}: {traceback.format_exc()}")
        stop.set()


def _allocated() -> int:
    """The bytes in use from glibc's malloc. Unlike resident memory, they do not count its holes."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    figures = mallinfo().figures
    return int(figures[4] + figures[7])  # hblkhd, which is mapped, and uordblks


def _sample() -> tuple[int, int, int, int, int]:
    """The pool fills up to its share of the budget by design, so what it holds is left out."""
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    threads, descriptors = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return (
        resident - arraystore.io_stats()["pool_bytes"],
        _allocated(),
        sys.getallocatedblocks(),
        threads,
        descriptors,
    )
