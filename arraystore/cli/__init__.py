"""The `arraystore` command."""

import warnings

import click

from arraystore import __version__
from arraystore.cli.commands import inspection, maintenance, plot, show, transfer, versions
from arraystore.cli.completion import completion_script
from arraystore.cli.options import RESOURCE_OPTIONS, examples
from arraystore.cli.text import printable
from arraystore.runtime.errors import Error

__all__ = ["main"]

_MODULES = transfer, inspection, show, plot, versions, maintenance


class _Commands(click.Group):
    """Reports what a user can mend as a sentence. Any other exception is a bug, and keeps its traceback."""

    def invoke(self, ctx: click.Context) -> object:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise  # click ends quietly, as `| head` expects
            except (Error, OSError, ModuleNotFoundError) as error:  # the last is a missing extra
                raise click.ClickException(_explain(error)) from error


def _explain(error: Exception) -> str:
    message = str(error)
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return "\n".join(map(printable, message.split("\n")))


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


@click.group(
    cls=_Commands,
    commands=[each for module in _MODULES for each in module.COMMANDS],
    epilog=examples(
        "import table.csv table.arr", "ls table.arr", "show table.arr :5", "copy table.arr backup.arr"
    ),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="arraystore %(version)s")
def main() -> None:
    """Import, export, convert, inspect, back up and maintain stores of arrays.

    A STORE is a folder, or s3://BUCKET/PREFIX with its settings in the AWS_* variables.
    """


main.params += RESOURCE_OPTIONS


@main.command(epilog=examples("completion bash", "completion fish"))
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell completion script.

    It completes commands, options, array names and tags. Save it to a file, and source that from your
    shell's start-up file.
    """
    click.echo(completion_script(shell, main))
