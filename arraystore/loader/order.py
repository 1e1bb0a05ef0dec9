"""Random orders. Users rely on them across releases: change no constant and no formula here."""

from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np

from arraystore.tiles.splitmix import fractions, splitmix

LANES = 192  # blocks in a window. Two rows of a batch of 16 then share a block about 0.6 times
_MOST_RUN = 32


def index_dtype(rows: int) -> np.dtype:
    return np.dtype(np.uint32 if rows <= 1 << 32 else np.uint64)


def _state(seed: int, key: tuple[int, ...]) -> np.ndarray:
    return np.random.SeedSequence(seed, spawn_key=key).generate_state(4, np.uint64)


def permutation(seed: int, epoch: int, rows: int, stream: tuple[int, ...] = ()) -> np.ndarray:
    """A uniform permutation. NumPy keeps SeedSequence stable between releases, but not its own shuffles."""
    order = np.empty(rows, index_dtype(rows))
    fill = kernels.permutation32 if order.itemsize == 4 else kernels.permutation64
    fill(_state(seed, (epoch, *stream)), order)
    return order


def generator(seed: int, epoch: int, *place: int) -> np.random.Generator:
    """For a transform. Its key is longer than any of an order's, so it shares no stream with them."""
    return np.random.Generator(
        np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(epoch, 0, 0, 0, *place)))
    )


class Draws:
    """Independent weighted draws, any of which is computed without those before it."""

    def __init__(self, seed: int, epoch: int, cumulative: np.ndarray) -> None:
        self._key, self._cumulative = _state(seed, (epoch,))[0], cumulative

    def take(self, positions: np.ndarray) -> np.ndarray:
        draws = fractions(splitmix(positions.astype(np.uint64), self._key))
        return self._cumulative.searchsorted(draws, "right")


@dataclass(frozen=True, slots=True)
class BlockGrid:
    """Blocks of `length` rows, which start anew every `period` rows, as pages do in every tile."""

    length: int
    period: int

    def count(self, rows: int) -> int:
        periods, rest = divmod(rows, self.period)
        return periods * -(-self.period // self.length) + -(-rest // self.length)

    def starts(self, rows: int) -> np.ndarray:
        periods, within = np.divmod(np.arange(self.count(rows)), -(-self.period // self.length))
        return periods * self.period + within * self.length


class BlockOrder:
    """Whole blocks in a random order, in which any LANES neighbours come from all over the array.

    Short runs of blocks are permuted, the result is cut into lanes, and the lanes take turns. So a page that
    two blocks share is wanted by consecutive windows, and is still in the pool for the second.
    """

    def __init__(self, seed: int, epoch: int, starts: np.ndarray, total: int) -> None:
        self.blocks = count = len(starts)
        run = min(max(count // (2 * LANES), 1), _MOST_RUN)
        runs = permutation(seed, epoch, -(-count // run)).astype(np.int64)
        order = (runs[:, None] * run + np.arange(run)).ravel()
        order = np.roll(order[order < count], int(runs[0]))  # or else lanes might always begin with a run
        turns, longer = divmod(count, LANES)
        turn, lane = np.divmod(np.arange(count), LANES)
        order = order[lane * turns + np.minimum(lane, longer) + turn]
        ends = np.append(starts[1:], total)[order]
        self._ends = (ends - starts[order]).cumsum()
        self._shifts = ends - self._ends

    def take(self, positions: np.ndarray) -> np.ndarray:
        return positions + self._shifts[self._ends.searchsorted(positions, "right")]
