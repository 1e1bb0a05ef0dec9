import numpy as np
import pytest

from tests.tools.test_bench import linux_only, run_bench
from tools.bench.chains import require_close


def test_a_wrong_product_stops_the_run():
    require_close(np.array([1e-12, np.nan, 2]), np.array([0, np.nan, 2]), "it")
    for wrong in ([1, 2.001], [1, np.nan], [[1, 2]]):
        with pytest.raises(AssertionError, match="differs from NumPy"):
            require_close(np.array(wrong), np.array([1.0, 2]), "it")


@linux_only
@pytest.mark.slow
def test_only_the_real_tables_need_their_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ARRAYSTORE_BENCH_DATA", str(tmp_path))
    common = ["algebra", "--peer=none", "--scale=0.002", "--folder", tmp_path]
    result = run_bench(*common, "--work=covtype-size")
    assert result.returncode == 1 and "covtype.npz; set ARRAYSTORE_BENCH_DATA" in result.stderr
    result = run_bench(*common, "--work=matmul")
    assert result.returncode == 0 and "| `matmul` into a store" in result.stdout, result.stderr
