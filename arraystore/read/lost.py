"""What stands in for an unpickled object whose version could not be opened."""

from typing import NoReturn

from arraystore.runtime.errors import Error


class Lost:
    """Raises the error on first use.

    Raising at once would kill a `multiprocessing.Pool` worker as it takes its task, which then never returns.
    """

    def __init__(self, error: Error) -> None:
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self._error.with_traceback(None)

    def __reduce__(self) -> tuple:
        return type(self), (self._error,)
