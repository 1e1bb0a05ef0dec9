"""The accidents: each gives new contents for one or two files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tools.prove.damage.specimens import BLOCK_KINDS, Part, Specimen

_WEIGHTS = {"flip": 8, "truncate": 3, "extend": 1, "delete": 2, "swap blocks": 3, "swap files": 3}


@dataclass(frozen=True)
class Harm:
    kind: str  # of the part that was aimed at
    part: Part
    description: str
    contents: dict[str, bytes | None]  # None deletes the file
    must_show: bool  # whether it changes bytes that a version or tag needs

    @contextmanager
    def done_to(self, store: Path) -> Iterator[None]:
        before = {file: (store / file).read_bytes() for file in self.contents}
        try:
            _write(store, self.contents)
            yield
        finally:
            _write(store, before)


def _write(store: Path, contents: dict[str, bytes | None] | dict[str, bytes]) -> None:
    for file, data in contents.items():
        (store / file).unlink(missing_ok=True)
        if data is not None:
            (store / file).write_bytes(data)


def choose(specimen: Specimen, rng: Random) -> Harm:
    """A harm that changes something. Blocks are aimed at three times as often as other files."""
    kinds = list(specimen.parts)
    (kind,) = rng.choices(kinds, [3 if each in BLOCK_KINDS else 1 for each in kinds])
    while True:
        part = rng.choice(specimen.parts[kind])
        (how,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        data = (specimen.path / part.file).read_bytes()
        description, contents = _apply(how, specimen, part, data, rng)
        if (after := contents.get(part.file, data)) != data:
            span = slice(part.start, part.start + part.length if kind in BLOCK_KINDS else None)
            changed = after is None or after[span] != data[span]
            untagged = kind == "tag" and after is None
            return Harm(kind, part, description, contents, changed and bool(part.versions) and not untagged)


def _apply(
    how: str, specimen: Specimen, part: Part, data: bytes, rng: Random
) -> tuple[str, dict[str, bytes | None]]:
    file = part.file
    if how == "delete":
        return f"delete {file}", {file: None}
    if how == "extend":
        more = rng.choice([bytes(1), bytes(4096), rng.randbytes(rng.randint(1, 99)), data[:4096]])
        return f"add {len(more)} bytes to {file}", {file: data + more}
    if how == "swap files":
        other = rng.choice(rng.choice(list(specimen.parts.values()))).file
        return f"swap {file} and {other}", {file: (specimen.path / other).read_bytes(), other: data}
    if not part.length:
        return "", {}
    at = part.start + rng.randrange(part.length)
    if how == "flip":
        bit = rng.randrange(8)
        return f"flip bit {bit} at {at} of {file}", {file: _put(data, at, bytes([data[at] ^ 1 << bit]))}
    if how == "truncate":
        at = rng.choice([at, at, part.start, part.start + part.length - 1])
        return f"cut {file} to {at} bytes", {file: data[:at]}
    return _swap_blocks(specimen, part, data, rng) if file.startswith("segments/") else ("", {})


def _swap_blocks(
    specimen: Specimen, part: Part, data: bytes, rng: Random
) -> tuple[str, dict[str, bytes | None]]:
    """With a block of the same length if there is one, as both are then intact, only in the wrong place."""
    blocks = [each for kind in BLOCK_KINDS for each in specimen.parts.get(kind, ()) if each != part]
    other = rng.choice([each for each in blocks if each.length == part.length] or blocks)
    length, theirs = min(part.length, other.length), (specimen.path / other.file).read_bytes()
    contents = {part.file: _put(data, part.start, theirs[other.start : other.start + length])}
    contents[other.file] = _put(
        contents.get(other.file, theirs), other.start, data[part.start : part.start + length]
    )
    return f"swap {length} bytes at {part.start} of {part.file} and {other.start} of {other.file}", {
        **contents
    }


def _put(data: bytes, at: int, new: bytes) -> bytes:
    return b"".join((data[:at], new, data[at + len(new) :]))
