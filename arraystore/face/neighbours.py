"""Stored arrays inside xarray and Dask, which tell an array nothing of what they do with it. Neither is imported."""

import sys
import threading
import traceback
from types import FrameType
from typing import Any, cast

from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError, ReadOnlyError


def is_dask(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ()))


def is_data_array(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("xarray"), "DataArray", ()))


def unwrapped(data: object) -> object:
    """What a DataArray or one of xarray's lazy wrappers holds, or else `data` itself."""
    if is_data_array(data):
        data = cast(Any, data).variable._data  # `data` would load one that is not in memory
    while type(data).__module__ == "xarray.core.indexing" and hasattr(data, "array"):
        data = cast(Any, data).array
    return data


def dask_sources(array: Any) -> list[object]:
    """The objects given to `from_array` that a Dask array is made from."""
    layers = (layer for name, layer in array.dask.layers.items() if name.startswith("original-"))
    return [value for layer in layers for value in layer.values()]


def author_of_write(caller: FrameType | None) -> threading.Thread | None:
    """The thread for which `caller` assigns to a stored array, if that is not the current one.

    Dask reuses its threads, so what one read for an earlier task says nothing about the chunk that it now stores.
    It lets tasks run on after one has failed, and their writes would come after the caller's rollback.
    xarray is refused: it takes any array with NumPy's protocols to be in memory, so its `load()` makes no copy.
    """
    module = _module_of(caller)
    if module.startswith("xarray."):
        raise ReadOnlyError(
            "this xarray object still wraps the stored array, even after load(), so editing it would change the "
            "store; wrap the values instead, as in xr.DataArray(x[...]), or assign to the stored array itself"
        )
    if not module.startswith("dask.array."):
        return None
    waiting = {ident for ident, top in sys._current_frames().items() if _is_in(top, "get_async")}
    if (
        not waiting
        and _is_in(caller, "batch_execute_tasks")
        and threading.current_thread() is not threading.main_thread()
    ):
        raise InvalidError("the Dask computation that this write belongs to has failed; nothing was written")
    found = [thread for thread in threading.enumerate() if thread.ident in waiting]
    return found[0] if len(found) == 1 else None


def lazy_part(array: Any, key: object, caller: FrameType | None) -> object:
    """A large part that xarray selects, as an expression, or else None. It rolls, shifts and broadcasts by indexing."""
    if not _module_of(caller).startswith("xarray.") or array.nbytes <= allowances.UNSPLIT():
        return None
    part = array.lazy()[key]
    return part if part.nbytes > allowances.UNSPLIT() and not part.sparse else None


def is_wrapping(caller: FrameType | None) -> bool:
    """Whether this is Dask's `from_array`. It indexes a copy for its chunks, which must not be lazy."""
    return _module_of(caller) == "dask.array.core" and cast(FrameType, caller).f_code.co_name == "from_array"


def first_outsider(frame: FrameType | None) -> FrameType | None:
    """The caller of an in-place operator, which reaches an array through NumPy."""
    while frame and _module_of(frame).startswith(("arraystore.", "numpy.")):
        frame = frame.f_back
    return frame


def _is_in(top: FrameType | None, function: str) -> bool:
    """Whether a stack has a call of this function of Dask's local scheduler."""
    frames = (frame for frame, _ in traceback.walk_stack(top))
    return any(each.f_code.co_name == function and _module_of(each) == "dask.local" for each in frames)


def _module_of(frame: FrameType | None) -> str:
    return frame.f_globals.get("__name__", "") if frame else ""


def dims_for(caller: FrameType | None, dims: tuple[str | None, ...]) -> tuple[str | None, ...]:
    """xarray takes the `dims` of what it wraps, and mixes up axes whose names are the same or None."""
    if not _module_of(caller).startswith("xarray."):
        return dims
    return tuple(
        name if name and dims.index(name) == axis else f"dim_{axis}" for axis, name in enumerate(dims)
    )
