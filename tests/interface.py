"""The public interface, as lines of text. `python -m tests.interface` adds the new ones to interface.txt.

Each line is one fact that a program may rely on, so a compatible change only adds lines. A function's own line
holds its required parameters, which makes a new required parameter a change, and a new option an addition.
"""

import dataclasses
import importlib
import inspect
import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
from click.testing import CliRunner

import arraystore
from arraystore.cli import main
from arraystore.face.array import OuterIndex
from arraystore.face.groups import Groups
from arraystore.formats.registry import FORMATS
from arraystore.layouts.registry import LAYOUTS
from arraystore.layouts.trees.keyspace import BUILT_IN
from arraystore.model.lossy import FORMATS as LOSSY
from arraystore.model.schema import ORDERS
from arraystore.read.catalog.attrs import Attrs
from arraystore.read.catalog.options import make_schema
from arraystore.storage.codecs import NUMBERS
from arraystore.tiles.dense import bitplanes
from arraystore.tiles.goals import GOALS
from arraystore.tiles.registry import DENSE, SPARSE
from arraystore.upkeep.advice import Advice, CompactAdvice, VacuumAdvice
from arraystore.write.buffers.policies import POLICIES
from arraystore.write.new_array import NewArray
from indexes.splits import STRATEGIES

PINNED = Path(__file__).with_name("interface.txt")
HEADING = """\
# The public interface of arraystore. An entry changes or goes only with an upgrade step in CHANGELOG.md.
# `python -m tests.interface` adds the new ones.
"""
MODULES = ["arraystore", "arraystore.ops", "arraystore.algorithms", "arraystore.sklearn"]
if HAS_TORCH := find_spec("torch") is not None:
    MODULES.append("arraystore.torch")

# Users make objects of these classes. They are only handed those of the others.
MADE = {
    "Store",
    "Loader",
    "S3",
    "Lossy",
    "Fragments",
    "BTree",
    "LABTree",
    "ATMatrix",
    "Dataset",
    "IterableDataset",
    *("Ridge", "LogisticRegression", "PCA", "KMeans", "StandardScaler"),
}
REACHED = {
    "Array.attrs": Attrs,
    "Array.groupby()": Groups,
    "Array.oindex": OuterIndex,
    "StoreStats.advice": Advice,
    "StoreStats.advice.compact": CompactAdvice,
    "StoreStats.advice.vacuum": VacuumAdvice,
}
# Each is a command line and is run in this order, on a store with a dense and a sparse array.
RUNS = [
    "import m.npy s.arr --name dense",
    "import m.npy s.arr --name sparse --sparse",
    "convert s.arr --name dense --order column",
    "export s.arr out.npy --name dense",
    "ls s.arr",
    "info s.arr",
    "stats s.arr",
    "show s.arr --name dense",
    "tag add s.arr first --version 1",
    "tag list s.arr",
    "copy s.arr copy.arr",
    "tag delete s.arr first",
    "restore s.arr 2",
    "history s.arr",
    "compact s.arr",
    "vacuum s.arr --keep 1",
    "verify s.arr",
]


