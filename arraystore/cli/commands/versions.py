"""The commands that keep and bring back versions: `tag`, `restore` and `copy`."""

from dataclasses import dataclass

import click

from arraystore.cli.completion import complete_tags
from arraystore.cli.options import (
    check_store_name,
    common_options,
    examples,
    name_option,
    parse_version,
    store_argument,
    version_option,
)
from arraystore.cli.output import progress_bar, show
from arraystore.face.store import Store
from arraystore.storage.history.access import open_repository
from arraystore.write import statements


@dataclass(frozen=True)
class Tag:
    tag: str
    version: int


@dataclass(frozen=True)
class RestoreResult:
    path: str
    restored_version: int
    version: int
    arrays: list[str]  # those that changed


@click.group(epilog=examples("tag add data.arr clean", "tag list data.arr", "tag delete data.arr clean"))
def tag() -> None:
    """Name versions, and keep them from vacuum."""


@tag.command(epilog=examples("tag add data.arr clean", "tag add data.arr first --version 1"))
@store_argument
@click.argument("name", metavar="TAG")
@version_option
@common_options
def add(path: str, name: str, version: int | str | None, as_json: bool) -> None:
    """Tag a version. A tag never moves."""
    repo = open_repository(path)  # a handle at a given version is read-only
    pinned = repo.newest() if version is None else repo.pin(version)
    repo.tag(name, pinned)
    show(Tag(name, pinned.version.number), as_json)


@tag.command("list", epilog=examples("tag list data.arr --json"))
@store_argument
@common_options
def list_(path: str, as_json: bool) -> None:
    """List the tags, oldest version first."""
    with Store(path) as store:
        tags = [Tag(*each) for each in store.tags.items()]
    show(sorted(tags, key=lambda each: each.version), as_json)


@tag.command(epilog=examples("tag delete data.arr raw"))
@store_argument
@click.argument("name", metavar="TAG", shell_complete=complete_tags)
@common_options
def delete(path: str, name: str, as_json: bool) -> None:
    """Remove a tag. Its space comes back with vacuum."""
    with Store(path, mode="r+") as store:
        store.untag(name)
    show({"deleted": name}, as_json)


@click.command(epilog=examples("restore data.arr raw", "restore data.arr 1 --name X"))
@store_argument
@click.argument("version", metavar="N|TAG", type=parse_version, shell_complete=complete_tags)
@name_option("Restore only this array, even if it has been deleted.")
@common_options
def restore(path: str, version: int | str, name: str | None, as_json: bool) -> None:
    """Bring back an older version, as a new one.

    No data is copied. What it replaces stays in the history, and can be restored in turn. The whole store can
    be restored even if its newest version is damaged.
    """
    with Store(path, mode="r+", version=version) as old:
        writer = old if name is None else Store(path, mode="r+")
        commit = statements.restore(writer._session, name, version)
        number = commit.number if commit else Store(path).version
        show(
            RestoreResult(old.path, old.version, number, list(commit.body["changes"]) if commit else []),
            as_json,
        )


@click.command(epilog=examples("copy data.arr backup.arr", "copy data.arr raw.arr --version raw --no-tags"))
@store_argument
@click.argument("target", type=click.Path(readable=False))
@version_option
@click.option("--tags/--no-tags", default=True, help="Take the tags and their data along, as by default.")
@common_options
def copy(path: str, target: str, version: int | str | None, tags: bool, as_json: bool) -> None:
    """Back up a store, even one in use.

    The copy holds one version and the tags up to it, without other history. Checksums are verified on the way.
    TARGET, a new folder or s3://BUCKET/PREFIX, becomes a whole store or no store, and is never overwritten.
    """
    check_store_name(target)
    with Store(path, version=version) as store, progress_bar("Copying") as progress:
        result = store.copy_to(target, tags=tags, progress=progress)
    show(result, as_json)


COMMANDS = [tag, restore, copy]
