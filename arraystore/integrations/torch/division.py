"""Which share of each epoch a dataset yields: its own rank's, or the one that Accelerate needs."""

from dataclasses import dataclass

from arraystore.loader import Loader
from arraystore.loader.accelerate import Prepared
from arraystore.loader.arguments import LoaderOptions
from arraystore.runtime import ranks
from arraystore.runtime.errors import InvalidError

_UNPREPARED = "leave this DataLoader out of prepare(), as the dataset divides itself among the ranks"


@dataclass(frozen=True, slots=True)
class Division:
    """The place that a dataset was made for."""

    rank: int
    world_size: int
    given: bool  # by the user, at least in part
    early: bool  # it is taken from a process group that had not begun

    @staticmethod
    def of(options: LoaderOptions) -> "Division":
        placed = options.keys() >= {"rank", "world_size"} or options.get("world_size") == 1
        group = {} if placed else _group()
        rank, world_size = (
            options.get("rank", group.get("rank", 0)),
            options.get("world_size", group.get("world_size", 1)),
        )
        given = bool(options.keys() & {"rank", "world_size"})
        return Division(rank, world_size, given, not (placed or group))

    def under(self, prepared: Prepared | None) -> tuple[int, int]:
        """The rank and the world size to yield for. Accelerate divides the whole stream, unless it `picks`."""
        if prepared is None or (prepared.ranks == 1 and self.given):
            return self.rank, self.world_size
        return (prepared.rank, prepared.ranks) if prepared.picks else (0, 1)

    def check(self, prepared: Prepared | None, loader: Loader) -> None:
        """Refuse a pass that would repeat or miss rows."""
        if prepared is None:
            if self.early and _group().get("world_size", 1) > 1:
                raise InvalidError(
                    "this dataset was made before torch.distributed began, so every rank would get the same "
                    "rows; make it after init_process_group, or give rank and world_size"
                )
        elif prepared.ranks > 1 and (problem := self._problem(prepared, loader)):
            raise InvalidError(f"under Accelerate's prepare(), with {prepared.ranks} ranks, {problem}")

    def _problem(self, prepared: Prepared, loader: Loader) -> str | None:
        sampling = loader._sampling
        if self.given and self.world_size not in (1, prepared.ranks):
            return f"world_size={self.world_size} would divide the rows twice; omit it, or {_UNPREPARED}"
        if prepared.stateful:
            return f"use_stateful_dataloader resumes wrongly; use torchdata's loader, and {_UNPREPARED}"
        if not prepared.batched:
            return "dispatch_batches=False cannot take a DataLoader with batch_size=None; omit that argument"
        if prepared.splits and sampling.batch_size % prepared.ranks:
            return f"split_batches would drop rows of every batch; make batch_size a multiple of {prepared.ranks}"
        short = sampling.samples % sampling.batch_size and not sampling.drop_last
        if prepared.dispatches and sampling.echo > 1 and short:
            return "the short batch that echo repeats would lose rows; give drop_last=True or dispatch_batches=False"
        if sampling.uneven != "pad" and not prepared.picks:
            return f"`uneven` cannot apply; omit it and use gather_for_metrics, or {_UNPREPARED}"
        if sampling.shuffle and not (prepared.dispatches or loader._seeded):
            return "all must agree on a random order, so give them the same seed"
        return None


def _group() -> dict[str, int]:
    group = ranks.distributed()
    return {"rank": group.get_rank(), "world_size": group.get_world_size()} if group else {}
