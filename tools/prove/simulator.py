"""An in-memory `Files` that loses power, fills up and fails on demand. It can stand in for a store's path.

    for disk, finished in crashes(start, lambda sim: write_something(sim)):
        check(disk)  # all old or all new, and all new if `finished`

A step is a call that changes the disk: create, write, sync, note, make_folder, sync_folder, link, rename
or remove. Any other call is a look. The pool outlives a simulated crash, so clear it before reading from
the survivor.
"""

import errno
import itertools
import random
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime.errors import StorageError
from arraystore.storage.disk.files import Bytes, NoLocksError, failure, size_or_zero
from arraystore.storage.refs import Refs
from tools.prove.disk import Disk, File, Folder, Node


class PowerLoss(BaseException):
    """Raised by the step at which the machine dies, and by every call after it."""


class Simulator:
    remote = False

    def __init__(self, capacity: int | None = None, locks: bool = True, local: bool = True) -> None:
        self.location = self.address = "simulated.arr"
        self.capacity = capacity  # bytes; when they are used up no name can be made either
        self.locks = locks
        self.local = local  # if not, it is a network mount whose locks hold only within one host
        self.disk = Disk()  # its top is the store's parent
        self.log: list[tuple[str, str]] = []  # (step, path)
        self.looks = 0
        self.watch: Callable[[], None] | None = None  # called before each step
        self.on_call: Callable[[], None] | None = None  # called before each step and look, as another process
        self.skips_sync: Callable[[str], object] | None = None  # given a path, whether its sync does nothing
        self._handles: weakref.WeakSet[_Handle] = weakref.WeakSet()
        self._mutex = threading.RLock()
        self._hooks: list[tuple[str, str, Callable[[], object]]] = []
        self._crash_at: int | None = None
        self._failing_look: int | None = None
        self._fault: tuple[int, int, bool] | None = None
        self._dead = False

    # Faults

    def crash_at(self, step: int) -> None:
        """Die instead of taking the step that is `step` steps from now."""
        self._crash_at = len(self.log) + step

    def fail_at(self, step: int, code: int = errno.ENOSPC, *, lasting: bool = False) -> None:
        """Fail that step, and if `lasting` all later ones until `heal`. A failed write is a short one."""
        self._fault = (len(self.log) + step, code, lasting)

    def fail_look(self, look: int) -> None:
        """Fail the look that is `look` looks from now, with EIO."""
        self._failing_look = self.looks + look

    def heal(self) -> None:
        self._fault = self._failing_look = self.capacity = None

    def before(self, call: str, pattern: str, action: Callable[[], object]) -> None:
        """Run `action` once, just before the next such call on a matching path, as another process might."""
        self._hooks.append((call, pattern, action))

    @property
    def hooks_left(self) -> int:
        return len(self._hooks)

    def holding(self, disk: Disk) -> "Simulator":
        """A machine like this one, just started on that disk."""
        other = Simulator(self.capacity, self.locks, self.local)
        other.disk, other.skips_sync = disk, self.skips_sync
        return other

    def other_host(self) -> "Simulator":
        """A machine that mounts this same disk, and sees none of this one's locks."""
        return self.holding(self.disk)

    def after_kill(self) -> "Simulator":
        """A copy of the disk as the next process finds it: no locks, and nothing lost yet."""
        return self.holding(self.disk.copy())

    def after_power_loss(self, seed: int = 0) -> "Simulator":
        """A copy in which each unsynced change is kept, dropped or garbled. Seed 0 drops them all."""
        disk = self.disk
        return self.holding(disk.after(disk.random_loss(random.Random(seed)) if seed else disk.total_loss()))

    def add_folder(self, path: str) -> None:
        """A plain `mkdir`, which syncs nothing."""
        self._step("make_folder", path)
        self._add(path, Folder())

    def is_locked(self, path: str) -> bool:
        node = self._find(path)
        return any(each._node is node and each._exclusive is not None for each in list(self._handles))

    def used_bytes(self) -> int:
        return self.disk.used_bytes()

    # Files

    def exists(self, path: str) -> bool:
        self._look("exists", path)
        return self._find(path) is not None

    def size(self, path: str) -> int:
        self._look("size", path)
        return len(getattr(self._node(path), "data", b""))

    def names(self, folder: str) -> list[str]:
        self._look("names", folder)
        return list(getattr(self._find(folder), "entries", ()))

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: size_or_zero(self, f"{folder}/{name}".lstrip("/")) for name in self.names(folder)}

    def free_bytes(self) -> int:
        return 1 << 50 if self.capacity is None else max(0, self.capacity - self.used_bytes())

    def is_local(self, folder: str) -> bool:
        return self.local

    def read(self, path: str) -> bytes:
        self._look("read", path)
        return bytes(self._node(path).data)

    def read_ranges(self, path: str, refs: Refs, buffer: np.ndarray, offsets: np.ndarray) -> int | None:
        self._look("read_ranges", path)
        data = self._node(path).data
        for start, length, to in zip(
            *(a.tolist() for a in (refs["offset"], refs["length"], offsets)), strict=True
        ):
            if length and start + length > len(data):
                return None
            buffer[to : to + length] = np.frombuffer(data[start : start + length], np.uint8)
        return int(kernels.first_damaged(refs, buffer, offsets))

    def advise(self, path: str, refs: Refs) -> None:
        self._call("advise", path)

    def open(self, path: str, write: bool = False) -> "_Handle":
        self._look("open", path)
        return _Handle(self, path, self._node(path))

    def create(self, path: str) -> "_Writer":
        self._step("create", path)
        return _Writer(self, path, self._add(path, File()))

    def note(self, path: str, data: bytes) -> None:
        self._step("note", path)
        with self._mutex:
            file = self._find(path) or self._add(path, File())
            if data:
                self._write(path, file, 0, data)

    def make_folder(self, folder: str) -> None:
        self._step("make_folder", folder)
        with self._mutex:
            if not isinstance(self._find(folder), Folder):
                self._add(folder, Folder())
            if not self._skips(folder):
                self.disk.sync(self._place(folder)[0])

    def sync_folder(self, folder: str) -> None:
        self._step("sync_folder", folder)
        with self._mutex:
            if not self._skips(folder):
                self.disk.sync(self._node(folder))

    def link(self, source: str, target: str) -> None:
        self._step("link", target)
        self._add(target, self._node(source))

    def rename(self, source: str, target: str) -> None:
        self._step("rename", target)
        with self._mutex:
            node, (here, old), (there, new) = self._node(source), self._place(source), self._place(target)
            if getattr(self._find(target), "entries", None):
                raise self._error(errno.ENOTEMPTY, "rename", source)
            if here is there:
                self.disk.change(here, {old: None, new: node})
            else:
                self.disk.change(there, {new: node})
                self.disk.change(here, {old: None})

    def remove(self, path: str) -> None:
        self._step("remove", path)
        with self._mutex:
            node = self._find(path)
            if getattr(node, "entries", None):
                raise self._error(errno.ENOTEMPTY, "remove", path)
            if node is not None:
                folder, name = self._place(path)
                self.disk.change(folder, {name: None})

    # Workings

    def _call(self, call: str, path: str) -> None:
        if self._dead:
            raise PowerLoss
        if self.on_call:
            self.on_call()
        for hook in self._hooks:
            if hook[0] == call and re.fullmatch(hook[1], path):
                self._hooks.remove(hook)
                hook[2]()
                break

    def _look(self, call: str, path: str) -> None:
        self._call(call, path)
        self.looks += 1
        if self.looks - 1 == self._failing_look:
            raise self._error(errno.EIO, call, path)

    def _step(self, call: str, path: str, on_failure: Callable[[], None] | None = None) -> None:
        self._call(call, path)
        with self._mutex:
            if self.watch:
                self.watch()
            step = len(self.log)
            if step == self._crash_at:
                self._dead = True
                raise PowerLoss
            self.log.append((call, path))
            if self._fault is None:
                return
            first, code, lasting = self._fault
            if (step == first or (lasting and step > first)) and (call, code) != ("remove", errno.ENOSPC):
                if on_failure:
                    on_failure()
                raise self._error(code, call, path)

    def _skips(self, path: str) -> bool:
        return bool(self.skips_sync and self.skips_sync(path))

    def _error(self, code: int, call: str, path: str) -> StorageError:
        return failure(code, call, f"{self.location}/{path}")

    def _find(self, path: str) -> Any:
        node: Any = self.disk.top
        try:
            for name in f"store/{path}".rstrip("/").split("/"):
                node = node.entries[name]
        except (KeyError, AttributeError):
            return None
        return node

    def _node(self, path: str) -> Any:
        node = self._find(path)
        if node is None:
            raise self._error(errno.ENOENT, "find", path)
        return node

    def _place(self, path: str) -> tuple[Folder, str]:
        folder, _, name = path.rpartition("/")
        return (self._node(folder), name) if path else (self.disk.top, "store")

    def _add(self, path: str, node: Node) -> Any:
        with self._mutex:
            folder, name = self._place(path)
            if name in folder.entries:
                raise self._error(errno.EEXIST, "create", path)
            if not self.free_bytes():
                raise self._error(errno.ENOSPC, "create", path)
            self.disk.change(folder, {name: node})
            return node

    def _write(self, path: str, file: File, offset: int, data: bytes) -> None:
        with self._mutex:
            fitting = data[: len(file.data) - offset + self.free_bytes()]
            file.write(offset, fitting)
            if len(fitting) < len(data):
                raise self._error(errno.ENOSPC, "write", path)