def exported():
    """Each public name that is not a module, in full, with its object."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(found := getattr(module, name)):
                yield f"{module.__name__}.{name}", found
    yield from ((f"arraystore.{name}", found) for name, found in REACHED.items())


def members(kind):
    """A class's public methods, properties and constants, and its special methods, apart from other libraries'."""
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
    seen = set(fields) | {"__init__", "__post_init__", "__new__"}
    for base in kind.__mro__:
        if not base.__module__.startswith("arraystore"):
            continue
        for name, member in vars(base).items():
            special = name.startswith("__") and name.endswith("__") and inspect.isfunction(member)
            # Pickling hooks are private, and what Python writes differs between its releases.
            generated = fields or name in ("__reduce__", "__getstate__", "__setstate__", "__annotate_func__")
            if name not in seen and ((special and not generated) or not name.startswith("_")):
                seen.add(name)
                yield name, member


def _call(name, function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    required = [p.replace(annotation=p.empty) for p in parameters if p.default is p.empty]
    yield f"{name}{inspect.Signature(required)}"
    for place, p in enumerate(parameters):
        if p.default is not p.empty:
            kind = "keyword" if p.kind is p.KEYWORD_ONLY else f"argument {place + 1}"
            yield f"{name}: {kind} {p.name}={p.default!r}"


def _class(name, kind):
    if issubclass(kind, BaseException):
        bases = [base for base in kind.__mro__[1:] if base not in (object, BaseException)]
        yield from (f"{name}: derives from {base.__name__}" for base in bases)
    elif kind.__name__ in MADE:
        yield from _call(name, kind.__init__, 1)
    if dataclasses.is_dataclass(kind):
        yield f"{name}: {'frozen' if kind.__dataclass_params__.frozen else 'mutable'} dataclass"
        yield from (f"{name}: field {field.name}" for field in dataclasses.fields(kind))
    for member_name, member in members(kind):
        if member_name.startswith("__"):
            yield f"{name}: has {member_name}"
        elif inspect.isfunction(member):
            yield from _call(f"{name}.{member_name}", member, 1)
        else:
            yield f"{name}: attribute {member_name}"


def python_entries():
    yield from (f"module {name}" for name in MODULES)
    for name, found in exported():
        yield from _class(name, found) if inspect.isclass(found) else _call(name, found)
    for function in (make_schema, NewArray.empty):
        for p in inspect.signature(function).parameters.values():
            if p.kind is p.KEYWORD_ONLY:
                yield f"option of save and create: {p.name}={p.default!r}"
    for name, each in FORMATS.items():
        yield from (f"format {name}: suffix {suffix}" for suffix in each.suffixes)
        yield from (f"format {name}: import option {option}" for option in each.read_options)
        yield from (f"format {name}: export option {option}" for option in each.write_options)
    choices = {
        "layout": LAYOUTS,
        "order": ORDERS,
        "linearization": BUILT_IN,
        "split": STRATEGIES,
        "flush": POLICIES,
        "encoding": [*GOALS, *DENSE, bitplanes.NAME, *SPARSE, *LOSSY],
        "codec": NUMBERS,
        "key of io_stats": arraystore.io_stats(),
    }
    yield from (f"{what}: {name}" for what, names in choices.items() for name in names)


def command_entries(command=main, name="$ arraystore"):
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    yield " ".join([name, *("ARGUMENT" for p in arguments if p.required)])
    for p in command.params:
        info = p.to_info_dict()
        if isinstance(p, click.Argument):
            label = f"argument {arguments.index(p) + 1}"
            yield f"{name}: {label}"
        else:
            label = p.opts[-1]
            words = [
                "flag" if p.is_flag else "value",
                *["repeatable"] * p.multiple,
                *["required"] * p.required,
            ]
            if isinstance(default := info["default"], int | str) and default is not False:
                words.append(f"default {default!r}")
            yield from (f"{name}: {flag} ({', '.join(words)})" for flag in p.opts + p.secondary_opts)
        yield from (f"{name}: {label} takes {choice}" for choice in info["type"].get("choices", ()))
    for word, child in getattr(command, "commands", {}).items():
        yield from command_entries(child, f"{name} {word}")


def json_outputs():
    """What each command prints with --json, by command."""
    outputs = {}
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "m.npy"), np.eye(3))
        for line in RUNS:
            words = [str(Path(folder, word)) if "." in word else word for word in line.split()]
            result = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            outputs[" ".join(words[: 1 + (words[0] == "tag")])] = json.loads(result.stdout)
    return outputs


def _keys(value, prefix=""):
    if isinstance(value, list):
        return [key for item in value for key in _keys(item, prefix)]
    if not isinstance(value, dict):
        return []
    # The keys of other objects are data, such as tags and the encodings in use.
    inner = [key for name in ("arrays", "advice") for key in _keys(value.get(name), f"{prefix}{name}.")]
    return [prefix + name for name in value] + inner


def entries(outputs):
    keys = (f"$ arraystore {name}: JSON key {key}" for name, value in outputs.items() for key in _keys(value))
    return {*python_entries(), *command_entries(), *keys}


def pinned():
    return {line for line in PINNED.read_text().splitlines() if not line.startswith("#")}


if __name__ == "__main__":
    PINNED.write_text(HEADING + "".join(f"{line}\n" for line in sorted(pinned() | entries(json_outputs()))))
