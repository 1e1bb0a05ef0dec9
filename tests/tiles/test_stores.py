"""`encoding=` as users meet it."""

import numpy as np
import pytest

import arraystore
from tests import internals
from tests.model import assert_bits
from tests.paths import DATASETS

GOALS, DENSE = internals.find("encoding_goals"), internals.find("dense_encodings")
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
    x = arraystore.save(path, model, tile=(4000, 5), encoding="columns")
    assert x.stats().encodings == {"columns": 2}
    assert x.stats().groups == {"ddc1": 2, "frame": 2, "uncompressed": 2}
    assert arraystore.save(path, model, name="plain", encoding="plain").stats().groups == {}


@pytest.mark.skipif(not COVTYPE.exists(), reason="the Covertype data is not beside the checkout")
def test_covtype_shrinks(path):
    with np.load(COVTYPE) as data:
        model = data["X"].astype(np.float64)
    x = arraystore.save(path, model)
    assert x.stats().pool_ratio >= 20
    assert x.stats().disk_ratio >= 35
    assert np.array_equal(x[...], model)
    assert np.array_equal(x @ np.arange(54.0), model @ np.arange(54.0))
