import shlex

import numpy as np
import pytest

import arraystore
from tests.cli.command import as_json, fail, succeed

DATA = np.random.default_rng(0).random((4000, 30))


@pytest.fixture
def store(fast_path):
    with arraystore.Store(fast_path, mode="a") as store:
        store.save("X", np.eye(3))
        store.save("S", np.eye(4), sparse=True)
        store["X"][0] = 5
    return fast_path


def test_ls(store):
    assert as_json("ls", store) == [
        dict(name="X", shape=[3, 3], dtype="float64", sparse=False, layout="fragments", raw_bytes=72),
        dict(name="S", shape=[4, 4], dtype="float64", sparse=True, layout="fragments", raw_bytes=None),
    ]
    assert [line.split()[0] for line in succeed("ls", store, "--version", 1).splitlines()] == ["name", "X"]


def test_tags(store):
    assert as_json("tag", "add", store, "a") == {"tag": "a", "version": 3}
    succeed("tag", "add", store, "b", "--version", 1)
    assert as_json("tag", "list", store) == [{"tag": "b", "version": 1}, {"tag": "a", "version": 3}]
    assert "already" in fail("tag", "add", store, "a")
    assert "cannot name a tag" in fail("tag", "add", store, "../c")
    assert "no version 9" in fail("tag", "add", store, "c", "--version", 9)
    assert as_json("tag", "delete", store, "a") == {"deleted": "a"}
    assert "it has b" in fail("tag", "delete", store, "a")
    assert arraystore.Store(store).tags == {"b": 1}


def test_restore(store):
    result = as_json("restore", store, 1)
    assert (result["restored_version"], result["version"], sorted(result["arrays"])) == (1, 4, ["S", "X"])
    assert list(arraystore.Store(store)) == ["X"]
    assert as_json("restore", store, 3, "--name", "S")["arrays"] == ["S"]
    assert arraystore.open(store, name="X")[0, 1] == 0 and arraystore.open(store, name="S").nnz == 4
    assert "no tag 'gone'" in fail("restore", store, "gone")
    assert "no array 'S'" in fail("restore", store, 1, "--name", "S")


def test_copy(store, tmp_path):
    succeed("tag", "add", store, "old", "--version", 1)
    assert as_json("copy", store, tmp_path / "a")["tags"] == {"old": 1}
    assert as_json("show", tmp_path / "a", "--name", "X", "0")["values"] == [5, 5, 5]
    assert "never overwrites" in fail("copy", store, tmp_path / "a")
    result = as_json("copy", store, tmp_path / "b", "--version", 2, "--no-tags")
    assert (result["version"], result["tags"]) == (2, {})


def advice(path):
    return as_json("stats", path)["advice"]


def test_vacuum_gains_what_was_advised(fast_folder):
    path = fast_folder / "it's here.arr"
    with arraystore.save(path, DATA) as x:
        assert advice(path) == {"compact": None, "vacuum": None}
        assert "Advice: none" in succeed("stats", path)
        x.tag("kept")
        x[...] = -DATA
        reader = arraystore.open(path)
        x[...] = 2 * DATA
    held = advice(path)["vacuum"]
    assert held["held_version"] == 2 and held["bytes_waiting"] > DATA.nbytes / 2
    assert "once no process has version 2 open" in succeed("stats", path)
    reader.close()
    expected, before = advice(path)["vacuum"], as_json("stats", path)["disk_bytes"]
    command = next(line for line in succeed("stats", path).splitlines() if line.startswith("Advice"))
    assert as_json(*shlex.split(command)[2:])["versions_removed"] == expected["versions_to_remove"]
    assert before - as_json("stats", path)["disk_bytes"] == expected["bytes_to_free"]
    assert advice(path) == {"compact": None, "vacuum": None}


def test_compact_merges_the_fragments_that_were_advised(fast_path):
    with arraystore.save(fast_path, DATA, tile=(200, 30)) as x:
        x[100:500] = -DATA[100:500]
        x[[601, 650], [2, 3]] = 2
    expected, done = advice(fast_path)["compact"], as_json("compact", fast_path)
    assert (expected["fragments_before"], expected["fragments_after"]) == (done["fragments_before"], 1)
    assert done["fragments_after"] == 1
    assert expected["bytes_to_write"] / 3 < done["bytes_written"] < expected["bytes_to_write"] * 1.1
    assert advice(fast_path)["compact"] is None


@pytest.mark.parametrize("tagged", [False, True])
def test_compact_frees_the_space_that_was_advised(fast_path, layout, tagged):
    with arraystore.save(fast_path, DATA, tile=(200, 30), layout=layout) as x:
        if tagged:
            x.tag("kept")
        x.resize((800, 30))
        x.vacuum(keep=1)
    before = as_json("stats", fast_path)
    succeed("compact", fast_path)
    succeed("vacuum", fast_path, "--keep", 1)
    gain = before["disk_bytes"] - as_json("stats", fast_path)["disk_bytes"]
    if tagged:
        assert before["advice"]["compact"] is None and gain <= 0
    else:
        assert before["advice"]["compact"]["bytes_to_free"] == pytest.approx(gain, rel=0.05)


def test_compact_packs_the_leaves_that_were_advised(fast_path):
    with arraystore.create(fast_path, (10**7,), layout="btree", sparse=True) as x:
        x[np.arange(100_000) * 100] = np.arange(100_000) + 0.5
        x[np.flatnonzero(np.arange(100_000) % 5 < 2) * 100] = 0
    expected = advice(fast_path)["compact"]
    assert "packs" in succeed("stats", fast_path)
    succeed("compact", fast_path)
    leaves = as_json("stats", fast_path)["arrays"][0]["structure"]["leaves"]
    assert leaves < expected["leaves_before"] and abs(leaves - expected["leaves_after"]) <= 1
