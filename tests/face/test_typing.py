"""The keywords of `save` and `create`, as a type checker and an editor see them."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import arraystore
from arraystore.layouts.protocol import FlushName
from arraystore.layouts.registry import LAYOUTS, LayoutName
from arraystore.layouts.trees.settings import SplitName
from arraystore.model.lossy import LossyFormat
from arraystore.model.lossy_grids import FLOATS, INTEGERS
from arraystore.storage.codecs import COMPRESSORS
from arraystore.tiles.goals import GOALS
from arraystore.tiles.names import DENSE_NAMES, SPARSE_NAMES, EncodingName
from arraystore.tiles.registry import DENSE, SPARSE
from arraystore.write.buffers.policies import POLICIES
from arraystore.write.save_options import CodecName, SaveOptions
from indexes.splits import STRATEGIES

PROGRAM = """\
import numpy as np
import arraystore

data, store = np.eye(4), arraystore.Store("s.arr", "a")
x = arraystore.save("x.arr", data, layout="btree", tile=(2, 2), codec="shuffle+zstd", attrs={"a": [1]})
arraystore.create("y.arr", x.shape, x.dtype, layout=x.layout, order=x.order, encoding=x.encoding, codec=x.codec)
store.save("z", x, encoding=arraystore.Lossy("int8", per="column"), layout=arraystore.LABTree(split="middle"))
x[0, 1:3] = x[np.array([1, 2]), ..., None].sum() + x[[0, 1]].sum() + x.oindex[[0], [1]].sum() + x[x > 0].sum()
arraystore.save("x.arr", data, tyle=(2, 2))  # refused
arraystore.save("x.arr", data, layout="btre")  # refused
arraystore.save("x.arr", data, tile="2, 2")  # refused
arraystore.create("x.arr", (4, 4), tyle=(2, 2))  # refused
arraystore.create("x.arr", (4, 4), encoding="dictionnary")  # refused
store.save("z", data, codec="zstandard")  # refused
store.create("z", (4, 4), order="F")  # refused
arraystore.open("x.arr", "w")  # refused
x.transaction(flush="largest")  # refused
arraystore.Lossy("int7")  # refused
"""


@pytest.mark.slow
def test_mypy_refuses_the_mistakes_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", program],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    refused = {int(line) for line in re.findall(r"program\.py:(\d+): error", done.stdout)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# refused")}
    assert refused == wrong, done.stdout + done.stderr
    assert 'Unexpected keyword argument "tyle"' in done.stdout


def test_the_literals_name_the_choices_that_exist():
    assert set(get_args(LayoutName)) == set(LAYOUTS)
    assert (tuple(DENSE), tuple(SPARSE)) == (DENSE_NAMES, SPARSE_NAMES)
    assert get_args(EncodingName) == (*GOALS, *DENSE, "bitplanes", *SPARSE)
    assert set(get_args(LossyFormat)) == {*FLOATS, *INTEGERS, "mantissa", "shared-exponent"}
    assert set(get_args(FlushName)) == set(POLICIES)
    assert set(get_args(SplitName)) == set(STRATEGIES)
    filters = ("", "shuffle+", "delta+", "delta+shuffle+")
    assert set(get_args(CodecName)) == {
        "auto",
        "none",
        "entropy",
        *(f + name for f in filters for name in COMPRESSORS),
    }


@pytest.mark.parametrize("name", ["save", "create"])
def test_every_keyword_is_spelled_out_and_documented(name):
    function, method = getattr(arraystore, name), getattr(arraystore.Store, name)
    ours, theirs = (dict(inspect.signature(each).parameters) for each in (function, method))
    assert set(SaveOptions.__annotations__) <= ours.keys()
    documented = re.findall(r"^\w[\w, ]*$", inspect.getdoc(function), re.MULTILINE)
    assert ours.keys() - {"options"} <= set(", ".join(documented).split(", "))
    del ours["path"], ours["name"], theirs["self"], theirs["name"]
    assert ours == theirs


def test_a_default_that_is_given_is_not_inherited(fast_path):
    x = arraystore.save(fast_path, np.eye(8), tile=(2, 8), codec="zstd", attrs={"a": 1})
    x = arraystore.save(fast_path, x + 1, overwrite=True)
    assert (x.tile, x.codec, dict(x.attrs)) == ((2, 8), "zstd", {"a": 1})
    x = arraystore.save(fast_path, x + 1, overwrite=True, tile=None, codec="auto", attrs=None)
    assert x.tile != (2, 8) and (x.codec, dict(x.attrs)) == ("auto", {})


def test_a_misspelt_keyword_is_refused_when_run_too(fast_path):
    with pytest.raises(arraystore.UnsupportedError, match="unknown option 'tyle'"):
        arraystore.save(fast_path, np.eye(2), tyle=(1, 1))
    with pytest.raises(arraystore.UnsupportedError, match="unknown option 'tyle'"):
        arraystore.create(fast_path, (2, 2), tyle=(1, 1))
