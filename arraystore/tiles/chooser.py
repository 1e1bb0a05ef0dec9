"""Choosing each tile's encoding.

Plain and frame pages cost almost nothing to try. The others must beat them clearly, and one that loses is left
out for more and more of the following tiles, for as long as they look alike. So incompressible data is written
at the speed of a copy.
"""

from dataclasses import dataclass, replace

import numpy as np

from arraystore.model.lossy import Lossy
from arraystore.storage.codecs import choose_codec, share_left
from arraystore.tiles import lossy
from arraystore.tiles.columns import Planner
from arraystore.tiles.dense import bitplanes, frame, plain, scaled
from arraystore.tiles.goals import GOALS
from arraystore.tiles.numbers import as_numbers
from arraystore.tiles.registry import DENSE
from arraystore.tiles.tile import Encoded

_CLEARLY = 0.85
_FEW_EXCEPTIONS = 1.25  # times the size of the codes
_SMALL_BYTES = 4096  # too little to be worth a plan
_GLANCE_CELLS = 4096  # enough to meet repeats among the 65,536 values of a full dictionary
_LONGEST_REST = 63  # tiles
_WIDE = 256  # columns; planning for more costs as much as writing dozens of tiles

# Nanoseconds for each cell of a row, in a product and in a gather. The `prices` benchmark checks them.
_CELL_NS = {"frame": (0.85, 0.7), "scaled": (0.85, 4), "dictionary": (1.5, 1.3)}
_BYTE_NS = 0.16  # in a product on plain pages, which waits for memory


@dataclass
class _Rest:
    length: int = 0
    left: int = 0


