"""A store that is copied file by file, as by `cp -r` or `tar`, while it is written to and vacuumed."""

import shlex
import shutil
from contextlib import suppress

import numpy as np
import pytest

import arraystore
from tests.cli.command import invoke, succeed


class Writer:
    def __init__(self, path, rng, vacuums):
        self.rng, self.model = rng, rng.random((40, 30))
        self.x = arraystore.save(path, self.model)
        self.models = {self.x.version: self.model.copy()}
        self.steps = ["cell", "cell", "rows", "all", "compact", "tag", *["vacuum"] * vacuums]

    def step(self):
        x, rng = self.x, self.rng
        match rng.choice(self.steps):
            case "compact":
                x.compact()
            case "vacuum":
                x.vacuum(keep=int(rng.integers(1, 6)))
            case "tag":
                x.untag("mark") if x.tags else x.tag("mark")
            case kind:
                key = {"cell": (3, 4), "rows": np.s_[:30], "all": ...}[kind]
                x[key] = self.model[key] = rng.random()
        self.models[x.version] = self.model.copy()


def copy_files(source, target, rng, meanwhile):
    """Each folder is listed once, as it is entered. A file that has gone by its turn is passed over."""
    target.mkdir()
    for entry in rng.permutation(sorted(source.iterdir())):
        meanwhile()
        with suppress(FileNotFoundError):
            if entry.is_dir():
                copy_files(entry, target / entry.name, rng, meanwhile)
            else:
                shutil.copyfile(entry, target / entry.name)


def values(path, version=None):
    arraystore.clear_cache()
    with arraystore.open(path, version=version) as x:
        return x.version, x[...]


def whole_versions(path, models):
    """Found by reading each. Whatever can be read must be right."""
    found = set()
    for version in (*models, "mark"):
        with suppress(arraystore.Error):
            number, read = values(path, version)
            np.testing.assert_array_equal(read, models[number])
            found.add(number)
    return found


@pytest.mark.parametrize("seed", range(12))
def test_the_copy_names_its_last_whole_version_and_is_restored_to_it(fast_folder, seed):
    rng, copy = np.random.default_rng(seed), fast_folder / "copy.arr"
    writer = Writer(fast_folder / "x.arr", rng, seed % 3)
    for _ in range(6):
        writer.step()
    copy_files(fast_folder / "x.arr", copy, rng, lambda: rng.random() < 0.5 and writer.step())
    whole = whole_versions(copy, writer.models)
    try:
        values(copy)
    except arraystore.CorruptionError as error:
        assert "verify" in str(error) or not whole
    if (report := invoke("verify", copy)).exit_code:
        if not whole:
            assert "backup" in report.stderr and "restore" not in report.stderr
            return
        for line in report.stderr.partition("or in a shell:\n")[2].splitlines():
            succeed(*shlex.split(line)[1:])
        succeed("verify", copy)
    version = max(whole) if "restore" in report.stderr else values(copy)[0]  # which may be older than a tag
    np.testing.assert_array_equal(values(copy)[1], writer.models[version])
    arraystore.open(copy, "r+")[0, 0] = 1
    succeed("verify", copy)
