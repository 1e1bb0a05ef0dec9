"""Flip bits in stores, and cut, extend, delete and swap their blocks and files.

Each read must then give the right data or a CorruptionError that names a damaged file, and verify must fail
whenever a read does. On a tenth of the damaged stores, the advice in its message is run and checked.
"""

import argparse
import os
import sys
import time

from tools.prove.damage import campaign
from tools.prove.damage.specimens import RECIPES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.prove.damage", description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    parser.add_argument("--folder", default=memory, help="where the stores are made")
    options = parser.parse_args()
    if min(options.trials, options.jobs) < 1 or options.seed < 0:
        parser.error("--trials and --jobs must be positive, and --seed not negative")

    started = time.monotonic()
    outcomes = campaign.run(
        campaign.plan(options.trials, len(RECIPES)), options.seed, options.jobs, options.folder
    )
    failures = [each.failure for each in outcomes if each.failure]
    for failure in failures[:20]:
        print(failure, file=sys.stderr)
    print(campaign.table(outcomes))
    print(f"\n{len(RECIPES)} stores, seed {options.seed}, {time.monotonic() - started:.0f} s.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
