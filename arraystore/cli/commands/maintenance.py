"""The commands that look after a store: `compact`, `vacuum` and `verify`."""

from datetime import timedelta

import click

from arraystore.cli.options import command, parse_age, store_argument
from arraystore.cli.output import print_text, progress_bar
from arraystore.face.store import Store
from arraystore.storage.history.access import open_repository
from arraystore.upkeep import reports


@command("compact data.arr")
@store_argument
def compact(path: str) -> object:
    """Merge fragments, repack trees and leave dead bytes behind.

    The result is a new version. Vacuum then frees the old one, with every deleted or overwritten value.
    """
    with Store(path, mode="r+") as store, progress_bar("Compacting") as progress:
        return store.compact(progress=progress)


@command("vacuum data.arr --keep 3 --dry-run", "vacuum data.arr --older-than 7d")
@store_argument
@click.option("--keep", type=click.IntRange(min=1), metavar="N", help="Keep the newest N versions.")
@click.option(
    "--older-than", type=parse_age, metavar="AGE", help="Remove versions older than this, as in 12h or 7d."
)
@click.option("--dry-run", is_flag=True, help="Report what would go, and remove nothing.")
def vacuum(path: str, keep: int | None, older_than: timedelta | None, dry_run: bool) -> object:
    """Remove old versions and free their space.

    Needs --keep or --older-than, unless the store has a policy of its own. The newest version, tags and
    versions that are open elsewhere always stay. In a bucket or on a network mount, where that may not show,
    a version also stays for an hour after it is replaced, or for as long as --older-than says.
    """
    with Store(path, mode="r+") as store, progress_bar("Vacuuming") as progress:
        return store.vacuum(keep=keep, older_than=older_than, dry_run=dry_run, progress=progress)


def _print_sound(result: object) -> None:
    print_text(result)
    click.echo("No damage found.")


@command("verify data.arr", text=_print_sound)
@store_argument
def verify(path: str) -> object:
    """Check every stored byte against its checksum.

    Covers all versions and tags. On damage, names the files and regions, says how to mend the store, and
    exits with status 1.
    """
    with progress_bar("Verifying") as progress:
        return reports.verify(open_repository(path), progress)  # a handle needs a sound newest version


COMMANDS = [compact, vacuum, verify]