class Chooser:
    """Encodes the tiles of one write. Threads may share it: what it remembers affects only size and speed."""

    def __init__(self, option: str) -> None:
        self._option = option
        self._goal = GOALS.get(option, GOALS["auto"])
        self._planner = Planner(self._goal)
        self._rests: dict[tuple, _Rest] = {}

    def encode(self, matrix: np.ndarray, *, lasting: bool = True) -> Encoded:
        """A tile that a forced encoding cannot shrink is stored plain. One that is not `lasting` gets no search."""
        if self._option == bitplanes.NAME:  # readers count on its planes, so it is never plain
            return bitplanes.encode(matrix)
        if self._option == "columns":
            found = self._planner.encode(matrix)
            return found[0] if found and found[0].nbytes < matrix.nbytes else plain.encode(matrix)
        if self._option in DENSE:
            return DENSE[self._option].encode(matrix) or plain.encode(matrix)
        best = frame.encode(matrix) or plain.encode(matrix)
        if not lasting:
            return best
        if best.header.encoding == plain.ID and _are_weights(matrix):
            return replace(best, fields=b"", is_noise=True)
        if len(best.data) <= _SMALL_BYTES or (best.header.encoding == plain.ID and _is_noise(matrix)):
            return best
        look = best.width, matrix.shape[1], _variety(matrix)
        row_bytes, cols = best.nbytes / len(matrix), matrix.shape[1]
        product, gather = _CELL_NS["frame"]
        product = _BYTE_NS * matrix.itemsize if best.header.encoding == plain.ID else product
        to_beat = self._goal.cost(
            (row_bytes + self._disk_cost(best)) * _CLEARLY, product * cols, gather * cols
        )
        winner = None
        tried = []
        for name in ("scaled", "columns", "dictionary"):
            rest = self._rests.setdefault((name, *look), _Rest())
            if rest.left > 0:
                rest.left -= 1
                continue
            tried.append((name, rest))
            found = self._try(name, matrix, to_beat)
            if found and (cost := found[1] + self._disk_cost(found[0])) < to_beat:
                winner, best, to_beat = name, found[0], cost
        for name, rest in tried:
            dear = name == "columns" and matrix.shape[1] > _WIDE
            longer = _LONGEST_REST if dear else min(4 * rest.length + 3, _LONGEST_REST)
            rest.left = rest.length = 0 if name == winner else longer
        return best

    def encode_rounded(
        self,
        matrix: np.ndarray,
        settings: Lossy,
        fill: bytes,
        place: lossy.Placement,
        *,
        one_page: bool = False,
    ) -> Encoded:
        """A tile of a lossy array. A lossless form competes if it is free to try, or the codes fit badly."""
        coded = lossy.encode(matrix, settings, fill, place, one_page=one_page)
        if coded is None:
            return self.encode(matrix)
        fits = len(coded.data) <= _FEW_EXCEPTIONS * coded.width * matrix.size
        other = frame.encode(matrix) if fits else self.encode(matrix)
        smaller = (
            other and other.nbytes < coded.nbytes and not (one_page and not fits and len(other.bounds) > 2)
        )
        return other if other and smaller else coded

    def _try(self, name: str, matrix: np.ndarray, to_beat: float) -> tuple[Encoded, float] | None:
        if name == "columns":
            return self._planner.encode(matrix, to_beat)
        if (room := to_beat - self._time_cost(name, matrix.shape[1])) <= 0:
            return None
        tile = scaled.encode(matrix, self._goal, room) if name == "scaled" else DENSE[name].encode(matrix)
        if tile is None:
            return None
        return (tile, cost) if (cost := self._cost(name, tile)) < to_beat else None

    def _disk_cost(self, tile: Encoded) -> float:
        if not self._goal.disk:
            return 0
        sample = [tile.page(tile.pages // 2)]
        codec = choose_codec("auto", sample, tile.width, tile.cuts())
        share = share_left(codec, sample) if codec else 1
        # The codec is applied to pages, not to what they share.
        return self._goal.disk * (len(tile.shared) + share * len(tile.data)) / tile.header.rows

    def _time_cost(self, name: str, cols: int) -> float:
        product, gather = _CELL_NS[name]
        return self._goal.cost(0, product * cols, gather * cols)

    def _cost(self, name: str, tile: Encoded) -> float:
        """Of one row."""
        return tile.nbytes / tile.header.rows + self._time_cost(name, tile.header.cols)


def _is_noise(matrix: np.ndarray) -> bool:
    """Whether a few rows show floats that hardly ever repeat or have few digits, which no encoding can shrink."""
    rows = max(_GLANCE_CELLS // matrix.shape[1], 8)
    if matrix.dtype not in (np.float32, np.float64) or len(matrix) < 4 * rows:
        return False
    cells = np.sort(matrix[:: len(matrix) // rows], axis=None)
    with np.errstate(invalid="ignore"):
        telling = np.count_nonzero(~(cells[1:] > cells[:-1]) | (cells[1:] == np.rint(cells[1:])))
    return bool(telling * 200 < len(cells)) and not (
        cells.itemsize == 8 and _are_short(cells[:: len(cells) // 64 | 1])
    )


def _are_weights(matrix: np.ndarray) -> bool:
    """The same for floats of 16 bits or fewer, which must repeat: they vary as noise does, down every column."""
    rows = max(_GLANCE_CELLS // matrix.shape[1], 8)
    if matrix.itemsize > 2 or matrix.dtype.kind in "biu" or len(matrix) < 2 * rows:
        return False
    bits = matrix.view(f"u{matrix.itemsize}")
    step = len(matrix) // rows
    cells, below = bits[:-1:step, :_GLANCE_CELLS], bits[1::step, :_GLANCE_CELLS]
    repeats = int(np.count_nonzero(cells == below) + np.count_nonzero(cells[1:] == cells[:-1]))
    if matrix.itemsize == 1:
        return repeats * 8 < cells.size
    seen = np.zeros(1 << 16, bool)
    seen[cells] = True
    return repeats * 100 < cells.size and int(np.count_nonzero(seen)) > 2 * 256  # beyond any code of one byte


@np.errstate(all="ignore")
def _are_short(cells: np.ndarray) -> bool:
    """Whether many of these doubles have nine digits at most, or came from float32."""
    tens = 10 ** np.clip(8 - np.floor(np.log10(np.abs(cells))), 0, 18)
    return bool(((np.rint(cells * tens) / tens == cells) | (cells.astype(np.float32) == cells)).mean() > 0.2)


def _variety(matrix: np.ndarray) -> int:
    """Roughly how many distinct values a glance finds."""
    cells = matrix.reshape(-1)[:: max(matrix.size // 251, 1) | 1]
    bits = as_numbers(cells) if matrix.itemsize <= 8 else cells
    return len(np.unique(bits)).bit_length() // 3
