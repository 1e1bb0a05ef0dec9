"""What Hugging Face Accelerate is doing with the caller. Nothing here imports it.

`Accelerator.prepare` divides a dataset among the ranks itself, and does not tell the dataset. One that also
divided itself would give each rank a share of a share.
"""

import sys
from dataclasses import dataclass

from arraystore.runtime.callers import callers

_MODULE = "accelerate.data_loader"


@dataclass(frozen=True, slots=True)
class Prepared:
    """A DataLoader that `prepare` has returned."""

    rank: int
    ranks: int
    dispatches: bool = False  # rank 0 reads every batch and sends the others their parts
    splits: bool = False  # it cuts one batch into those parts, rather than joining one for each rank
    picks: bool = False  # each rank reads the caller's stream directly, and keeps one item in `ranks`
    batched: bool = True  # its batch_size is not None
    stateful: bool = False

    @property
    def stride(self) -> int:
        """The caller's batches that one step of the training loop takes."""
        return self.ranks if self.dispatches and not self.splits else 1


def prepared(caller: object) -> Prepared | None:
    """The prepared DataLoader that is iterating over `caller`, or asking its length, through any wrappers."""
    # The outermost knows the most. `isinstance` would be misled, as these classes pose as the one they wrap.
    for owner in reversed([frame.f_locals.get("self") for frame in callers(_MODULE)]):
        kind = type(owner).__name__
        if kind not in ("DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard"):
            continue
        fields = vars(owner)
        stateful = fields.get("use_stateful_dataloader", False)
        if kind == "DataLoaderDispatcher":
            return Prepared(0, _processes(), True, fields.get("split_batches", False), stateful=stateful)
        shard = fields["base_dataloader"].dataset if kind == "DataLoaderShard" else owner
        if (inner := sharded(shard)) is shard:
            return Prepared(0, 1, stateful=stateful)
        return Prepared(
            shard.process_index,
            shard.num_processes,
            picks=inner is caller,
            batched=shard.batch_size is not None,
            stateful=stateful,
        )
    return None


def sharded(dataset: object) -> object:
    """The dataset inside Accelerate's wrapper, or `dataset` if it is not one."""
    return vars(dataset)["dataset"] if type(dataset).__name__ == "IterableDatasetShard" else dataset


def beginning_pass() -> bool:
    """Whether a prepared DataLoader is being iterated over, rather than passing on a call of the user's."""
    return any(frame.f_code.co_name == "__iter__" for frame in callers(_MODULE))


def preparing_for_ranks() -> bool:
    """Whether the caller is being given to `Accelerator.prepare` in a job of several processes."""
    inside = any(frame.f_code.co_name == "prepare" for frame in callers("accelerate.accelerator"))
    return inside and _processes() > 1


def _processes() -> int:
    return sys.modules["accelerate.state"].PartialState().num_processes
