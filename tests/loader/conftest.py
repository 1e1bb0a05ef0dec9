import numpy as np
import pytest

import arraystore
from tests import internals


@pytest.fixture(scope="package")
def large(tmp_path_factory):
    """32 MB of plain pages, which do not divide their tiles. The first column is the row's number."""
    values = np.random.default_rng(0).random((40_000, 100))
    values[:, 0] = np.arange(len(values))
    path = tmp_path_factory.mktemp("loader") / "large.arr"
    return arraystore.save(path, values, tile=(2500, 100), encoding="plain", codec=None)


@pytest.fixture
def fetched(monkeypatch):
    """The rows that are asked of stored arrays that fit the pool."""
    asked, rows = [], internals.find("loader_rows")

    def recording(self, indices):
        asked.extend(indices.tolist())
        return rows(self, indices)

    internals.replace(monkeypatch, loader_rows=recording)
    return asked
