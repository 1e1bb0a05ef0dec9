"""A few seconds of `tools.prove.soak`, and evidence that its checks can fail."""

import re
import subprocess
import sys
from random import Random

import numpy as np
import pytest

from arraystore import Store
from tests.paths import ROOT
from tools.prove.soak import actors, audit, journal, model
from tools.prove.soak.processes import Run


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it samples /proc")
def test_a_short_soak(fast_folder):
    command = [sys.executable, "-m", "tools.prove.soak", "--seconds", "2", "--folder", fast_folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Processes killed \| [1-9]", result.stdout)


@pytest.mark.parametrize(
    ("role", "name", "complaint"),
    [
        ("writer", None, "was lost"),
        ("writer", "ledger", "is torn"),
        ("appender", None, "was lost"),
        ("counter", None, "was lost"),
        ("ranker", None, "was lost"),
        ("indexer", "starts", "start is wrong"),
    ],
)
def test_a_lost_or_torn_commit_is_noticed(fast_folder, role, name, complaint):
    actor = actors.Actor(role, 0, fast_folder)
    model.create(actor.store)
    rounds = actors.ROLES[role][0](actor, Random(0))
    for _ in range(3):
        journal.add(fast_folder, actor.name, 0, *next(rounds))
    audit.check_log([actor])
    store = Store(actor.store, "r+")
    (store[name] if name else store).restore(store.version - 1)
    with pytest.raises(model.BrokenError, match=complaint):
        audit.check_log([actor])


def test_growth_is_noticed(tmp_path):
    times = np.arange(100.0)
    for position, leak in enumerate((0, 1)):
        samples = np.zeros(100, journal.SAMPLE)
        samples["time"], samples["descriptors"], samples["memory"] = times, leak * times, leak * times * 1e6
        samples.tofile(tmp_path / f"process-{position}.log")
    run = Run([actors.Actor("reader", 0, tmp_path)], 0, 100, 0, [(t, int(t**3 * 100)) for t in times], [])
    assert [each.name for each in audit.trends(run) if each.grew] == [
        "Process 1: resident MB, less the pool",
        "Process 1: descriptors",
        "MB on disk",
    ]
    assert audit.stalled(run) == ["reader-0"]
