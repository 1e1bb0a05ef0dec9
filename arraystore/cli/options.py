"""Arguments and options that several commands share, and the parsing of their values."""

import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import click

import arraystore
from arraystore.cli.completion import complete_arrays, complete_tags
from arraystore.cli.output import print_json, print_text
from arraystore.cli.text import printable
from arraystore.face.array import Array
from arraystore.face.store import Store
from arraystore.read.head import list_names
from arraystore.runtime.errors import Error, InvalidError, NotFoundError

F = TypeVar("F", bound=Callable[..., object])

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_age(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,8}(?:\.\d+)?) *([smhdw])", text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not an age; give a number and s, m, h, d or w, as in 7d")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def parse_tile(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+( *[,x] *\d+)*", text.strip()):
        raise ValueError(f"{text!r} is not a shape; give a length for each axis, as in 4096,256")
    return tuple(map(int, re.findall(r"\d+", text)))


def parse_row_shape(text: str) -> tuple[int, ...]:
    return () if text.strip() == "()" else parse_tile(text)


def parse_version(text: str) -> int | str:
    """A version number, or else a tag."""
    return int(text) if text.isascii() and text.isdigit() else text


def _configure(context: click.Context, option: click.Parameter, value: str | int | None) -> None:
    if value is not None:
        try:
            if isinstance(value, str):
                arraystore.configure(memory=value)
            else:
                arraystore.configure(threads=value)
        except Error as error:
            raise click.BadParameter(str(error)) from error


RESOURCE_OPTIONS = [  # they take effect as they are parsed
    click.Option(
        ["--memory"],
        metavar="SIZE",
        callback=_configure,
        expose_value=False,
        help="Memory budget, as in 512MB.",
    ),
    click.Option(
        ["--threads"],
        type=click.IntRange(min=1),
        metavar="N",
        callback=_configure,
        expose_value=False,
        help="Number of worker threads.",
    ),
]


class Command(click.Command):
    """A command whose function returns a result. `--json` prints that as JSON, and otherwise `text` prints it."""

    def __init__(self, text: Callable[..., None] = print_text, **settings: Any) -> None:
        super().__init__(**settings)
        self._text = text
        as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
        self.params += [as_json, *RESOURCE_OPTIONS]

    def invoke(self, ctx: click.Context) -> None:
        show = print_json if ctx.params.pop("as_json") else self._text
        show(super().invoke(ctx))


def command(*lines: str, **settings: Any) -> Callable[[Callable[..., object]], Command]:
    """Make a `Command`, given the examples for its help. The first word of each is its name."""
    return click.command(lines[0].split()[0], Command, epilog=examples(*lines), **settings)


def _not_an_option(context: click.Context, argument: click.Parameter, value: str) -> str:
    if value.startswith("--"):
        raise click.NoSuchOption(printable(value))
    return value


slice_argument = click.argument("key", metavar="[SLICE]", default="", callback=_not_an_option)
store_argument = click.argument("path", metavar="STORE", type=click.Path(readable=False))
version_option = click.option(
    "--version",
    type=parse_version,
    metavar="N|TAG",
    shell_complete=complete_tags,
    help="Use this version instead of the newest.",
)


def name_option(help: str) -> Callable[[F], F]:
    """`--name`, for an array that the store already has."""
    return click.option("--name", metavar="NAME", shell_complete=complete_arrays, help=help)


def chosen_array(store: Store, name: str | None) -> Array:
    """The array of that name, or else the only one."""
    if name is None and len(names := list(store)) != 1:
        found = f"the arrays {list_names(names)}; choose one with --name" if names else "no arrays"
        raise NotFoundError(f"{store.path} holds {found}")
    return store[names[0] if name is None else name]


def check_store_name(target: str | None) -> None:
    """Whoever types `convert x.arr x.zarr` wants Zarr, and would get a store that no Zarr reader opens."""
    from arraystore.formats.registry import FORMATS

    if target is None or "://" in target or os.path.lexists(target):
        return
    for format in FORMATS.values():
        if target.rstrip("/").lower().endswith(format.suffixes):
            raise InvalidError(
                f"{target} would be a store, though its suffix says {format.name}; choose a name that ends in "
                ".arr, and use `arraystore export STORE FILE` for other formats"
            )


def examples(*lines: str) -> str:
    """The end of a command's help. The tests run each line. `\\b` keeps click from rewrapping them."""
    return "\n".join(["\b", "Examples:", *(f"  arraystore {line}" for line in lines)])