class _Writer:
    def __init__(self, machine: Simulator, path: str, file: File) -> None:
        self._machine, self._path, self._file = machine, path, file

    def write(self, data: Bytes) -> None:
        whole = bytes(data)
        self._machine._step("write", self._path, lambda: self._append(whole[: len(whole) // 2]))
        self._append(whole)

    def _append(self, data: bytes) -> None:
        self._machine._write(self._path, self._file, len(self._file.data), data)

    def finish(self) -> None:
        pass

    def sync(self) -> None:
        self._machine._step("sync", self._path, self._file.fail_to_sync)
        if not self._machine._skips(self._path):
            self._file.sync()

    def close(self) -> None:
        self.__dict__.pop("_file", None)  # so that any later use raises


class _Handle:
    def __init__(self, machine: Simulator, path: str, node: Any) -> None:
        self._machine, self._path, self._node = machine, path, node
        self._exclusive: bool | None = None  # None while no lock is held
        self._marks: set[int] = set()
        self.size, self.links = len(getattr(node, "data", b"")), 1

    def read(self, start: int = 0, count: int | None = None) -> bytes:
        self._machine._look("read", self._path)
        return bytes(self._node.data[start : self.size][:count])

    def write(self, start: int, data: bytes) -> None:
        write = partial(self._machine._write, self._path, self._node, start)
        self._machine._step("write", self._path, lambda: write(data[: len(data) // 2]))
        write(data)

    def sync(self) -> None:
        _Writer(self._machine, self._path, self._node).sync()

    def mark(self, place: int) -> None:
        self._marks.add(place)

    def marks(self) -> set[int] | None:
        machine = self._machine
        with machine._mutex:
            others = [
                each for each in list(machine._handles) if each is not self and each._node is self._node
            ]
        found = {mark for each in others if each._exclusive is not None for mark in each._marks}
        return found if machine.locks and machine.local else None

    def lock(self, *, exclusive: bool) -> bool:
        machine = self._machine
        machine._look("lock", self._path)
        if not machine.locks:
            raise NoLocksError(errno.ENOLCK, f"cannot lock {self._path}")
        with machine._mutex:
            for other in list(machine._handles):
                holding = other is not self and other._node is self._node and other._exclusive is not None
                if holding and (exclusive or other._exclusive):
                    return False
            self._exclusive = exclusive
            machine._handles.add(self)
            return True

    def unlock(self) -> None:
        self._exclusive = None

    close = unlock

    def is_at(self, path: str) -> bool:
        self._machine._look("is_at", path)
        return self._machine._find(path) is self._node


def crashes(
    start: Simulator, action: Callable[[Simulator], object], seeds: int = 4
) -> Iterator[tuple[Simulator, bool]]:
    """Crash `action(disk)` at each step, and once after its end, on copies of the simulator `start`.

    Yields (a disk that survived, whether the action had returned), for a kill and `seeds` power losses each.
    """
    for step in itertools.count():
        disk = start.after_kill()
        disk.crash_at(step)
        try:
            action(disk)
            finished = True
        except PowerLoss:
            finished = False
        yield disk.after_kill(), finished
        for seed in range(seeds):
            yield disk.after_power_loss(seed and seed + 1000 * step), finished
        if finished:
            return
