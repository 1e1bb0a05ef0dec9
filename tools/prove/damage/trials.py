"""One trial: harm a store, read it in several ways, and judge what comes back against the model."""

import datetime
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import numpy as np

import arraystore
from arraystore import CorruptionError, NotFoundError, VersionExpiredError
from arraystore.storage.history.access import open_repository
from arraystore.upkeep import reports
from tools.prove.damage.harms import Harm
from tools.prove.damage.specimens import TAG, Specimen

_LARGE = 16 << 20  # bytes from which a slice is read past the pool
_MENDED = 0.1  # the share of damaged stores on which the advice of `verify` is followed


@dataclass(frozen=True)
class Outcome:
    kind: str
    read_raised: bool = False
    verify_raised: bool = False
    mended: bool = False
    failure: str | None = None


class WrongError(Exception):
    """The product broke its promise."""


def _same(found: Any, expected: Any) -> None:
    found = found.toarray() if hasattr(found, "toarray") else found
    if not np.array_equal(found, expected):
        raise WrongError("wrong values")


def _whole(x: Any, model: np.ndarray, rng: Random) -> None:
    _same(x[...], model)


def _slices(x: Any, model: np.ndarray, rng: Random) -> None:
    top, left = rng.randrange(len(model)), rng.randrange(model.shape[1])
    for key in (np.s_[top : top + 100, left:], np.s_[::-3, left]):
        _same(x[key], model[key])


def _nearly_all_rows(x: Any, model: np.ndarray, rng: Random) -> None:
    _same(x[: len(model) - 1], model[:-1])  # if that is large, it bypasses the pool


def _rows(x: Any, model: np.ndarray, rng: Random) -> None:
    rows = np.array(rng.sample(range(len(model)), 40))
    _same(x[rows], model[rows])


def _cells(x: Any, model: np.ndarray, rng: Random) -> None:
    cells = [(rng.randrange(len(model)), rng.randrange(model.shape[1])) for _ in range(4)]
    for cell in cells:
        _same(x[cell], model[cell])
    points = tuple(np.array(cells).T)
    _same(x[points], model[points])


def _product(x: Any, model: np.ndarray, rng: Random) -> None:
    vector = np.arange(1.0, model.shape[1] + 1)
    _same(x @ vector, model @ vector)


def _loader(x: Any, model: np.ndarray, rng: Random) -> None:
    shuffle: Any = rng.choice([False, True, "block"])
    seen = 0
    for batch, rows in arraystore.Loader(x, np.arange(len(model)), batch_size=200, shuffle=shuffle, seed=0):
        _same(batch, model[rows])
        seen += len(rows)
    _same(seen, len(model))


READS = [_whole, _slices, _nearly_all_rows, _rows, _cells, _product, _loader]


def _read(specimen: Specimen, harm: Harm, version: int | str | None, read: Callable, rng: Random) -> None:
    try:
        x = arraystore.open(specimen.path, version=version)
    except NotFoundError:
        if version == TAG and _untagged(harm):
            return
        raise
    with x:
        try:
            read(x, specimen.models[version or specimen.newest], rng)
        except CorruptionError:
            if rng.random() < 0.25:  # the failed read must have left nothing wrong in the pool
                _whole(x, specimen.models[version or specimen.newest], rng)
            raise


def _untagged(harm: Harm) -> bool:
    """A deleted tag file cannot be told from a tag that was removed."""
    return harm.contents.get(f"tags/{TAG}", b"") is None


def _history(specimen: Specimen, harm: Harm) -> None:
    with arraystore.Store(specimen.path) as store:
        tags = {} if _untagged(harm) else {TAG: 1}
        untagged = [name for name in specimen.models if name != TAG]
        _same([each.version for each in store.history()], [*tags.values(), *untagged])
        _same(list(store.tags.items()), list(tags.items()))


def _expired(specimen: Specimen, version: int) -> None:
    try:
        arraystore.open(specimen.path, version=version)
    except VersionExpiredError:
        return
    raise WrongError("an expired version opened")


def _verify(path: Any) -> None:
    reports.verify(open_repository(path), None)  # as the command does, with no need of a handle


def _complaint(what: str, call: Callable[[], None], harm: Harm) -> str | None:
    """The message of the `CorruptionError` that `call` raises, which must name a damaged file."""
    arraystore.clear_cache()
    try:
        call()
    except CorruptionError as error:
        if not any(re.search(rf"{re.escape(file)}(?![\w.])", str(error)) for file in harm.contents):
            raise WrongError(f"{what} named the wrong file: {error}") from None
        return str(error)
    except Exception as error:
        raise WrongError(f"{what}: {error!r}") from None
    return None


def _mend(specimen: Specimen, advice: str) -> bool:
    """Run the advice on a copy. It must then verify, take a write and vacuum, and hold a state that it once had."""
    steps = [line.strip() for line in advice.splitlines() if line.startswith("  arraystore.")]
    if not steps:
        return False  # nothing whole is left to go back to
    copy = shutil.copytree(specimen.path, specimen.path.with_name("mended"))
    try:
        for step in steps:
            exec(
                step.replace(str(specimen.path), str(copy)), {"arraystore": arraystore, "datetime": datetime}
            )
        source = re.search(r"restore\('?(\w+)", advice)
        name = specimen.newest if not source else source[1] if source[1] == TAG else int(source[1])
        with arraystore.open(copy, "r+") as x:
            x.verify()
            x.attrs["mended"] = True
            x.vacuum(keep=1)
            arraystore.clear_cache()
            _same(x[...], specimen.models[name])
    except Exception as error:
        raise WrongError(f"after following\n{advice}\n{error!r}") from None
    finally:
        shutil.rmtree(copy)
    return True


def run_trial(specimen: Specimen, harm: Harm, rng: Random) -> Outcome:
    # One read of a version that needs the damaged part, one of the newest, and one of any.
    everything = list(specimen.models)
    versions = [rng.choice(harm.part.versions or everything), None, rng.choice(everything)]
    reads = rng.sample(READS, len(versions))
    if specimen.models[TAG].nbytes > _LARGE:
        reads[0] = _nearly_all_rows
    calls = {
        f"{read.__name__[1:]} of version {version}": partial(_read, specimen, harm, version, read, rng)
        for version, read in zip(versions, reads, strict=True)
    }
    calls["history"] = partial(_history, specimen, harm)
    calls["opening an expired version"] = partial(_expired, specimen, rng.choice(specimen.expired))
    try:
        with harm.done_to(specimen.path):
            raised = [what for what, call in calls.items() if _complaint(what, call, harm)]
            advice = _complaint("verify", partial(_verify, specimen.path), harm)
            if not advice and (raised or harm.must_show):
                raise WrongError(f"verify passed; these raised: {raised}")
            mended = advice is not None and rng.random() < _MENDED and _mend(specimen, advice)
    except WrongError as error:
        return Outcome(harm.kind, failure=str(error))
    return Outcome(harm.kind, bool(raised), bool(advice), mended)
