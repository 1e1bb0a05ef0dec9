"""The external sort, against NumPy's stable one."""

import tempfile

import numpy as np
import pytest

from arraystore.model.values import Cells
from arraystore.read import external_sort

KEYS = {
    "integers": lambda coords: coords[0].astype(np.uint64) + np.uint64(2**63),
    "strings": lambda coords: coords[0].astype(">u8").view("S8"),
}


def sorted_places(indices, key, limit, batch):
    cells = Cells(indices[None], np.arange(len(indices)))
    batches = (cells.part(start, start + batch) for start in range(0, len(cells), batch))
    parts = list(external_sort.sort_cells(batches, key, cells.values.dtype, limit))
    assert max(map(len, parts)) <= limit
    return Cells.join(parts).values


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("spread", [2, 50, 10**6])
@pytest.mark.parametrize("drift", [0, 1, -1])
def test_equal_keys_keep_their_order(key, spread, drift):
    indices = np.random.default_rng(0).integers(spread, size=3000) + (np.arange(3000) * drift) % 3000
    for batch in (17, 3000):
        assert np.array_equal(sorted_places(indices, KEYS[key], 128, batch), indices.argsort(kind="stable"))


def test_cells_nearly_in_order_are_merged_in_one_pass(monkeypatch):
    files, opened = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: files.append(opened()) or files[-1])
    indices = np.arange(20_000) + np.random.default_rng(0).integers(300, size=20_000)
    assert np.array_equal(sorted_places(indices, KEYS["integers"], 128, 64), indices.argsort(kind="stable"))
    assert len(files) == 1
