"""The commands that keep and bring back versions: `tag`, `restore` and `copy`."""

import click

from arraystore.cli.completion import complete_tags
from arraystore.cli.options import (
    Command,
    check_store_name,
    command,
    examples,
    name_option,
    parse_version,
    store_argument,
    version_option,
)
from arraystore.cli.output import progress_bar
from arraystore.face.store import Store
from arraystore.storage.history.access import open_repository
from arraystore.write import statements


@click.group(epilog=examples("tag add data.arr clean", "tag list data.arr", "tag delete data.arr clean"))
def tag() -> None:
    """Name versions, and keep them from vacuum."""


@tag.command(cls=Command, epilog=examples("tag add data.arr clean", "tag add data.arr first --version 1"))
@store_argument
@click.argument("name", metavar="TAG")
@version_option
def add(path: str, name: str, version: int | str | None) -> object:
    """Tag a version. A tag never moves."""
    repo = open_repository(path)  # a handle at a given version is read-only
    pinned = repo.newest() if version is None else repo.pin(version)
    repo.tag(name, pinned)
    return {"tag": name, "version": pinned.version.number}


@tag.command("list", cls=Command, epilog=examples("tag list data.arr --json"))
@store_argument
def list_(path: str) -> object:
    """List the tags, oldest version first."""
    with Store(path) as store:
        tags = sorted(store.tags.items(), key=lambda each: each[1])
    return [{"tag": name, "version": number} for name, number in tags]


@tag.command(cls=Command, epilog=examples("tag delete data.arr raw"))
@store_argument
@click.argument("name", metavar="TAG", shell_complete=complete_tags)
def delete(path: str, name: str) -> object:
    """Remove a tag. Its space comes back with vacuum."""
    with Store(path, mode="r+") as store:
        store.untag(name)
    return {"deleted": name}


@command("restore data.arr raw", "restore data.arr 1 --name X")
@store_argument
@click.argument("version", metavar="N|TAG", type=parse_version, shell_complete=complete_tags)
@name_option("Restore only this array, even if it has been deleted.")
def restore(path: str, version: int | str, name: str | None) -> object:
    """Bring back an older version, as a new one.

    No data is copied. What it replaces stays in the history, and can be restored in turn. The whole store can
    be restored even if its newest version is damaged.
    """
    with Store(path, mode="r+", version=version) as old:
        writer = old if name is None else Store(path, mode="r+")
        commit = statements.restore(writer._session, name, version)
        number = commit.number if commit else Store(path).version
        changed = list(commit.body["changes"]) if commit else []
        return {"path": old.path, "restored_version": old.version, "version": number, "arrays": changed}


@command(
    "copy data.arr backup.arr",
    "copy data.arr backup.arr --update",
    "copy data.arr raw.arr --version raw --no-tags",
)
@store_argument
@click.argument("target", type=click.Path(readable=False))
@version_option
@click.option("--tags/--no-tags", default=True, help="Take the tags and their data along, as by default.")
@click.option("--update", is_flag=True, help="Send only what an earlier or unfinished copy at TARGET lacks.")
def copy(path: str, target: str, version: int | str | None, tags: bool, update: bool) -> object:
    """Back up a store, even one in use.

    The copy holds one version and the tags up to it, without other history. Checksums are verified on the way.
    TARGET, a new folder or s3://BUCKET/PREFIX, becomes a whole store or no store, and is never overwritten.
    With --update, an earlier copy gains this version, and its tags follow the source's.
    """
    check_store_name(target)
    with Store(path, version=version) as store, progress_bar("Copying") as progress:
        return store.copy_to(target, tags=tags, update=update, progress=progress)


COMMANDS = [tag, restore, copy]
