"""What an edit does to the squares that it visits, which come in Z order."""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from arraystore.layouts.atmatrix.content import region_of, square_of
from arraystore.layouts.atmatrix.nodes import Item
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells
from indexes.quadtree import Square


class Stream:
    """Cells whose blocks come in Z order. Each square's are taken before those of the next are asked for."""

    def __init__(self, batches: Iterable[Cells]) -> None:
        self._batches = filter(len, batches)
        self._held: list[Cells] = []

    def starts_in(self, square: Square) -> bool:
        return bool(self._held or self._fetch()) and square.holds(*self._held[0].coords[:, 0].tolist())

    def take(self, square: Square, limit: int | None) -> list[Cells] | None:
        """The square's cells, or None, taking nothing, if there are more than `limit`."""
        held, whole, count = self._held, 0, 0
        while whole < len(held) or self._fetch():
            rows, columns = held[whole].coords
            inside = bisect_left(
                range(len(rows)), True, key=lambda i: not square.holds(rows.item(i), columns.item(i))
            )
            count += inside
            if limit is not None and count > limit:
                return None
            if inside < len(rows):
                if inside:
                    coords, values = held[whole].coords, held[whole].values
                    rest = Cells(coords[:, inside:], values[inside:])  # a view, as it is cut again and again
                    held[whole : whole + 1] = held[whole].part(0, inside), rest
                    whole += 1
                break
            whole += 1
        self._held = held[whole:]
        return [cells.part(0, len(cells)) for cells in held[:whole]]

    def _fetch(self) -> bool:
        cells = next(self._batches, None)
        self._held += [cells] if cells else []
        return cells is not None


class Patch:
    """Empties a region, and then puts in a box of values or a stream of cells. Each part is optional."""

    def __init__(
        self, cleared: Region | None = None, *, box: Box | None = None, cells: Iterable[Cells] = ()
    ) -> None:
        self.cleared, self.box, self.stream = cleared, box, Stream(cells)

    def reaches(self, square: Square, items: list[Item]) -> bool:
        """Whether it may change a square that holds these items."""
        if (cleared := self.cleared) is not None:
            met = [region_of(square)] if self.box else [item.box for item in items]
            if any(cleared.meet(region).size for region in met):
                return True
        return self.stream.starts_in(square)

    def hides(self, region: Region) -> bool:
        """Whether nothing in a region survives, so that it need not be read, and may be damaged."""
        return self.cleared is not None and self.cleared.contains(region)

    def covers(self, region: Region) -> bool:
        """The same question, answered in full whatever that costs."""
        return self.hides(region)


class Scatter(Patch):
    """Distinct cells that are all in memory. Those that hold the fill value delete."""

    def __init__(self, cells: Cells) -> None:
        super().__init__(cells=[cells])
        self._cells = cells

    def covers(self, region: Region) -> bool:
        # A small box may have become cells in the update buffer.
        return np.count_nonzero(region.holds(self._cells.coords)) == region.size


class Trim(Patch):
    """Removes what lies outside a domain."""

    def __init__(self, domain: Region) -> None:
        super().__init__()
        self._domain = domain

    def reaches(self, square: Square, items: list[Item]) -> bool:
        return not all(self._domain.contains(item.box) for item in items)

    def hides(self, region: Region) -> bool:
        return not self._domain.meet(region).size


class Tidy(Patch):
    """Changes no value. It merges what can be merged, and cuts anew the dense tiles that the matrix outgrew."""

    def __init__(self, domain: Region, level: int) -> None:
        super().__init__()
        self._domain, self._level = domain, level

    def reaches(self, square: Square, items: list[Item]) -> bool:
        return len(items) > 1 or any(
            item.is_node or self.is_outgrown(item.box, item.dense_cells) for item in items
        )

    def is_outgrown(self, box: Region, dense_cells: int) -> bool:
        return 0 < dense_cells < square_of(box, self._level).area(self._domain.hi)
