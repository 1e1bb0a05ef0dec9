"""Work that grows most in memory for its size on disk stays within the budget."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import arraystore
from tests.paths import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")

MEASURE = """
import sys, arraystore
from tools.bench.probes import peak_bytes
arraystore.configure(memory=int(sys.argv[1]), threads=2)
for path in sys.argv[3:]:
    before = peak_bytes()
    eval(sys.argv[2])
print(peak_bytes() - before)
"""


def assert_within(budget, work, paths):
    """The first path is small, and loads the code."""
    command = [sys.executable, "-c", MEASURE, str(budget), work, *paths]
    assert int(subprocess.check_output(command, cwd=ROOT)) <= budget


@pytest.mark.slow
def test_a_wide_csv_of_single_digits(tmp_path):
    text = np.full((1000, 2000, 2), ord(","), np.uint8)
    text[..., 0], text[:, -1, 1] = np.random.default_rng(0).integers(48, 58, text.shape[:2]), ord("\n")
    text[:10].tofile(tmp_path / "small.csv")
    text.tofile(tmp_path / "large.csv")
    work = "arraystore.import_file(path, path + '.arr')"
    assert_within(16 << 20, work, [tmp_path / "small.csv", tmp_path / "large.csv"])
    assert np.array_equal(arraystore.open(tmp_path / "large.csv.arr")[...], text[..., 0] - 48)


@pytest.mark.slow
def test_exporting_long_rows_to_parquet(tmp_path):
    data = np.random.default_rng(0).random((1500, 2000))
    paths = [arraystore.save(tmp_path / str(rows), data[:rows]).path for rows in (4, None)]
    assert_within(16 << 20, "arraystore.export_file(arraystore.open(path), path + '.parquet')", paths)


@pytest.mark.slow
def test_saving_the_sum_of_sparse_arrays_in_two_orders(tmp_path):
    matrix = scipy.sparse.random_array((5000, 4000), density=0.03, format="csr", rng=0)
    for name, part in (("small", matrix[:10]), ("large", matrix)):
        for order in ("row", "column"):
            arraystore.save(tmp_path / name, part, name=order, order=order)
    operand = "arraystore.open(path, name={!r}).lazy()".format
    work = f"arraystore.save(path + '.sum', {operand('row')} + {operand('column')})"
    assert_within(32 << 20, work, [tmp_path / "small", tmp_path / "large"])
    assert (arraystore.open(tmp_path / "large.sum")[...] != 2 * matrix).nnz == 0
