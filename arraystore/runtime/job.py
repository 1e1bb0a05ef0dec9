"""One call's memory, threads, progress and runner."""

from typing import NamedTuple

from arraystore.runtime import budget
from arraystore.runtime.arguments import check_progress
from arraystore.runtime.cluster import Cluster
from arraystore.runtime.progress import Advance, Progress, counting


class Job(NamedTuple):
    """Made once, where a public call begins, and handed down. Its figures change the reads and never a result.

    A job is cancelled by an exception, from Ctrl-C or from `progress`. No task outlives it.
    """

    memory: int
    threads: int
    progress: Progress | None = None
    cluster: Cluster | None = None  # runs every scan. Otherwise a source's own does, or else this process

    @staticmethod
    def begin(progress: Progress | None = None, cluster: Cluster | None = None) -> "Job":
        check_progress(progress)
        return Job(budget.memory_limit(), budget.thread_limit(), progress, cluster)

    def counter(self, total: int) -> Advance:
        return counting(self.progress, total)

    def quiet(self) -> "Job":
        """The same job, for a step that reports no progress."""
        return self._replace(progress=None)

    def step(self, index: int, count: int) -> "Job":
        """The same job, for one of `count` equal steps that report to one total."""
        if (told := self.progress) is None or count == 1:
            return self
        return self._replace(progress=lambda done, total: told((index * total + done) // count, total))

    def counted_in(self, units: int) -> "Job":
        """The same job, whose progress is told as a share of `units`."""
        if (told := self.progress) is None:
            return self
        return self._replace(
            progress=lambda done, total: told(units * done // total if total else units, units)
        )
