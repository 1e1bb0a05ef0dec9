"""An in-memory `Files` that loses power, fills up and fails on demand. It can stand in for a store's path.

    for disk, finished in crashes(start, lambda sim: write_something(sim)):
        check(disk)  # all old or all new, and all new if `finished`

A step is a call that changes the disk: create, write, sync, note, make_folder, sync_folder, link, rename
or remove. The pool outlives a simulated crash, so clear it before reading from the survivor.
"""

import copy
import errno
import itertools
import random
import re
import threading
import weakref

import numpy as np

from arraystore.storage.files import NoLocksError, failure, size_or_zero


class PowerLoss(BaseException):
    """Raised by the step at which the machine dies, and by every call after it."""


class _File:
    def __init__(self):
        self.data = bytearray()
        self.durable = bytearray()
        self.unsynced = []  # (offset, bytes)
        self.dropped = []  # writes that a failed sync gave up on; as on Linux, no later sync saves them


class _Folder:
    def __init__(self):
        self.entries = {}
        self.durable = {}


def _overwrite(data, offset, new):
    data.extend(bytes(max(0, offset - len(data))))
    data[offset : offset + len(new)] = new


def _apply(change, view):
    for folder, name, node in change:
        if node is None:
            getattr(folder, view).pop(name, None)
        else:
            getattr(folder, view)[name] = node


