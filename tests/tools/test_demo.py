import subprocess
import sys

import numpy as np
import pytest

from tests.paths import ROOT


def run_demo(*arguments):
    command = [sys.executable, "-m", "tools.demo", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_generated_data():
    result = run_demo("--rows", "3000")
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("Every answer matches NumPy.\n")


@pytest.mark.slow
def test_a_file_of_integers_with_constant_and_collinear_columns(tmp_path):
    rng = np.random.default_rng(0)
    features = np.column_stack(
        [rng.integers(4000, size=(900, 3)), np.eye(3)[rng.integers(3, size=900)], np.ones(900)]
    )
    np.savez_compressed(tmp_path / "in.npz", X=features.astype("i2"), y=rng.integers(7, size=900, dtype="u1"))
    result = run_demo(tmp_path / "in.npz")
    assert result.returncode == 0, result.stderr
    assert "900 x 7 int16" in result.stdout


@pytest.mark.slow
def test_a_file_without_the_arrays(tmp_path):
    np.savez(tmp_path / "in.npz", other=np.ones(3))
    result = run_demo(tmp_path / "in.npz")
    assert result.returncode == 1 and result.stderr.startswith("Error: ") and "X and y" in result.stderr
