"""One case for each seed, run in a child process that reports on its standard output."""

import faulthandler
import json
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from random import Random

import _arraystore_kernels as kernels
import numpy as np

import arraystore
from tools.prove.fuzz import files, stores, uses
from tools.prove.fuzz.mutation import mutate_store

ISAS = ["portable", "avx2", "avx512"][: kernels.best_isa() + 1]
CPU_SECONDS = 20  # for one case; a sound one takes a small fraction of a second
WALL_SECONDS = 120  # ends a deadlock
ADDRESS_SPACE = 3 << 30
STARTS = [*stores.RECIPES, *files.NAMES]


@dataclass
class Outcome:
    seed: int
    part: str = "?"
    refused: bool = False
    faults: list[str] = field(default_factory=list)

    def attempt(self, steps: Iterable[uses.Use]) -> None:
        for name, step in steps:
            try:
                uses.consume(step())
            except (
                arraystore.CorruptionError,
                arraystore.InvalidError,
                arraystore.UnsupportedError,
            ) as error:
                # On a store, the last two also answer sound requests, such as a fit to values with NaN.
                self.refused |= name in ("open", "import") or isinstance(error, arraystore.CorruptionError)
            except arraystore.Error:
                self.refused |= name in ("open", "import")
            except Exception:
                self.faults.append(f"{name}: {traceback.format_exc(-8)}")


def describe(seed: int) -> tuple[str, str]:
    """What a seed starts from, and its instruction set."""
    return STARTS[seed % len(STARTS)], ISAS[seed // len(STARTS) % len(ISAS)]


def _sound(name: str, folder: Path) -> Path:
    """Built on first use. Children share the folder, so it appears by a rename."""
    if not (folder / name).exists():
        draft = Path(tempfile.mkdtemp(dir=folder))
        (stores.build if name in stores.RECIPES else files.build)(name, draft / name)
        try:
            draft.rename(folder / name)
        except OSError:
            shutil.rmtree(draft)  # another child was first
    return folder / name / name


def run_case(seed: int, folder: Path, scratch: Path) -> Outcome:
    (name, isa), rng, outcome = describe(seed), Random(seed), Outcome(seed)
    kernels.use_isa(ISAS.index(isa))
    sound, path = _sound(name, folder), scratch / name
    (shutil.copytree if sound.is_dir() else shutil.copy)(sound, path)
    arraystore.clear_cache()
    if name in stores.RECIPES:
        outcome.part = mutate_store(rng, path)
        outcome.attempt(_store_steps(path, outcome.part, np.random.default_rng(seed)))
    else:
        files.mutate_file(rng, path)
        outcome.part = f"{path.suffix} file"
        outcome.attempt([("import", lambda: _imported(path))])
    return outcome


def _imported(path: Path) -> None:
    with arraystore.import_file(path, path.parent / "imported.arr") as imported:
        imported.verify()


def _store_steps(path: Path, part: str, rng: np.random.Generator) -> Iterable[uses.Use]:
    if part in ("write record", "version file", "reference", "log record"):
        number = int((path / "versions/HEAD").read_text())
        yield (
            "commit beside",
            lambda: uses.commit_beside(shutil.copytree(path, path.parent / "beside"), number),
        )
    opened: list[arraystore.Array] = []
    yield "open", lambda: opened.append(arraystore.open(path, "r+"))
    for x in opened:
        with x:
            yield from uses.reads(x, rng)
            yield from uses.writes(x, rng, path.parent)


def serve(folder: Path, seeds: range, deadline: float, capped: bool) -> None:
    """Print each seed before its case, so that the parent knows which one a death belongs to."""
    if capped:
        resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
        faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    warnings.simplefilter("ignore")  # wrong values overflow
    arraystore.configure(memory="256MB", threads=1)
    for seed in seeds:
        if time.time() > deadline:
            return
        print(seed, flush=True)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        faulthandler.dump_traceback_later(WALL_SECONDS, exit=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            print(json.dumps(asdict(run_case(seed, folder, Path(scratch)))), flush=True)


if __name__ == "__main__":
    _folder, _seeds, _deadline, _capped = json.loads(sys.argv[1])
    serve(Path(_folder), range(*_seeds), _deadline, _capped)
