"""Dividing a full buffer into the updates that go to the layout and those that stay.

Invariants:
1. Every update to a picked page goes.
2. A box goes whole, and takes with it every older update that it overlaps. So for any one cell, whatever
   stays is newer than whatever goes, and the buffer can still be painted over the stored array.
"""

from collections.abc import Callable, Iterator

import numpy as np

from arraystore.layouts.protocol import FlushName
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells
from arraystore.write.buffers.policies import Load, pick
from arraystore.write.buffers.updates import Update

_LARGE_BOX = 1 << 14  # cells: such a box fills pages by itself, gains nothing by waiting, and always goes
_STEP = 1 << 15  # cells whose pages are found at a time

Home = Callable[[np.ndarray], np.ndarray]


class Spill:
    """Frees at least `nbytes` of `log`, which is in order of time."""

    def __init__(self, log: list[Update], home: Home, policy: FlushName, nbytes: int, seed: int) -> None:
        self._log = log
        homes: list[np.ndarray | None] = []
        loads: list[Load] = []
        for update in log:
            if isinstance(update.write, Box) and update.size > _LARGE_BOX:
                homes.append(None)
                nbytes -= update.nbytes
                continue
            pages, load = _survey(update, home)
            homes.append(pages)
            loads = [Load.total([*loads, load])]
        picked = pick(policy, loads[0], nbytes, seed) if loads and nbytes > 0 else np.empty(0, np.int64)
        self._goes: list[np.ndarray] = []  # for each update: a flag for each cell, or one for a box
        boxes: list[Region] = []
        for update, found in zip(log[::-1], homes[::-1], strict=True):
            goes = np.ones(1, bool) if found is None else np.isin(found, picked)
            if isinstance(update.write, Box):
                region = update.write.region
                goes = np.array([goes.any() or any(region.meet(box).size for box in boxes)])
                boxes += [region] if goes[0] else []
            else:
                for box in boxes:
                    goes[_inside(update.write, box)] = True
            self._goes.insert(0, goes)

    def going(self) -> Iterator[Update]:
        return self._where(True)

    def staying(self) -> Iterator[Update]:
        return self._where(False)

    def _where(self, wanted: bool) -> Iterator[Update]:
        for update, goes in zip(self._log, self._goes, strict=True):
            which = np.flatnonzero(goes == wanted)
            if len(which):
                yield update if len(which) == len(goes) else update.take(which)


def _survey(update: Update, home: Home) -> tuple[np.ndarray, Load]:
    """The page of each cell, or a box's pages, and what the update adds to their load."""
    listed = update.as_cells()
    assert isinstance(listed.write, Cells)
    pages = np.empty(update.size, np.int64)
    loads: list[Load] = []
    for start in range(0, update.size, _STEP):
        part = slice(start, start + _STEP)
        pages[part] = home(np.ascontiguousarray(listed.write.coords[:, part]))
        ones = np.ones(len(pages[part]), np.int64)
        times = ones if listed.times is None else listed.times[part]
        loads.append(Load.total([Load(pages[part], ones, ones * (update.nbytes // update.size), times)]))
    load = Load.total(loads)
    return pages if listed is update else load.pages, load


def _inside(cells: Cells, box: Region) -> np.ndarray:
    """The positions of the cells, which are in lexicographic order, that lie in a box."""
    start, stop = cells.coords[0].searchsorted([box.lo[0], box.hi[0]]).tolist()
    return start + np.flatnonzero(box.holds(cells.coords[:, start:stop]))
