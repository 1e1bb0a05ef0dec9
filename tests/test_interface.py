"""The public interface is released. An entry of interface.txt changes or goes only with an upgrade step."""

import copy
import dataclasses
import inspect
import tomllib

import numpy as np
import pytest
from click.testing import CliRunner

import arraystore
from arraystore import algorithms
from tests import interface
from tests.cli.command import main
from tests.paths import ROOT


@pytest.fixture(scope="module")
def outputs():
    return interface.json_outputs()


def test_the_interface_is_as_pinned(outputs):
    found, pinned = interface.entries(outputs), interface.pinned()
    if not interface.HAS_TORCH:
        pinned = {line for line in pinned if "arraystore.torch" not in line}
    diff = "\n".join(f"{'-' if line in pinned else '+'} {line}" for line in sorted(found ^ pinned))
    if pinned - found:
        pytest.fail(
            "This breaks users' programs. Make the lines marked - true again or, if users gain by the break, "
            f"give its upgrade step in CHANGELOG.md and delete them from tests/interface.txt:\n{diff}",
            pytrace=False,
        )
    if diff:
        pytest.fail(
            "These are new, and must keep working once released. Make them private, or pin them with "
            f"`python -m tests.interface`:\n{diff}",
            pytrace=False,
        )


def test_everything_public_has_a_docstring():
    lacking = []
    for name, found in interface.exported():
        documented = {name: found}
        if inspect.isclass(found):
            documented |= {
                f"{name}.{own}": member
                for own, member in interface.members(found)
                if not own.startswith("__") and isinstance(member, property | type(lambda: 0))
            }
        # A dataclass without a docstring is given its signature as one.
        lacking += [
            each
            for each, member in documented.items()
            if not member.__doc__ or member.__doc__.startswith(f"{each.split('.')[-1]}(")
        ]
    assert not lacking


def test_fields_of_results_are_the_json_keys(outputs):
    results = {
        arraystore.StoreStats: outputs["stats"],
        arraystore.ArrayStats: outputs["stats"]["arrays"][0],
        arraystore.VersionInfo: outputs["history"][0],
        arraystore.CompactResult: outputs["compact"],
        arraystore.VacuumResult: outputs["vacuum"],
        arraystore.VerifyResult: outputs["verify"],
        arraystore.CopyResult: outputs["copy"],
    }
    for kind, printed in results.items():
        assert list(printed) == [field.name for field in dataclasses.fields(kind)]


def test_the_command_the_package_and_its_metadata_agree_on_the_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == arraystore.__version__
    assert CliRunner().invoke(main, ["--version"]).output == f"arraystore {arraystore.__version__}\n"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.vacuum(keep=1, dry_run="no"), "dry_run must be True or False"),
        (lambda x: x.copy_to(x.path + "-copy", tags="no"), "tags must be True or False"),
        (lambda x: algorithms.kmeans(x, 2, labels="no"), "labels must be True or False"),
        (lambda x: algorithms.linreg_cg(x, np.ones(3), intercept="no"), "intercept must be True or False"),
        (lambda x: arraystore.S3("s3://bucket/x", anonymous="no"), "anonymous must be True or False"),
        (lambda x: x.vacuum(keep=1, progress=True), "progress must be a function"),
        (lambda x: x.verify(progress=True), "progress must be a function"),
        (lambda x: x.copy_to(x.path + "-copy", progress=True), "progress must be a function"),
        (lambda x: arraystore.save(np.eye(3), x.path), "path first"),
        (lambda x: arraystore.Store(x.path, "r+").__setitem__("y", [1]), r"call save\('y', data\)"),
        (lambda x: x.__delitem__(0), "assign the fill value"),
    ],
)
def test_a_newcomers_mistake_names_its_remedy(fast_path, mistake, message):
    x = arraystore.save(fast_path, np.eye(3))
    with pytest.raises(arraystore.UnsupportedError, match=message):
        mistake(x)
    assert len(x.history()) == 1 and copy.copy(x + 1).sum().compute() == 12


def test_stats_counts_entries_and_advises_only_on_the_present(fast_path):
    x = arraystore.save(fast_path, np.eye(3), sparse=True)
    stats = arraystore.Store(fast_path).stats()
    assert (x.stats().sparse, x.stats().nnz, x.stats().bytes_per_entry) == (
        True,
        3,
        x.stats().stored_bytes / 3,
    )
    assert (stats.advice.compact, stats.advice.vacuum) == (None, None)
    assert arraystore.Store(fast_path, version=1).stats().advice is None
