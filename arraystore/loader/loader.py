"""The loader that users see: its arguments, its epochs and its place in them.

Invariants:
1. `_epoch` and `_start` say where the next pass begins. Only a restored state makes `_start` positive.
2. `_latest` counts the batches that the newest pass has handed over, never those fetched ahead. It is the
   saved position while `_running`, that is until another is set, unless that pass has ended.
3. A pass moves `_epoch` on as it begins or, among several ranks, when `_agreement` says so.
"""

import copy
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from arraystore.loader import accelerate
from arraystore.loader import state as states
from arraystore.loader.agreement import Agreement
from arraystore.loader.arguments import (
    BatchDTypes,
    Lengths,
    Shuffle,
    Transform,
    Uneven,
    batch_dtypes,
    choice,
    cumulative_weights,
    integer,
    ragged_ones,
    row_numbers,
    takes_rng,
    windowed,
)
from arraystore.loader.epoch import Rest, Sampling, rest_after
from arraystore.loader.order import BlockGrid
from arraystore.loader.passes import Pass, tracked
from arraystore.loader.sources import block_grid, source_of
from arraystore.loader.spans import Feed, batches
from arraystore.model.values import Shaped
from arraystore.runtime.errors import InvalidError, UnsupportedError

_SHUFFLES: tuple[Shuffle, ...] = True, False, "block"
_MOST = 1 << 62  # any greater count means the same, and would overflow


@dataclass(frozen=True, slots=True)
class LoaderStats:
    """Figures for a loader's newest pass, finished or not."""

    batches: int
    wait_seconds: float  # that the consumer spent waiting for them
    elapsed_seconds: float  # from asking for the first to the latest return from the loader

    @property
    def wait_fraction(self) -> float:
        """The share of the pass that the consumer spent waiting."""
        return self.wait_seconds / self.elapsed_seconds if self.elapsed_seconds else 0.0


