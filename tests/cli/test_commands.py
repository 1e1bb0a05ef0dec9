import json
import os
import pty
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import fields

import numpy as np
import pytest
from click.testing import CliRunner

import arraystore
from tests.cli.command import STORE_COMMANDS, as_json, fail, main, succeed
from tests.paths import ROOT

MATRIX = np.random.default_rng(0).random((2000, 30))


def run_process(*arguments, **options):
    command = [sys.executable, "-m", "arraystore", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options)


def versions(path):
    with arraystore.Store(path) as store:
        return [entry.version for entry in store.history()]


@pytest.fixture
def source(tmp_path):
    np.savez(tmp_path / "in.npz", X=MATRIX, y=np.arange(2000))
    return tmp_path / "in.npz"


@pytest.fixture
def path(tmp_path):
    with arraystore.Store(tmp_path / "s.arr", mode="a") as store:
        x = store.save("X", MATRIX, fill_value=np.nan, attrs={"unit": "m"})
        store.tag("first")
        store.save("y", np.arange(2000))
        x[5:500] = 1
        x[[1, 1999], [2, 3]] = 2
    return tmp_path / "s.arr"


def test_import(source, tmp_path):
    result = as_json("import", source, tmp_path / "s.arr")
    assert [dict(list(each.items())[:4]) for each in result["arrays"]] == [
        {"name": "X", "shape": [2000, 30], "dtype": "float64", "raw_bytes": MATRIX.nbytes},
        {"name": "y", "shape": [2000], "dtype": "int64", "raw_bytes": 16000},
    ]
    with arraystore.open(tmp_path / "s.arr", name="X") as x:
        assert x.version == result["version"]
        np.testing.assert_array_equal(x[...], MATRIX)
    assert "'X'" in fail("import", source, tmp_path / "s.arr")
    assert "2,000 x 30" in succeed("import", source, tmp_path / "s.arr", "--overwrite")


@pytest.mark.parametrize("codec", ["zstd", "none"])
def test_import_options_take_effect(source, tmp_path, codec):
    options = dict(tile=(100, 10), order="column", encoding="plain", layout="fragments", keep=1)
    flags = "--tile 100,10 --order column --encoding plain --layout fragments --keep 1 --member X --name m"
    succeed(
        "import",
        source.rename(tmp_path / "in"),
        tmp_path / "s.arr",
        "--format=npz",
        "--codec",
        codec,
        *flags.split(),
    )
    expected = arraystore.save(
        tmp_path / "t.arr", MATRIX, codec=None if codec == "none" else codec, **options
    )
    with expected, arraystore.open(tmp_path / "s.arr", name="m", mode="r+") as x:
        for setting in ("tile", "order", "encoding", "codec", "layout"):
            assert getattr(x, setting) == getattr(expected, setting)
        x[0] = 1
        assert len(x.history()) == 1


def test_info(path):
    result = as_json("info", path)
    x = result["arrays"][0]
    assert [array["name"] for array in result["arrays"]] == ["X", "y"]
    assert (x["shape"], x["dtype"], x["attrs"], x["fill_value"]) == (
        [2000, 30],
        "float64",
        {"unit": "m"},
        "nan",
    )
    assert result["version"] == versions(path)[-1]
    assert "2,000 x 30" in succeed("info", path)
    assert [array["name"] for array in as_json("info", path, "--name", "y")["arrays"]] == ["y"]
    for old in ("first", result["tags"]["first"]):
        assert [array["name"] for array in as_json("info", path, "--version", old)["arrays"]] == ["X"]
    assert "'z'" in fail("info", path, "--name", "z")
    assert "99" in fail("info", path, "--version", 99)


def test_stats_has_the_fields_of_the_library(path):
    with arraystore.Store(path) as store:
        expected = store.stats()
    result = as_json("stats", path)
    assert list(result) == [field.name for field in fields(expected)]
    assert list(result["arrays"][0]) == [field.name for field in fields(expected.arrays[0])]
    assert result["disk_bytes"] == expected.disk_bytes
    assert [array["raw_bytes"] for array in as_json("stats", path, "--name", "y")["arrays"]] == [16000]
    assert "disk ratio" in succeed("stats", path)


def test_history(path):
    assert [entry["version"] for entry in as_json("history", path)] == versions(path)
    assert [entry["version"] for entry in as_json("history", path, "--last", 2)] == versions(path)[-2:]
    header, *rows = succeed("history", path).splitlines()
    assert header.split()[0] == "version" and [int(row.split()[0]) for row in rows] == versions(path)
    assert sum("first" in row for row in rows) == 1


def test_compact_keeps_the_values(path):
    with arraystore.open(path, name="X") as x:
        before = x[...]
    result = as_json("compact", path)
    assert result["fragments_after"] < result["fragments_before"]
    assert as_json("compact", path)["bytes_written"] == 0
    with arraystore.open(path, name="X") as x:
        np.testing.assert_array_equal(x[...], before)


