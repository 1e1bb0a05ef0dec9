"""Every command on a store in a bucket, which the `s3_url` fixture serves on loopback."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import arraystore
from tests import internals
from tests.cli.command import as_json, fail, succeed
from tests.cli.test_help import completions

DATA = np.random.default_rng(0).random((1000, 20))


@pytest.mark.slow
def test_a_store_in_a_bucket(s3_url, tmp_path):
    for command in ("ls", "tag list", "stats"):
        assert "no store" in fail(*command.split(), s3_url)
    np.save(tmp_path / "in.npy", DATA)
    assert as_json("import", tmp_path / "in.npy", s3_url)["path"] == s3_url
    succeed("tag", "add", s3_url, "first")
    succeed("convert", s3_url, "--order", "column")
    assert as_json("info", s3_url)["arrays"][0]["order"] == "column"
    assert completions(f"restore {s3_url} f") == ["first"]
    assert as_json("restore", s3_url, "first")["arrays"] == ["data"]
    assert as_json("show", s3_url, "-1, :3")["values"] == DATA[-1, :3].tolist()
    succeed("tag", "delete", s3_url, "first")
    assert "--older-than 0s" in succeed("stats", s3_url)
    expected = as_json("stats", s3_url)["advice"]["vacuum"]
    freed = as_json("vacuum", s3_url, "--keep", 1, "--older-than", "0s")["bytes_freed"]
    assert freed == pytest.approx(expected["bytes_to_free"] + expected["bytes_waiting"], rel=0.02)
    for command in ("ls", "history", "compact", "verify"):
        succeed(command, s3_url)
    succeed("plot", s3_url, "-o", tmp_path / "out.png", "--bins", 4)
    succeed("export", s3_url, tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), DATA)


def test_a_backup_to_a_bucket_and_back(s3_url, fast_path, tmp_path):
    with arraystore.save(fast_path, DATA) as x:
        x.tag("first")
        x[0] = 0
    assert as_json("copy", fast_path, s3_url)["version"] == 2
    assert "never overwrites" in fail("copy", fast_path, s3_url)
    assert "vacuum" in fail("ls", s3_url, "--version", 1)
    succeed("restore", s3_url, "first")
    succeed("vacuum", s3_url, "--keep", 1, "--older-than", "0s")
    assert as_json("copy", s3_url, tmp_path / "back")["tags"] == {"first": 1}
    with arraystore.open(tmp_path / "back", mode="r+") as back:
        np.testing.assert_array_equal(back[...], DATA)
        back[0] = 1
        back.vacuum(keep=1)
        back.verify()


def test_an_interrupted_copy_to_a_bucket_can_be_repeated(s3_path, fast_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    x = arraystore.save(fast_path, DATA)
    with pytest.raises(KeyboardInterrupt):
        x.copy_to(s3_path, progress=interrupt)
    with pytest.raises(arraystore.StoreNotFoundError):
        arraystore.open(s3_path)
    x.copy_to(s3_path)
    second = replace(s3_path, url=s3_path.url + "2")
    arraystore.open(s3_path).copy_to(second)
    np.testing.assert_array_equal(arraystore.open(second)[...], DATA)


def test_a_missing_extra_says_what_to_install(s3_url, monkeypatch):
    internals.replace(monkeypatch, s3_library=None)
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "pip install '.[s3]'" in fail("ls", s3_url)
