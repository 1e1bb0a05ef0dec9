"""What to do about damage, as lines that can be pasted into Python or a shell."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from arraystore.runtime.errors import CorruptionError, StorageError, UnsupportedError
from arraystore.storage.disk.files import Files, MissingError
from arraystore.storage.history.links import links
from arraystore.storage.history.log import read_log
from arraystore.storage.history.tags import list_tags, tag_path
from arraystore.storage.history.versions import (
    VersionFileError,
    list_versions,
    read_version,
    readable_versions,
)

_COPIED = (
    "If the files were copied while in use, data may be missing too: verify names the last whole version."
)


@dataclass(frozen=True)
class Step:
    python: str
    shell: str


def restore_step(files: Files, source: int | str) -> Step:
    return Step(
        f"arraystore.Store({files.location!r}, 'r+', version={source!r}).restore({source!r})",
        f"arraystore restore {shlex.quote(files.location)} {source}",
    )


def untag_step(files: Files, name: str) -> Step:
    return Step(
        f"arraystore.Store({files.location!r}, 'r+').untag({name!r})",
        f"arraystore tag delete {shlex.quote(files.location)} {name}",
    )


def vacuum_step(files: Files, keep: int) -> Step:
    # Without an age, a vacuum that has no locks would spare the damage for an hour.
    return Step(
        f"arraystore.Store({files.location!r}, 'r+').vacuum(keep={keep}, older_than=datetime.timedelta(0))",
        f"arraystore vacuum {shlex.quote(files.location)} --keep {keep} --older-than 0s",
    )


def recipe(purpose: str, steps: list[Step]) -> str:
    python, shell = (f"  {step.python}" for step in steps), (f"  {step.shell}" for step in steps)
    return "\n".join([f"{purpose}, run in Python:", *python, "or in a shell:", *shell])


def describe_source(source: int | str) -> str:
    if isinstance(source, str):
        return f"tag {source!r}"
    return f"version {source}" if source else "version 0 (the empty store)"


def commits_after(files: Files, number: int) -> int:
    """A `keep` under which vacuum removes this version, with locks or without. Zero if there is none."""
    logs = (link.log for link in links(files, number) if link.log and link.file > number)
    return sum(len(log.records) + log.start.counts for log in logs)


def last_readable(files: Files) -> int | str | None:
    """The newest version whose file is sound or, failing that, the newest such tag."""
    for version in readable_versions(files, reversed(list_versions(files)[0])):
        return version.number + len(read_log(files, version).records)
    return newest_tag(files, list_tags(files))


def newest_tag(files: Files, names: Iterable[str], after: int = -1) -> str | None:
    """The tag of the latest version, if that is later than `after`."""
    numbers: dict[str | None, int] = {None: after}
    for name in names:
        with suppress(CorruptionError, MissingError):
            numbers[name] = read_version(files, tag_path(name), name).number
    return max(numbers, key=numbers.__getitem__)


@contextmanager
def advising(files: Files, *, newest: bool = False) -> Iterator[None]:
    """Add the remedy to an error about a version or tag file. With `newest`, it kept the store from opening."""
    try:
        yield
    except VersionFileError as error:
        if not error.advised:
            with suppress(StorageError, UnsupportedError):  # the damage is reported even without a remedy
                error.args = (f"{error}\n{_remedy(files, error.file, newest)}",)
                error.advised = True
        raise


def _remedy(files: Files, file: str, newest: bool) -> str:
    folder, _, name = file.removeprefix(f"{files.location}/").partition("/")
    if folder == "tags":
        return recipe("Put it back from a backup, or to remove the tag", [untag_step(files, name)])
    if folder == "retired":
        keep = max(len(list_versions(files)[0]), 1)
        purpose = "It is a removed tag. To delete it once no handle has it open"
        return recipe(purpose, [vacuum_step(files, keep)])
    if name and not newest and (keep := commits_after(files, int(name.removesuffix(".log")))):
        purpose = "Put it back from a backup. Or, to remove it and all earlier versions once no handle has them open"
        return recipe(purpose, [vacuum_step(files, keep)])
    source = last_readable(files)
    if source is None:
        return "No other version or tag can be read, so it has to be put back from a backup."
    purpose = f"To go back to {describe_source(source)}, the last that can be read, and delete nothing"
    return f"{_COPIED}\n{recipe(purpose, [restore_step(files, source)])}"