def test_vacuum(path):
    before = versions(path)
    assert "keep" in fail("vacuum", path)
    assert as_json("vacuum", path, "--older-than", "7d")["versions_removed"] == 0
    planned = as_json("vacuum", path, "--keep", 2, "--dry-run")
    assert planned["dry_run"] and versions(path) == before
    done = as_json("vacuum", path, "--keep", 2)
    assert done["versions_removed"] == planned["versions_removed"] == len(before) - 2
    assert versions(path) == [1, *before[-2:]]  # the first is tagged
    succeed("vacuum", path, "--older-than", "0s")
    assert versions(path) == [1, before[-1]]


def test_verify_names_the_damaged_file(path):
    assert "No damage" in succeed("verify", path)
    assert as_json("verify", path)["bytes"] > MATRIX.nbytes // 2
    segment = max((path / "segments").iterdir(), key=lambda file: file.stat().st_size)
    content = bytearray(segment.read_bytes())
    content[len(content) // 2] ^= 1
    segment.write_bytes(content)
    assert segment.name in fail("verify", path)
    assert segment.name in fail("verify", path, "--json")


@pytest.mark.parametrize("command", STORE_COMMANDS)
def test_a_location_without_a_store(tmp_path, source, command):
    for location in (tmp_path / "missing.arr", tmp_path, source):
        assert str(location) in fail(command, location)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("options", "status", "word"),
    [
        ("--codec nonsense", 1, "nonsense"),
        ("--layout nonsense", 1, "nonsense"),
        ("--order nonsense", 1, "nonsense"),
        ("--encoding nonsense", 1, "nonsense"),
        ("--member nonsense", 1, "nonsense"),
        ("--tile 1,2,3", 1, "tile"),
        ("--tile 0,0", 1, "tile"),
        ("--tile big", 2, "not a shape"),
        ("--memory lots", 2, "lots"),
        ("--threads 0", 2, "--threads"),
    ],
)
def test_bad_import_options(source, tmp_path, options, status, word):
    assert word in fail("import", source, tmp_path / "s.arr", *options.split(), status=status)
    assert list(tmp_path.iterdir()) == [source]


def test_a_missing_file(tmp_path):
    message = fail("import", tmp_path / "no.npy", tmp_path / "s.arr")
    assert message == f"Error: {tmp_path / 'no.npy'}: No such file or directory\n"


def test_memory_and_threads_reach_the_library(path, monkeypatch):
    calls = []
    monkeypatch.setattr(arraystore, "configure", lambda **options: calls.append(options))
    succeed("--memory", "64MB", "verify", path, "--threads", 3)
    assert calls == [{"memory": "64MB"}, {"threads": 3}]


def test_stored_text_is_never_interpreted(tmp_path):
    path, name, note = tmp_path / "[b]\x1b[31m.arr", "[bold]x[red]", "\x1b]0;title\x07\x9b[/nothing]"
    arraystore.save(path, np.ones(3), name=name, attrs={note: note}).close()
    for command in ("ls", "show", "info", "stats", "history"):
        output = CliRunner().invoke(main, [command, str(path)], color=True).stdout
        assert name in output and output.replace("\n", "").isprintable()
    assert "[/nothing]" in succeed("info", path)
    assert as_json("info", path)["arrays"][0]["attrs"] == {note: note}
    assert r"\x1b[31m" in fail("info", path / "missing")


@pytest.mark.slow
def test_the_module_runs_and_sets_its_exit_status(path, tmp_path):
    assert json.loads(run_process("info", path, "--json", "--memory", "32MB", check=True).stdout)["tags"]
    failed = run_process("info", tmp_path / "missing", stderr=subprocess.PIPE)
    assert failed.returncode == 1 and failed.stderr.startswith("Error: ")


@pytest.mark.slow
def test_progress_goes_to_a_terminal_and_json_stays_clean(source, tmp_path):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    shown = bytearray()

    def drain():  # a terminal that nobody reads fills up, and then blocks the command
        with suppress(OSError):  # Linux reports the end as EIO
            while data := os.read(screen, 1 << 16):
                shown.extend(data)

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    result = run_process("import", source, tmp_path / "s.arr", "--json", stderr=terminal, env=environment)
    os.close(terminal)
    reader.join()
    os.close(screen)
    assert b"Importing" in shown and b"100%" in shown
    assert len(json.loads(result.stdout)["arrays"]) == 2


def test_a_store_and_a_file_taken_for_each_other(fast_path, tmp_path):
    arraystore.save(fast_path, [[1, 2]])
    np.save(file := tmp_path / "in.npy", [1, 2])
    for command, source in (("convert", fast_path), ("copy", fast_path), ("import", file)):
        assert "arraystore export" in fail(command, source, tmp_path / "out.zarr")
    assert "arraystore import" in fail("show", file)
    assert "--keep or --older-than" in fail("vacuum", fast_path)
    assert "local file" in fail("plot", fast_path, "-o", "s3://bucket/x.png")
    assert os.listdir(tmp_path) == ["in.npy"]
