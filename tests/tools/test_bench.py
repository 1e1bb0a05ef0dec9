import subprocess
import sys

import numpy as np
import pytest

from tests.paths import ROOT
from tools.bench.chart import recorded_ratio
from tools.bench.report import format_seconds, replace_section

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


def run_bench(*arguments):
    command = [sys.executable, "-m", "tools.bench", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_only_the_suites_own_section_is_replaced():
    page = "intro\n<!-- begin a -->\nold\n<!-- end a -->\nbetween\n<!-- begin b -->\nkept\n<!-- end b -->\n"
    assert replace_section(page, "a", "new\n") == page.replace("old", "new")
    assert replace_section(page, "c", "more\n") == page + "\n<!-- begin c -->\nmore\n<!-- end c -->\n"


def test_the_chart_takes_a_rows_ratio_and_not_its_target():
    rows = "| Scan, warm | 1 s | 1.25x | 1.4x | no |\n| Scan, cold | 2 s | 0.75x | 1.1x | no |\n"
    page = replace_section(replace_section("", "a", rows.replace("0.75", "9")), "b", rows)
    assert recorded_ratio(page, "b", "Scan, cold") == 0.75


def test_times_have_three_digits():
    assert list(map(format_seconds, (1234.0, 0.51234, 8e-7))) == ["1230 s", "512 ms", "0.8 µs"]


@linux_only
def test_a_wrong_answer_stops_the_run(tmp_path):
    from tools.bench.peers.memmap import Memmap
    from tools.bench.works import Trial

    class Forgetful(Memmap):
        def sync(self):
            pass

        def update_by_index(self, rows, columns, values):
            pass

    trial = Trial(Forgetful(), tmp_path / "data", np.ones((1024, 8), np.float32), 1 << 20)
    trial.write_once()
    with pytest.raises(AssertionError, match="differs from NumPy"):
        trial.update()


@pytest.mark.slow
@linux_only
def test_a_trial_run_prints_the_chosen_works(tmp_path):
    chosen = ["--peer=memmap", "--work=scan-cold", "--work=update", "--work=import"]
    result = run_bench("--scale=0.002", "--folder", tmp_path, *chosen)
    assert result.returncode == 0, result.stderr
    assert all(
        text in result.stdout for text in ("cold |", "| Update scattered", "| np.memmap |", "after NumPy")
    )
    assert "| Write" not in result.stdout and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_partial_run_is_never_recorded():
    result = run_bench("--write", "--scale=0.1")
    assert result.returncode == 2 and "whole runs only" in result.stderr
