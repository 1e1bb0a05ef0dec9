"""What a simulated disk holds, and what may be left of it after a power loss.

1. Each file and folder has the contents that processes see, and the durable ones.
2. A change of names within one folder is atomic. Changes that are not synced reach the disk in any order.
3. Syncing a file saves its bytes and not its name. Syncing a folder saves its own entries and nothing else.
4. What a failed sync gave up on is never saved by a later one, as on Linux.
"""

import hashlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

FATES = ("kept", "dropped", "garbled", "zeroed", "torn", "cut")
"""Of an unsynced write. "cut" loses the file's growth from there on, and so the later writes too."""


@dataclass(eq=False)
class File:
    data: bytearray = field(default_factory=bytearray)
    durable: bytearray = field(default_factory=bytearray)
    unsynced: list[tuple[int, bytes]] = field(default_factory=list)
    given_up: list[tuple[int, bytes]] = field(default_factory=list)

    def write(self, offset: int, data: bytes) -> None:
        _overwrite(self.data, offset, data)
        self.unsynced.append((offset, data))

    def sync(self) -> None:
        for offset, data in self.unsynced:
            _overwrite(self.durable, offset, data)
        self.unsynced = []

    def fail_to_sync(self) -> None:
        self.given_up, self.unsynced = self.given_up + self.unsynced, []


@dataclass(eq=False)
class Folder:
    entries: dict[str, "File | Folder"] = field(default_factory=dict)
    durable: dict[str, "File | Folder"] = field(default_factory=dict)


Node = File | Folder
Change = tuple[Folder, dict[str, Node | None]]


@dataclass(frozen=True)
class Loss:
    """What a power loss does: whether each unsynced change of names is kept, and the fate of each write."""

    names: tuple[bool, ...]
    writes: tuple[str, ...]

    def __str__(self) -> str:
        names = "".join("+" if kept else "-" for kept in self.names)
        return f"a power loss (names {names or 'none'}; writes {', '.join(self.writes) or 'none'})"


@dataclass
class Disk:
    top: Folder = field(default_factory=Folder)
    unsynced: list[Change] = field(default_factory=list)

    def change(self, folder: Folder, names: dict[str, Node | None]) -> None:
        """Give each name its file or folder, or given None remove it."""
        _apply(names, folder.entries)
        self.unsynced.append((folder, names))

    def sync(self, folder: Folder) -> None:
        folder.durable = dict(folder.entries)
        self.unsynced = [change for change in self.unsynced if change[0] is not folder]

    def copy(self) -> "Disk":
        twins: dict[Any, Any] = {None: None} | {node: type(node)() for node in self._nodes()}

        def twinned(names: dict[str, Any]) -> dict[str, Any]:
            return {name: twins[node] for name, node in names.items()}

        for node, twin in twins.items():
            if isinstance(node, Folder):
                twin.entries, twin.durable = twinned(node.entries), twinned(node.durable)
            elif node is not None:
                twin.data, twin.durable = node.data[:], node.durable[:]
                twin.unsynced, twin.given_up = node.unsynced[:], node.given_up[:]
        return Disk(twins[self.top], [(twins[folder], twinned(names)) for folder, names in self.unsynced])

    def after(self, loss: Loss) -> "Disk":
        other, fates = self.copy(), iter(loss.writes)
        nodes = other._nodes()
        for (folder, names), kept in zip(other.unsynced, loss.names, strict=True):
            if kept:
                _apply(names, folder.durable)
        for node in nodes:
            if isinstance(node, Folder):
                node.entries = dict(node.durable)
            else:
                _settle(node, fates)
        return Disk(other.top)

    def total_loss(self) -> Loss:
        return Loss((False,) * len(self.unsynced), ("dropped",) * self._writes())

    def random_loss(self, rng: random.Random) -> Loss:
        names = tuple(rng.random() < 0.6 for _ in self.unsynced)
        return Loss(names, tuple(rng.choice(FATES) for _ in range(self._writes())))

    def broad_losses(self) -> Iterator[Loss]:
        """Nothing lost; everything; every write; and the changes of one folder."""
        total = self.total_loss()
        yield self.no_loss()
        yield total
        yield Loss((True,) * len(total.names), total.writes)
        for lost in dict.fromkeys(folder for folder, _ in self.unsynced):
            yield Loss(
                tuple(folder is not lost for folder, _ in self.unsynced), ("kept",) * len(total.writes)
            )

    def no_loss(self) -> Loss:
        return Loss((True,) * len(self.unsynced), ("kept",) * self._writes())

    def single_losses(self, last: int | None = None) -> Iterator[Loss]:
        """One write, or one of the `last` few, dropped, garbled or cut; one change of names lost; only one kept."""
        names, writes = range(len(self.unsynced)), range(self._writes())
        all_names, all_writes = (True,) * len(names), ("kept",) * len(writes)
        for one in writes[-last:] if last else writes:
            for fate in ("dropped", "garbled", "cut"):
                yield Loss(all_names, tuple(fate if each == one else "kept" for each in writes))
        for one in names:
            yield Loss(tuple(each != one for each in names), all_writes)
            yield Loss(tuple(each == one for each in names), all_writes)

    def listing(self) -> dict[str, Node]:
        """Every file and folder that processes see, by path."""
        found: list[tuple[str, Node]] = [("", self.top)]
        for path, node in found:
            if isinstance(node, Folder):
                found += [(f"{path}/{name}", node.entries[name]) for name in sorted(node.entries)]
        return dict(found)

    def used_bytes(self) -> int:
        return sum(len(node.data) for node in set(self.listing().values()) if isinstance(node, File))

    def fingerprint(self) -> bytes:
        """The same for disks that a process could not tell apart."""
        digest = hashlib.blake2b(digest_size=16)
        for path, node in self.listing().items():
            data = node.data if isinstance(node, File) else b"/"
            digest.update(b"%s\0%d\0%s" % (path.encode(), len(data), data))
        return digest.digest()

    def _writes(self) -> int:
        return sum(len(node.given_up + node.unsynced) for node in self._nodes() if isinstance(node, File))

    def _nodes(self) -> list[Node]:
        """Each file and folder that is there or could come back, once and in a repeatable order."""
        changed = (node for folder, names in self.unsynced for node in (folder, *names.values()) if node)
        found = list(dict.fromkeys([self.top, *changed]))
        seen = set(found)
        for node in found:
            for child in (*node.entries.values(), *node.durable.values()) if isinstance(node, Folder) else ():
                if child not in seen:
                    seen.add(child)
                    found.append(child)
        return found


def _overwrite(data: bytearray, offset: int, new: bytes) -> None:
    data.extend(bytes(max(0, offset - len(data))))
    data[offset : offset + len(new)] = new


def _apply(names: dict[str, Node | None], entries: dict[str, Node]) -> None:
    for name, node in names.items():
        if node is None:
            entries.pop(name, None)
        else:
            entries[name] = node


def _settle(file: File, fates: Iterator[str]) -> None:
    end = None
    for offset, data in file.given_up + file.unsynced:
        match next(fates):
            case "kept":
                _overwrite(file.durable, offset, data)
            case "garbled":  # the same way each time, or equal states would count as distinct
                _overwrite(file.durable, offset, hashlib.shake_128(data).digest(len(data)))
            case "zeroed":
                _overwrite(file.durable, offset, bytes(len(data)))
            case "torn":
                _overwrite(file.durable, offset, data[: len(data) // 2])
            case "cut" if end is None:
                end = len(file.durable)
    file.durable = file.durable[:end]
    file.data, file.unsynced, file.given_up = file.durable[:], [], []