class Loader:
    """Mini-batches of rows, fetched on background threads. Each pass over it is a new epoch.

    One array yields arrays, and several yield tuples. Batches are writable, and neighbouring ones
    are slices of one allocation: copy a batch if you keep only a few.

    Parameters
    ----------
    *arrays
        Stored, NumPy or SciPy arrays, or expressions, of one length. Sparse ones give SciPy batches. The loader
        stays on the versions they have now. An expression's aggregates and masks are computed once, here.
    batch_size
        Rows in a batch.
    shuffle
        True is an exact uniform permutation, which takes 4 bytes a row from the budget. "block" mixes
        the rows of 192 random blocks at a time, and so reads each page about once an epoch.
    seed
        With the other arguments and the epoch, it fixes the order on any machine and release.
        By default one is drawn, and can be read from `seed`.
    prefetch
        Fetch at least this many batches ahead, where the budget allows. 0 uses no background threads.
    drop_last
        Leave out a last batch that is short.
    indices
        Use only these rows: row numbers, which may repeat, or a boolean mask.
    weights
        One for each row, or for each of `indices`, told apart by their number. An epoch is then as many
        draws, with replacement, as it would have had rows.
    row_weights, index_weights
        In place of `weights`, to say which is meant. One is needed if there are as many indices as rows.
    transform
        Called with one argument for each array, on several threads. Its result is yielded as the batch.
        If it has a parameter `rng`, that gets a NumPy generator, fixed by the seed, epoch, rank and batch.
    dtype
        Convert the first array's batches, before `transform`. A tuple has a dtype or None for each array.
    echo
        Deliver every row this many times for each read, reshuffled among its neighbouring batches.
    rank, world_size
        Yield only this process's share of each epoch. Every rank needs the same seed. Among ranks, a pass
        that takes only one batch is a peek, and the next pass is the same epoch.
    uneven
        If the ranks cannot have equal shares: "pad" repeats a few rows, "drop" leaves a few out, and
        "exact" yields each row once, so some ranks may get one batch more.
    block_rows
        Rows in a block, for shuffle="block". The default is about a page of the widest stored array.
    window
        A sample is then so many consecutive rows or, given a tuple, a patch with those lengths on the first axes.
        Samples are numbered in C order, which is what `indices` and `weights` refer to. One that would stick out
        is left out.
    stride
        The step from one window to the next, on each axis. By default it is the window, so that none overlap.
    pad
        A ragged array's batch is then `(padded, lengths)`, with this value after the end of each shorter sequence.
    group_by_length
        Sort about 32 batches at a time by the lengths in the first ragged array, so that little is padding.
    """

    def __init__(
        self,
        *arrays: Shaped,
        batch_size: int,
        shuffle: Shuffle = False,
        seed: int | None = None,
        prefetch: int = 4,
        drop_last: bool = False,
        indices: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        row_weights: ArrayLike | None = None,
        index_weights: ArrayLike | None = None,
        transform: Transform | None = None,
        dtype: BatchDTypes = None,
        echo: int = 1,
        rank: int = 0,
        world_size: int = 1,
        uneven: Uneven = "pad",
        block_rows: int | None = None,
        window: Lengths | None = None,
        stride: Lengths | None = None,
        pad: object = None,
        group_by_length: bool = False,
    ) -> None:
        if not arrays:
            raise InvalidError("Loader needs at least one array")
        sources = windowed([source_of(array) for array in arrays], window, stride)
        lengths = [source.shape[0] for source in sources]
        if len(set(lengths)) > 1:
            raise InvalidError(f"the arrays must have the same number of rows, but they have {lengths}")
        if transform is not None and not callable(transform):
            raise UnsupportedError(f"transform must be a function, not {type(transform).__name__}")
        prefetch = min(integer("prefetch", prefetch, 0), _MOST)
        dtypes, grouped = (
            batch_dtypes(dtype, sources),
            choice("group_by_length", group_by_length, (True, False)),
        )
        ragged = ragged_ones(sources, dtypes, pad, grouped)
        self._feed = Feed(sources, dtypes, transform, prefetch, takes_rng(transform, len(sources)), pad)

        shuffle, grid = choice("shuffle", shuffle, _SHUFFLES), None
        indices = None if indices is None else row_numbers(indices, lengths[0])
        keywords = {"weights": weights, "row_weights": row_weights, "index_weights": index_weights}
        weighted = {name: value for name, value in keywords.items() if value is not None}
        if shuffle == "block":
            if weighted:
                raise InvalidError('weights draw single rows, so they cannot go with shuffle="block"')
            if indices is not None:
                indices.sort()
            length = None if block_rows is None else min(integer("block_rows", block_rows, 1), _MOST)
            grid = block_grid(sources) if length is None else BlockGrid(length, length)
        elif block_rows is not None:
            raise InvalidError('block_rows is only for shuffle="block"')
        cumulative = cumulative_weights(weighted, lengths[0], indices) if weighted else None
        shuffle = True if weighted else shuffle
        if integer("rank", rank, 0) >= integer("world_size", world_size, 1):
            raise InvalidError(f"rank must be below world_size, which is {world_size}, not {rank}")
        if shuffle and seed is None and world_size > 1:
            raise InvalidError("ranks must agree on a random order, so give them all the same seed")

        self._seeded = seed is not None
        self._sampling = Sampling(
            rows=lengths[0],
            batch_size=integer("batch_size", batch_size, 1),
            shuffle=shuffle,
            seed=integer("seed", np.random.SeedSequence().entropy if seed is None else seed, 0),
            drop_last=choice("drop_last", drop_last, (True, False)),
            indices=indices,
            cumulative=cumulative,
            echo=integer("echo", echo, 1),
            rank=int(rank),
            world_size=int(world_size),
            uneven=choice("uneven", uneven, ("pad", "drop", "exact")),
            grid=grid,
            lengths=ragged[0].lengths if grouped else None,
        )
        self._epoch = self._start = 0
        self._insists = False  # `set_epoch` chose `_epoch`, so it is not skipped even if nothing is left
        self._latest, self._running = Pass(), False
        self._agreement = Agreement()
        self._rest: tuple[int, Rest] | None = None  # an epoch that began among another number of ranks
        self._description: dict[str, Any] | None = None

    @property
    def seed(self) -> int:
        """The seed given, drawn or restored."""
        return self._sampling.seed

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._next_pass()[0]

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass the given epoch. The first is 0. A restored place in that same epoch is kept."""
        epoch = integer("epoch", epoch, 0)
        self._rest = self._rest if epoch == self._epoch else None
        self._seek(epoch, self._start if epoch == self._epoch else 0)
        self._insists = True
        self._agreement.reset()

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON: the place after the last batch handed over, the arrays' contents, and the order."""
        return self._state(*self._position())

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Make the next pass go on from a saved place. A loader made without a seed takes the saved one.

        With another `world_size`, and then any `batch_size`, the ranks divide the rows that the epoch had left.

        Raises
        ------
        InvalidError
            If an array's values or shape have changed, or the order is another. The loader is then unchanged.
        """
        seed, epoch, batch, legs = states.checked(state, self._described())
        sampling = replace(self._sampling, seed=seed)
        if (
            self._seeded
            and seed != self.seed
            and (sampling.shuffle or sampling.echo > 1 or self._feed.takes_rng)
        ):
            raise InvalidError(f"the state was saved with seed={seed}, not {self.seed}")
        rest = rest_after(sampling, epoch, legs)
        if batch > (most := replace(sampling, rank=0, rest=rest).batches):
            raise InvalidError(f"the state is at batch {batch:,}, but an epoch has {most:,}")
        if legs and not (rest and most):  # the earlier ranks left no batch of this epoch
            batch, rest = replace(sampling, rank=0).batches, None
        self._sampling, self._rest = sampling, (epoch, rest) if rest else None
        self._seek(epoch, batch)
        self._agreement.reset()

    def stats(self) -> LoaderStats:
        """How long the consumer has waited in the newest pass."""
        latest = self._latest.current()
        return LoaderStats(latest.batches, latest.waited, latest.elapsed)

    def __len__(self) -> int:
        """The number of batches in a whole epoch of this rank."""
        return self._sampling.batches

    def __iter__(self) -> Iterator[Any]:
        epoch, start = self._next_pass()
        sampling, observe = self._sampling_of(epoch), None
        if sampling.world_size > 1 and (prepared := accelerate.prepared(self)) and prepared.ranks > 1:
            raise InvalidError(
                "Accelerate divides this loader's share among the ranks again, so rows would be missed; "
                "omit rank and world_size, or use arraystore.torch.IterableDataset"
            )
        progress = (self._latest if self._running else Pass()).followed_by(epoch, start)
        if sampling.world_size > 1:
            observe = self._agreement.follow(progress, sampling, partial(self._advance, epoch))
        else:
            self._advance(epoch)
        self._latest, self._running = progress, True
        return tracked(self._batches(epoch, start), progress, observe)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `Accelerator.prepare` returns untouched whatever fails its isinstance checks, which ask for this.
        if accelerate.preparing_for_ranks() and self._sampling.world_size == 1:
            raise InvalidError(
                "Accelerate cannot prepare a Loader, so every rank would get the same rows; give it rank and "
                "world_size, or prepare a DataLoader of an arraystore.torch.IterableDataset"
            )
        return type(self)

    def __repr__(self) -> str:
        return (
            f"<Loader of {len(self):,} batches of {self._sampling.batch_size:,} rows, "
            f"shuffle={self._sampling.shuffle!r}, next epoch {self.epoch}>"
        )

    def _batches(self, epoch: int, start: int = 0, step: int = 1) -> Generator[object, None, None]:
        """Batches start, start + step, ... of this rank's epoch. It changes no state."""
        sampling = self._sampling_of(epoch)
        return batches(self._feed, sampling, epoch, range(start, sampling.batches, step))

    def _sampling_of(self, epoch: int) -> Sampling:
        return (
            replace(self._sampling, rest=self._rest[1])
            if self._rest and self._rest[0] == epoch
            else self._sampling
        )

    def _position(self) -> tuple[int, int]:
        """The epoch and the next batch, which is `len(self)` between the last batch and the end of its loop."""
        latest = self._latest.current()
        if self._running and not latest.ended:
            return latest.epoch, latest.start + latest.batches
        return self._epoch, self._start

    def _state(self, epoch: int, batch: int) -> dict[str, Any]:
        # The seed is text, because many JSON readers round long numbers.
        state = {**copy.deepcopy(self._described()), "seed": str(self.seed), "epoch": epoch, "batch": batch}
        return states.with_legs(state, rest.legs if (rest := self._sampling_of(epoch).rest) else ())

    def _adopt(self, rank: int, world_size: int, seed: int) -> None:
        """Take the share and the seed that a dataset's pass has. Passes under way keep theirs."""
        self._sampling = replace(self._sampling, rank=rank, world_size=world_size, seed=seed)
        if self._description:
            self._description["order"]["world_size"] = world_size

    def _advance(self, finished: int) -> None:
        self._epoch, self._start, self._insists = finished + 1, 0, False

    def _seek(self, epoch: int, batch: int) -> None:
        self._epoch, self._start, self._insists = epoch, batch, False
        self._running = False

    def _next_pass(self) -> tuple[int, int]:
        # Rank 0 has the most batches, and all ranks must move on together.
        spent = self._start and self._start >= replace(self._sampling_of(self._epoch), rank=0).batches
        return (self._epoch + 1, 0) if spent and not self._insists else (self._epoch, self._start)

    def _described(self) -> dict[str, Any]:
        if self._description is None:
            self._description = states.describe(self._sampling, self._feed.sources)
        return self._description
