"""Refusing to load an array into NumPy, in a way that the caller cannot mistake for an answer."""

import inspect
from typing import NoReturn

import numpy as np

from arraystore.runtime.callers import callers
from arraystore.runtime.errors import Error, UnsupportedError

DECLINED = np.array(None)  # which SciPy takes for no array at all

_ANSWER_FALSE = ("array_equal", "array_equiv")  # if converting an argument raises any Exception


class ComparisonRefused(BaseException):
    """NumPy would have answered False. It catches every `Exception`, so this is not one."""


def is_scipy_product() -> bool:
    """Whether `__array__` is called for `matrix @ x`. If that is declined, SciPy leaves the product to `x`.

    `matrix * x` takes the same path for SciPy's matrix classes, but `x` would take it for an element-wise product.
    """
    frame = inspect.currentframe()
    frame = frame and frame.f_back and frame.f_back.f_back
    while frame and frame.f_globals.get("__name__", "").startswith("scipy.sparse._"):
        if frame.f_code.co_name == "__matmul__":
            return True
        frame = frame.f_back
    return False


def refuse_sparse_to_sklearn(loading: str) -> None:
    """scikit-learn knows only SciPy's arrays as sparse, and would load every zero of ours."""
    if any(callers("sklearn.utils.validation")):
        raise UnsupportedError(
            f"scikit-learn would make this sparse array dense; pass {loading}, which is a SciPy array, or use the "
            "estimators of arraystore.sklearn"
        )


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
