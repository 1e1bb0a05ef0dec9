"""Refusing to load an array into NumPy, in a way that the caller cannot mistake for an answer."""

import inspect
from typing import NoReturn

from arraystore.runtime.errors import Error

_ANSWER_FALSE = ("array_equal", "array_equiv")  # if converting an argument raises any Exception


class ComparisonRefused(BaseException):
    """NumPy would have answered False. It catches every `Exception`, so this is not one."""


def refuse_loading(error: Error) -> NoReturn:
    """NumPy hands a comparison over to us, unless our array lies inside a list or a DataArray."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        name = frame.f_code.co_name
        if name in _ANSWER_FALSE and frame.f_globals.get("__name__") == "numpy._core.numeric":
            raise ComparisonRefused(
                f"np.{name} cannot load a stored array that lies inside another object; "
                "pass the array itself, such as a DataArray's .data"
            ) from error
    raise error
