"""A loader's saved state: plain JSON that names the data, the order and a place in it."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from arraystore.engine.sources.source import Source
from arraystore.loader.arguments import integer
from arraystore.loader.epoch import Leg, Sampling
from arraystore.loader.sources import RowSource, cells_of
from arraystore.loader.windows import Windows
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import InvalidError, UnsupportedError

_FORMAT = 2  # of a state with `earlier` legs or windows, which release 1.0 would ignore. Others have 1
_DIVISION = "world_size", "batch_size"
_KEYS = {"format": int, "epoch": int, "batch": int, "seed": str, "order": Mapping, "arrays": Sequence}


def describe(sampling: Sampling, sources: Sequence[RowSource]) -> dict[str, Any]:
    """All of a state but the seed and the position. The rank is left out, so one rank's state serves all."""
    grid = sampling.grid
    order = {
        "batch_size": sampling.batch_size,
        "shuffle": sampling.shuffle,
        "drop_last": sampling.drop_last,
        "indices": _digest(sampling.indices),
        "weights": _digest(sampling.cumulative),
        "echo": sampling.echo,
        "world_size": sampling.world_size,
        "uneven": sampling.uneven,
        "group_by_length": bool(sampling.lengths) or None,
        "block_rows": grid and [grid.length, grid.period],
    }
    windowed = sampling.lengths or any(isinstance(source, Windows) for source in sources)
    return {
        "format": _FORMAT if windowed else 1,
        "order": order,
        "arrays": list(map(_identity, map(cells_of, sources))),
    }


def with_legs(state: dict[str, Any], legs: Sequence[Leg]) -> dict[str, Any]:
    return state | {"format": _FORMAT, "earlier": list(map(list, legs))} if legs else state


def _identity(source: RowSource) -> dict[str, object]:
    if isinstance(source, Windows):
        return _identity(source.source) | {"window": source.window, "stride": source.stride}
    identity: dict[str, object] = {"shape": list(source.shape), "dtype": source.dtype.name}
    if source.stored is not None:
        return identity | _version_of(source.stored)
    if isinstance(source, Source) and source.recipe:
        return identity | {
            "expression": source.identity(),
            "inputs": list(map(_version_of, source.snapshots)),
        }
    return identity


def _version_of(snapshot: Snapshot) -> dict[str, object]:
    return {
        "path": snapshot.layout.blocks.files.location,
        "name": snapshot.origin.name,
        "version": snapshot.pin.version.number,
        "commit": snapshot.pin.version.id,
        "content": snapshot.content,
        "precision": snapshot.precision,
    }


def _digest(values: np.ndarray | None) -> str | None:
    return None if values is None else hashlib.sha256(values.data).hexdigest()[:32]


def checked(state: object, own: Mapping[str, Any]) -> tuple[int, int, int, tuple[Leg, ...]]:
    """The seed, epoch, batch and earlier legs of a state that matches `own`, the loader's description.

    If it was saved among another number of ranks, what they took is one more leg.
    """
    if isinstance(state, Mapping) and isinstance(found := state.get("format"), int) and found > _FORMAT:
        raise UnsupportedError(f"this loader state has format {found}; it needs a newer arraystore")
    if not (
        isinstance(state, Mapping)
        and all(isinstance(state.get(key), kind) for key, kind in _KEYS.items())
        and all(isinstance(array, Mapping) for array in state["arrays"])
        and state["seed"].isdecimal()
    ):
        raise InvalidError(f"this is not what Loader.state_dict() returns: {state!r:.200}")
    if "worker" in state:
        raise InvalidError("this is one worker's part of a state; load the whole into a StatefulDataLoader")
    if len(state["arrays"]) != len(own["arrays"]):
        raise InvalidError(
            f"the state is of a loader of {len(state['arrays'])} arrays, but this one has {len(own['arrays'])}"
        )
    for position, (saved, array) in enumerate(zip(state["arrays"], own["arrays"], strict=True)):
        _check_array(position, saved, array)
    is_redivided = state["order"].get("world_size") != own["order"]["world_size"]
    for name, value in own["order"].items():
        if (saved := state["order"].get(name)) != value and not (is_redivided and name in _DIVISION):
            hidden = name in ("indices", "weights")
            difference = f"other {name}" if hidden else f"{name}={saved!r}, not {value!r}"
            raise InvalidError(
                f"the state was saved with {difference}; make the loader with the same arguments"
            )
    batch, legs = integer("batch", state["batch"], 0), state.get("earlier", [])
    if not (isinstance(legs, list) and all(isinstance(leg, list) and len(leg) == 3 for leg in legs)):
        raise InvalidError(f"this is not what Loader.state_dict() returns: earlier={legs!r:.200}")
    if is_redivided and batch:
        legs, batch = [*legs, [*map(state["order"].get, _DIVISION), batch]], 0
    found = tuple(
        (integer("world_size", a, 1), integer("batch_size", b, 1), integer("batch", c, 0)) for a, b, c in legs
    )
    return int(state["seed"]), integer("epoch", state["epoch"], 0), batch, found


def _check_array(position: int, saved: Mapping[str, object], own: Mapping[str, object]) -> None:
    if "expression" in saved or "expression" in own:
        _check_expression(position, saved, own)
    if "commit" in own and "commit" not in saved:
        raise InvalidError(f"array {position} was in memory when the state was saved, but is now stored")
    if "commit" in saved and saved.get("precision") == own.get("precision"):
        _check_content(f"array {position}", saved, own)
    for key in ("precision", "shape", "dtype", "window", "stride"):
        if saved.get(key) != own.get(key):
            raise InvalidError(
                f"array {position} had {key} {saved.get(key)} when the state was saved, but has {own.get(key)}"
            )


def _check_expression(position: int, saved: Mapping[str, object], own: Mapping[str, object]) -> None:
    if "expression" not in saved or "expression" not in own:
        was, now = ("an expression", "an array") if "expression" in saved else ("an array", "an expression")
        raise InvalidError(f"array {position} was {was} when the state was saved, but is now {now}")
    if saved["expression"] == own["expression"]:
        return
    inputs = saved.get("inputs"), own["inputs"]
    if isinstance(inputs[0], list) and isinstance(inputs[1], list):  # name the array, if one has changed
        for before, after in zip(inputs[0], inputs[1], strict=False):
            if isinstance(before, Mapping) and before.get("name") == after["name"]:
                _check_content(f"an input of expression {position}", before, after)
    raise InvalidError(
        f"expression {position} is not the one that the state was saved with; "
        "build it by the same steps, from the same arrays and constants"
    )


def _check_content(what: str, saved: Mapping[str, object], own: Mapping[str, object]) -> None:
    def same(*keys: str) -> bool:
        return all(saved.get(key) == own.get(key) for key in keys)

    if same("content") if "content" in saved else same("commit", "name"):  # release 1.0 saved no content id
        return
    # The path is only for this message, since a store may be moved or copied.
    path, version, name = (saved.get(key) for key in ("path", "version", "name"))
    was = f"{what} was {name!r} at version {version} of {path} when the state was saved"
    if same("path", "version", "name"):
        raise InvalidError(f"{was}, but that store has since been replaced")
    if "commit" not in own:
        now = "is now in memory"
    elif "content" in saved and same("path", "name"):
        now = f"its values or shape have been written since, and it is now at version {own['version']}"
    else:
        now = f"is now {own['name']!r} at version {own['version']} of {own['path']}"
    raise InvalidError(
        f"{was}, but {now}; make the loader from arraystore.Store({path!r}, version={version})[{name!r}]"
    )
