"""One call's memory, threads and progress."""

from dataclasses import dataclass, replace

from arraystore.runtime import budget
from arraystore.runtime.arguments import check_progress
from arraystore.runtime.progress import Advance, Progress, counting


@dataclass(frozen=True, slots=True)
class Job:
    """Made once, where a public call begins, and handed down. Its figures change the reads and never a result.

    A job is cancelled by an exception, from Ctrl-C or from `progress`. No task outlives it.
    """

    memory: int
    threads: int
    progress: Progress | None = None

    @staticmethod
    def begin(progress: Progress | None = None) -> "Job":
        check_progress(progress)
        return Job(budget.memory_limit(), budget.thread_limit(), progress)

    def counter(self, total: int) -> Advance:
        return counting(self.progress, total)

    def quiet(self) -> "Job":
        """The same job, for a step that reports no progress."""
        return replace(self, progress=None)

    def step(self, index: int, count: int) -> "Job":
        """The same job, for one of `count` equal steps that report to one total."""
        if (told := self.progress) is None:
            return self
        return replace(self, progress=lambda done, total: told((index * total + done) // count, total))
