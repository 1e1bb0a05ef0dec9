"""Shell completion of array names and tags."""

import re
from collections.abc import Callable, Iterable

import click
from click.shell_completion import get_completion_class

from arraystore.face.store import Store
from arraystore.runtime.errors import Error

# Bash puts a completion on the command line unquoted, so a name that would mean something there is not offered.
_PLAIN = re.compile(r"[\w.+=@/-]+")

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _from_store(list_names: Callable[[Store], Iterable[str]]) -> Completer:
    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        # While an option lacks its value, click has not yet given the arguments their names.
        path = context.params.get("path") or next(iter(context.args), None)
        if not isinstance(path, str):
            return []
        try:
            with Store(path) as store:
                return [
                    name for name in list_names(store) if name.startswith(start) and _PLAIN.fullmatch(name)
                ]
        except (Error, OSError):  # a message would land in the middle of the line being typed
            return []

    return complete


complete_arrays = _from_store(list)
complete_tags = _from_store(lambda store: store.tags)


def completion_script(shell: str, command: click.Command) -> str:
    kind = get_completion_class(shell)
    assert kind is not None
    return kind(command, {}, "arraystore", "_ARRAYSTORE_COMPLETE").source()
