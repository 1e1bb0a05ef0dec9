"""`encoding=` as users meet it."""

import tracemalloc

import _arraystore_kernels as kernels
import numpy as np
import pytest

import arraystore
from arraystore.tiles.chooser import encode_dense
from arraystore.tiles.columns import meta
from arraystore.tiles.goals import GOALS
from arraystore.tiles.registry import DENSE
from tests.model import assert_bits
from tests.paths import DATASETS

COVTYPE = DATASETS / "matrices/covtype.npz"


def test_a_btree_says_that_it_cannot_use_an_encoding(path):
    with pytest.warns(UserWarning, match="has no effect; layout='labtree'") as caught:
        arraystore.save(path, np.eye(3), layout="btree", encoding="dictionary")
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:a B.-tree lists")
@pytest.mark.parametrize("encoding", [*GOALS, *DENSE])
def test_every_choice_on_every_layout(fast_path, layout, encoding):
    rng = np.random.default_rng(0)
    model = rng.integers(1, 30, (3000, 3)).astype("d")[:, [0, 1, 2, 0, 0, 1]].copy()
    x = arraystore.save(fast_path, model, layout=layout, encoding=encoding, tile=(1500, 6))
    if encoding in DENSE and layout != "btree":  # whose leaves are all sparse
        assert set(x.stats().encodings) == {encoding}
    x[7, 2] = model[7, 2] = -0.0
    x[2000:2100] = model[2000:2100] = rng.random((100, 6))
    for _ in range(2):
        rows = rng.integers(0, len(model), 50)
        assert_bits(x[...], model)
        assert_bits(x[rows, 1:4], model[rows, 1:4])
        np.testing.assert_allclose(x @ np.arange(6.0), model @ np.arange(6.0))
        np.testing.assert_allclose(model[:, 0] @ x, model[:, 0] @ model)
        x.compact()


@pytest.mark.parametrize("encoding", [*GOALS, "columns"])
@pytest.mark.parametrize("codec", ["auto", "zstd"])
def test_constant_columns_have_empty_pages(fast_path, encoding, codec):
    model = np.tile([0.1, 7, -3e9], (70_000, 1))
    x = arraystore.save(fast_path, model, encoding=encoding, codec=codec)
    assert x.stats().groups == {"constant": 1}
    arraystore.clear_cache()
    for _ in range(2):
        assert_bits(x[[69_999, 3]], model[:2])
        assert x[40_000, 1] == 7
        assert_bits(x[...], model)
        np.testing.assert_allclose(np.ones(len(model)) @ x, model.sum(axis=0))


def test_stats_count_the_groups(path):
    rng = np.random.default_rng(1)
    kinds = rng.integers(0, 50, 8000) / 7
    model = np.column_stack([kinds, -kinds, kinds * 3, rng.random(8000), rng.integers(0, 9000, 8000)])
    x = arraystore.save(path, model, tile=(4000, 5))
    assert x.stats().encodings == {"columns": 2}
    assert x.stats().groups == {"ddc1": 2, "frame": 2, "uncompressed": 2}
    assert arraystore.save(path, model, name="plain", encoding="plain").stats().groups == {}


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


@pytest.mark.skipif(not COVTYPE.exists(), reason="the Covertype data is not beside the checkout")
def test_covtype_shrinks(path):
    with np.load(COVTYPE) as data:
        model = data["X"].astype(np.float64)
    x = arraystore.save(path, model)
    assert x.stats().pool_ratio >= 20
    assert x.stats().disk_ratio >= 35
    assert np.array_equal(x[...], model)
    assert np.array_equal(x @ np.arange(54.0), model @ np.arange(54.0))