class Simulator:
    remote = False

    def __init__(self, capacity=None, locks=True):
        self.location = self.address = "simulated.arr"
        self.capacity = capacity  # bytes; when they are used up no name can be made either
        self.locks = locks
        self.log = []  # (step, path)
        self._top = _Folder()  # the store's parent
        self._unsynced = []  # changes of names; each is atomic, and they reach the disk in any order
        self._handles = weakref.WeakSet()
        self._mutex = threading.RLock()
        self._hooks = []
        self._skipped = None
        self._crash_at = self._fault = None
        self._dead = False

    # Faults

    def crash_at(self, step):
        """Die instead of taking the step that is `step` steps from now."""
        self._crash_at = len(self.log) + step

    def fail_at(self, step, code=errno.ENOSPC, *, lasting=False):
        """Fail that step, and if `lasting` all later ones until `heal`. A failed write is a short one."""
        self._fault = (len(self.log) + step, code, lasting)

    def heal(self):
        self._fault = self.capacity = None

    def skip_sync(self, pattern):
        """Make syncs of the files and folders whose whole path matches do nothing."""
        self._skipped = pattern

    def before(self, call, pattern, action):
        """Run `action` once, just before the next such call on a matching path, as another process might."""
        self._hooks.append((call, pattern, action))

    @property
    def hooks_left(self):
        return len(self._hooks)

    def after_kill(self):
        """A copy of the disk as the next process finds it: no locks, and nothing lost yet."""
        other = Simulator(self.capacity, self.locks)
        other._top, other._unsynced = copy.deepcopy((self._top, self._unsynced))
        other._skipped = self._skipped
        return other

    def after_power_loss(self, seed=0):
        """A copy in which each unsynced change is kept, dropped or garbled. Seed 0 drops them all."""
        other, rng = self.after_kill(), random.Random(seed)
        for change in other._unsynced:
            if seed and rng.random() < 0.6:
                _apply(change, "durable")
        other._unsynced = []
        for node in _nodes(other._top, "durable"):
            if isinstance(node, _Folder):
                node.entries = dict(node.durable)
                continue
            for offset, data in node.dropped + node.unsynced if seed else []:
                fates = [data, None, rng.randbytes(len(data)), bytes(len(data)), data[: len(data) // 2]]
                if (fate := rng.choice(fates)) is not None:
                    _overwrite(node.durable, offset, fate)
            node.data, node.unsynced, node.dropped = bytearray(node.durable), [], []
        return other

    def used_bytes(self):
        return sum(len(node.data) for node in _nodes(self._top, "entries") if isinstance(node, _File))

    # Files

    def exists(self, path):
        self._call("exists", path)
        return self._find(path) is not None

    def size(self, path):
        self._call("size", path)
        return len(getattr(self._node(path), "data", b""))

    def names(self, folder):
        self._call("names", folder)
        return list(getattr(self._find(folder), "entries", ()))

    def sizes(self, folder):
        return {name: size_or_zero(self, f"{folder}/{name}".lstrip("/")) for name in self.names(folder)}

    def free_bytes(self):
        return 1 << 50 if self.capacity is None else max(0, self.capacity - self.used_bytes())

    def read(self, path):
        self._call("read", path)
        return bytes(self._node(path).data)

    def read_ranges(self, path, refs, buffer, offsets):
        self._call("read_ranges", path)
        data = self._node(path).data
        for start, length, to in zip(
            *(a.tolist() for a in (refs["offset"], refs["length"], offsets)), strict=True
        ):
            if length and start + length > len(data):
                return False
            buffer[to : to + length] = np.frombuffer(data[start : start + length], np.uint8)
        return True

    def advise(self, path, refs):
        self._call("advise", path)

    def open(self, path):
        self._call("open", path)
        return _Handle(self, path, self._node(path))

    def create(self, path):
        self._step("create", path)
        return _Writer(self, path, self._add(path, _File()))

    def note(self, path, data):
        self._step("note", path)
        with self._mutex:
            self._write(path, self._find(path) or self._add(path, _File()), 0, data)

    def make_folder(self, folder):
        self._step("make_folder", folder)
        with self._mutex:
            if not isinstance(self._find(folder), _Folder):
                self._add(folder, _Folder())
            self._flush(self._place(folder)[0])

    def sync_folder(self, folder):
        self._step("sync_folder", folder)
        if not self._skips(folder):
            self._flush(self._node(folder))

    def link(self, source, target):
        self._step("link", target)
        self._add(target, self._node(source))

    def rename(self, source, target):
        self._step("rename", target)
        with self._mutex:
            node = self._node(source)
            if getattr(self._find(target), "entries", None):
                raise self._error(errno.ENOTEMPTY, "rename", source)
            self._change((*self._place(source), None), (*self._place(target), node))

    def remove(self, path):
        self._step("remove", path)
        with self._mutex:
            node = self._find(path)
            if getattr(node, "entries", None):
                raise self._error(errno.ENOTEMPTY, "remove", path)
            if node is not None:
                self._change((*self._place(path), None))

    # Workings

    def _call(self, call, path):
        if self._dead:
            raise PowerLoss
        for hook in self._hooks:
            if hook[0] == call and re.fullmatch(hook[1], path):
                self._hooks.remove(hook)
                hook[2]()
                break

    def _step(self, call, path, on_failure=None):
        self._call(call, path)
        with self._mutex:
            step = len(self.log)
            if step == self._crash_at:
                self._dead = True
                raise PowerLoss
            self.log.append((call, path))
            first, code, lasting = self._fault or (None, None, False)
            failing = step == first or (lasting and step > first)
            if failing and not (call == "remove" and code == errno.ENOSPC):
                if on_failure:
                    on_failure()
                raise self._error(code, call, path)

    def _skips(self, path):
        return self._skipped is not None and re.fullmatch(self._skipped, path)

    def _error(self, code, call, path):
        return failure(code, call, f"{self.location}/{path}")

    def _find(self, path):
        node = self._top
        for name in ["store", *filter(None, path.split("/"))]:
            node = getattr(node, "entries", {}).get(name)
        return node

    def _node(self, path):
        node = self._find(path)
        if node is None:
            raise self._error(errno.ENOENT, "find", path)
        return node

    def _place(self, path):
        folder, _, name = path.rpartition("/")
        return (self._node(folder), name) if path else (self._top, "store")

    def _add(self, path, node):
        with self._mutex:
            folder, name = self._place(path)
            if name in folder.entries:
                raise self._error(errno.EEXIST, "create", path)
            if not self.free_bytes():
                raise self._error(errno.ENOSPC, "create", path)
            self._change((folder, name, node))
            return node

    def _change(self, *change):
        _apply(change, "entries")
        self._unsynced.append(change)

    def _flush(self, folder):
        with self._mutex:
            changes, self._unsynced = self._unsynced, []
            for change in changes:
                if any(place is folder for place, _, _ in change):
                    _apply(change, "durable")
                else:
                    self._unsynced.append(change)

    def _write(self, path, file, offset, data):
        with self._mutex:
            fitting = data[: len(file.data) - offset + self.free_bytes()]
            _overwrite(file.data, offset, fitting)
            file.unsynced.append((offset, fitting))
            if len(fitting) < len(data):
                raise self._error(errno.ENOSPC, "write", path)


def _nodes(top, view):
    """Each file and folder once, in a repeatable order."""
    found = [top]
    seen = {id(top)}
    for node in found:
        for child in getattr(node, view).values() if isinstance(node, _Folder) else ():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


class _Writer:
    def __init__(self, disk, path, file):
        self._disk, self._path, self._file = disk, path, file

    def write(self, data):
        data = bytes(data)
        self._disk._step("write", self._path, lambda: self._append(data[: len(data) // 2]))
        self._append(data)

    def _append(self, data):
        self._disk._write(self._path, self._file, len(self._file.data), data)

    def finish(self):
        pass

    def sync(self):
        file = self._file

        def give_up():
            file.dropped, file.unsynced = file.dropped + file.unsynced, []

        self._disk._step("sync", self._path, give_up)
        if not self._disk._skips(self._path):
            for offset, data in file.unsynced:
                _overwrite(file.durable, offset, data)
            file.unsynced = []

    def close(self):
        self._file = None


class _Handle:
    def __init__(self, disk, path, node):
        self._disk, self._path, self._node = disk, path, node
        self._exclusive = None  # None while no lock is held

    def read(self):
        self._disk._call("read", self._path)
        return bytes(self._node.data)

    def lock(self, *, exclusive):
        disk = self._disk
        disk._call("lock", self._path)
        if not disk.locks:
            raise NoLocksError(errno.ENOLCK, f"cannot lock {self._path}")
        with disk._mutex:
            for other in list(disk._handles):
                holding = other is not self and other._node is self._node and other._exclusive is not None
                if holding and (exclusive or other._exclusive):
                    return False
            self._exclusive = exclusive
            disk._handles.add(self)
            return True

    def unlock(self):
        self._exclusive = None

    close = unlock

    def is_at(self, path):
        self._disk._call("is_at", path)
        return self._disk._find(path) is self._node


def crashes(start, action, seeds=4):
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
