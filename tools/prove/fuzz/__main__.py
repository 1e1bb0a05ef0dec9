"""Mutate sound stores and files, with checksums made good, and use them in every way.

A result or an `arraystore.Error` is acceptable. A crash, a sanitizer's report, a hang, a huge allocation or
any other exception is a fault. `make fuzz` runs this with AddressSanitizer and UBSan.
"""

import argparse
import sys

from arraystore.runtime.limits import default_threads
from tools.prove.fuzz.cases import ISAS, describe
from tools.prove.fuzz.running import SANITIZED, run, table


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.prove.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=240, help="how long to go on (240)")
    parser.add_argument("--seed", type=int, default=0, help="of the first case; the others follow it (0)")
    parser.add_argument("--cases", type=int, default=10**9, help="stop after this many")
    parser.add_argument(
        "--jobs", type=int, default=default_threads(), help="child processes (one for each core)"
    )
    options = parser.parse_args()
    outcomes = run(range(options.seed, options.seed + options.cases), options.seconds, options.jobs)
    faulty = [outcome for outcome in outcomes if outcome.faults]
    for outcome in faulty:
        start, isa = describe(outcome.seed)
        print(
            f"Fault in {start} ({outcome.part}, {isa}); repeat it with --seed {outcome.seed} --cases 1",
            file=sys.stderr,
        )
        print(*outcome.faults, sep="\n", file=sys.stderr)
    print(table(outcomes))
    print(
        f"\nInstruction sets: {', '.join(ISAS)}. Sanitizers: {'address, undefined' if SANITIZED else 'none'}."
    )
    return bool(faulty)


if __name__ == "__main__":
    sys.exit(main())
