import shlex
import subprocess
import sys

import click
import numpy as np
import pytest
from click.testing import CliRunner

import arraystore
from tests import internals
from tests.cli.command import main, succeed
from tests.paths import ROOT


def command_lines(command=main, words=()):
    yield words
    for name, child in getattr(command, "commands", {}).items():
        yield from command_lines(child, (*words, name))


@pytest.fixture
def folder(fast_folder, monkeypatch):
    monkeypatch.chdir(fast_folder)
    np.save("matrix.npy", np.eye(4))
    (fast_folder / "table.csv").write_text("age,height\n30,1.8\n41,1.7\n")
    with arraystore.Store("data.arr", mode="a") as store:
        x = store.save("X", np.eye(200, 2), attrs={"columns": ["age", "height"]})
        store.tag("raw")
        store.save("Xt", np.ones(3))
        store.save("X; echo", np.ones(3))
        x[5] = 2


@pytest.mark.parametrize("words", list(command_lines()), ids=" ".join)
def test_the_examples_in_the_help_run(folder, words):
    examples = succeed(*words, "--help").partition("Examples:\n")[2].splitlines()
    assert examples
    for line in examples:
        program, *arguments = shlex.split(line)
        assert (program, *arguments[: len(words)]) == ("arraystore", *words)
        assert succeed(*arguments)


def test_every_option_of_a_format_has_a_flag():
    for command, field in (("import", "read_options"), ("export", "write_options")):
        flags = {each.name for each in main.commands[command].params if isinstance(each, click.Option)}
        assert {
            option for format in internals.find("formats").values() for option in getattr(format, field)
        } <= flags


def completions(line):
    words = f"arraystore {line}"
    settings = {
        "_ARRAYSTORE_COMPLETE": "bash_complete",
        "COMP_WORDS": words,
        "COMP_CWORD": str(len(words.split(" ")) - 1),
    }
    result = CliRunner().invoke(main, env=settings, prog_name="arraystore", catch_exceptions=False)
    assert not result.stderr
    return [line.removeprefix("plain,") for line in result.stdout.split()]


def test_completion(folder):
    assert completions("re") == ["restore"]
    assert completions("import a b --format z") == ["zarr"]
    for line in ("show data.arr --name ", "convert data.arr --name X", "export data.arr out --member "):
        assert completions(line) == ["X", "Xt"]
    for line in ("ls data.arr --version ", "restore data.arr r", "tag delete data.arr "):
        assert completions(line) == ["raw"]
    assert completions("show missing.arr --name ") == completions("show --name ") == []
    assert "_ARRAYSTORE_COMPLETE=zsh_complete" in succeed("completion", "zsh")


@pytest.mark.slow
def test_the_command_starts_without_slow_imports():
    code = "import sys, arraystore.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    slow = {"scipy", "rich", "numcodecs", "pyarrow", "obstore", "dask", "matplotlib", "arraystore.formats"}
    assert not slow & set(loaded.stdout.split())
