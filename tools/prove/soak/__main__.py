"""Run writers, appenders, readers, loaders, compaction and vacuum at once, in four processes with several threads.

Two of the processes are killed and restarted over and over. The store is checked against a log of acknowledged
commits, and the other two must not grow in memory, threads or descriptors. It reads /proc, so it needs Linux.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from arraystore import Error
from tools.prove.soak import audit, model, processes


def soak(folder: Path, seconds: float, seed: int) -> tuple[str, list[str]]:
    """A summary in Markdown, and what went wrong."""
    path = folder / "soak.arr"
    model.create(path)
    run = processes.run(folder, seconds, seed)
    failures = list(run.failures)
    judged = seconds >= audit.SETTLED and not failures
    trends = audit.trends(run) if judged else []
    failures += [f"{each.name} grew from {each.early:.1f} to {each.late:.1f}" for each in trends if each.grew]
    failures += [f"{name} had stalled" for name in (audit.stalled(run) if judged else [])]
    try:
        audit.check_log(run.actors)
        audit.check_leftovers(path)
    except (model.BrokenError, Error) as error:
        failures.append(str(error))
    return audit.summary(run, trends), failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.prove.soak", description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=600, help=f"growth is judged from {audit.SETTLED} up"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where the store is made; by default the temporary folder")
    options = parser.parse_args()
    if sys.platform != "linux" or not options.seconds > 0:
        parser.error("it needs Linux, and a positive number of seconds")

    with tempfile.TemporaryDirectory(prefix="arraystore-soak-", dir=options.folder) as folder:
        summary, failures = soak(Path(folder), options.seconds, options.seed)
    print(summary)
    for failure in failures:
        print(failure, file=sys.stderr)
    print("\nFailed." if failures else "\nNothing was lost or torn.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
