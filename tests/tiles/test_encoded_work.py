"""What reaches the encoders and the kernels when a store is written and multiplied."""

import tracemalloc

import _arraystore_kernels as kernels
import numpy as np
import pytest

import arraystore
from arraystore.tiles.columns import meta
from tests.tiles.samples import encode_dense


def test_malformed_groups_name_their_file(tmp_path, monkeypatch):
    pack = meta.pack
    monkeypatch.setattr(meta, "pack", lambda *arguments: b"\xff" * 4 + pack(*arguments)[4:])
    x = arraystore.save(tmp_path / "x.arr", np.tile(np.eye(8), (500, 1)), encoding="columns")
    for call in (x.stats, lambda: x[3], lambda: x @ np.ones(8)):
        with pytest.raises(arraystore.CorruptionError, match=r"x\.arr/segments/"):
            call()


@pytest.mark.parametrize("encoding", ["columns", "dictionary", "packed", "delta"])
def test_only_rows_under_a_patch_leave_the_encoding(path, monkeypatch, encoding):
    model = np.random.default_rng(2).integers(0, 9, (4000, 4)).astype("d")
    x = arraystore.save(path, model, encoding=encoding)
    x[[9, 3000], [0, 3]] = model[[9, 3000], [0, 3]] = np.inf, 0.5
    returned, gathered, multiply, gather = [], [], kernels.multiply, kernels.gather
    monkeypatch.setattr(kernels, "multiply", lambda *args: returned.append(multiply(*args)) or returned[-1])
    monkeypatch.setattr(kernels, "gather", lambda *args: (gathered.append(args[-2].nbytes), gather(*args)))
    assert np.array_equal(x @ np.arange(1.0, 5), model @ np.arange(1.0, 5))
    assert set(returned) == {0}
    assert sum(gathered) <= model[:2].nbytes


@pytest.mark.parametrize("encoding", ["packed", "delta"])
def test_packing_does_not_widen_the_whole_tile(encoding):
    matrix = np.random.default_rng(3).integers(0, 2, (4096, 512), np.uint8)
    tracemalloc.start()
    try:
        assert encode_dense(matrix, encoding).nbytes < matrix.nbytes / 2
        assert tracemalloc.get_traced_memory()[1] < 2 * matrix.nbytes
    finally:
        tracemalloc.stop()
