"""Finding a library's own objects on the call stack.

Launchers and data loaders decide how work is divided among processes, and tell the code that they call nothing
of it. Their frames are the only record. A forked child still has the frames of the call that forked it.
"""

import sys
from collections.abc import Iterator
from types import FrameType


def callers(*modules: str, thread: int | None = None) -> Iterator[FrameType]:
    """The running frames of these modules, innermost first, in this thread or the one of that id."""
    if not any(module in sys.modules for module in modules):
        return
    frame = sys._getframe() if thread is None else sys._current_frames().get(thread)
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back
