"""Running trials in child processes, so that a crash or a hang is a failure like any other."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

import numpy as np

from tools.prove.damage import harms
from tools.prove.damage.specimens import BLOCK_KINDS, FILE_KINDS, RECIPES, Specimen, build
from tools.prove.damage.trials import Outcome, run_trial

Trial = tuple[int, int]  # a recipe's position, and the trial's number on its store
Judge = Callable[[Specimen, harms.Harm, Random], Outcome]


def plan(count: int, recipes: int) -> list[Trial]:
    shares = np.cumsum([0, *(recipe.share for recipe in RECIPES[:recipes])])
    counts = np.diff(np.round(shares * count / shares[-1]).astype(int))
    return [(recipe, number) for recipe, some in enumerate(counts) for number in range(some)]


def run(
    trials: list[Trial],
    seed: int,
    jobs: int,
    folder: str | None,
    limit: float = 120,
    judge: Judge = run_trial,
) -> list[Outcome]:
    """`limit` is the seconds after which a trial counts as hung."""

    def share(job: int) -> list[Outcome]:
        return list(_watch(trials[job::jobs], seed, folder, limit, judge))

    with ThreadPoolExecutor(jobs) as pool:
        return [outcome for outcomes in pool.map(share, range(jobs)) for outcome in outcomes]


def _watch(
    trials: list[Trial], seed: int, folder: str | None, limit: float, judge: Judge
) -> Iterator[Outcome]:
    context, done = multiprocessing.get_context("spawn"), 0
    while done < len(trials):
        ours, theirs = context.Pipe(duplex=False)
        with ours, tempfile.TemporaryDirectory(prefix="arraystore-damage-", dir=folder) as scratch:
            child = context.Process(target=_work, args=(trials[done:], seed, Path(scratch), theirs, judge))
            child.start()
            theirs.close()
            try:
                while done < len(trials):
                    kind, description = ours.recv()  # nothing is damaged yet
                    outcome, alive = _await(ours, kind, limit)
                    if outcome.failure:
                        recipe, number = trials[done]
                        where = f"{RECIPES[recipe]}, trial {number}, {description}"
                        outcome = replace(outcome, failure=f"{where}: {outcome.failure}")
                    yield outcome
                    done += 1
                    if not alive:
                        break
                else:
                    child.join(limit)
            finally:
                child.kill()
                child.join()


def _await(pipe: Connection, kind: str, limit: float) -> tuple[Outcome, bool]:
    """The outcome of the trial under way, and whether the child can go on."""
    try:
        if pipe.poll(limit):
            return pipe.recv(), True
        return Outcome(kind, failure=f"no answer in {limit:g} seconds"), False
    except EOFError:
        return Outcome(kind, failure="the process died"), False


def _work(trials: list[Trial], seed: int, folder: Path, pipe: Connection, judge: Judge) -> None:
    specimens: dict[int, Specimen] = {}
    for recipe, number in trials:
        if recipe not in specimens:
            path = folder.resolve() / f"{recipe}.arr"
            specimens = {recipe: build(RECIPES[recipe], path, np.random.default_rng([seed, recipe]))}
        rng = Random(f"{seed} {recipe} {number}")
        harm = harms.choose(specimens[recipe], rng)
        pipe.send((harm.kind, harm.description))
        pipe.send(judge(specimens[recipe], harm, rng))


def table(outcomes: list[Outcome]) -> str:
    def row(name: str, some: list[Outcome]) -> str:
        sound = [each for each in some if not each.failure]
        counts = (
            len(some),
            sum(each.read_raised for each in sound),
            sum(each.verify_raised and not each.read_raised for each in sound),
            sum(not each.verify_raised for each in sound),
            len(some) - len(sound),
            sum(each.mended for each in sound),
        )
        return f"| {name} | {' | '.join(f'{count:,}' for count in counts)} |"

    lines = [
        "| Damaged | Trials | A read raised | Only `verify` raised | Harmless | Failed | Advice followed |"
    ]
    lines.append("|---" + "|--:" * 6 + "|")
    for kind in (*FILE_KINDS, *BLOCK_KINDS):
        lines.append(row(kind, [each for each in outcomes if each.kind == kind]))
    return "\n".join([*lines, row("all", outcomes)])
