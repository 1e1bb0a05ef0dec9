"""A loader takes expressions, dense and sparse, and gives what NumPy would."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import arraystore
from arraystore import InvalidError, Loader

RNG = np.random.default_rng(0)
VALUES = RNG.poisson(0.4, (600, 12)).astype(float)
TRAIN, PICKS = RNG.random(600) < 0.7, RNG.integers(600, size=450)

DENSE = {
    "standardized": lambda x: ((x - x.mean(0)) / x.std(0))[TRAIN],
    "function": lambda x: np.log1p(x),
    "picked": lambda x: (x * np.arange(12))[PICKS][:, ::2],
    "filtered": lambda x: x[x[:, 0] > 0] + 1,
    "product": lambda x: x @ np.arange(36.0).reshape(12, 3),
    "vector": lambda x: (x * x).sum(1),
    "turned": lambda x: x.T,
    "turned and scaled": lambda x: (2 * x).T,
}
SPARSE = {
    "scaled": lambda x: (x * np.arange(1, 13))[TRAIN],
    "picked": lambda x: np.sqrt(x)[PICKS],
    "turned": lambda x: x.T,
}


@pytest.fixture
def x(fast_path):
    return arraystore.save(fast_path, VALUES, tile=(128, 12))


@pytest.mark.parametrize("shuffle", [False, True, "block"])
@pytest.mark.parametrize(("is_sparse", "name"), [*((False, n) for n in DENSE), *((True, n) for n in SPARSE)])
def test_batches_equal_numpy(fast_path, is_sparse, name, shuffle):
    build = (SPARSE if is_sparse else DENSE)[name]
    stored, expected = arraystore.save(fast_path, VALUES, sparse=is_sparse), build(VALUES)
    expression = stored.T if name == "turned" else build(stored.lazy())
    loader = Loader(expression, np.arange(len(expected)), batch_size=50, shuffle=shuffle, seed=1)
    seen = []
    for batch, rows in pickle.loads(pickle.dumps(loader)) if shuffle is True else loader:
        assert isinstance(batch, sparse.csr_array if is_sparse else np.ndarray)
        np.testing.assert_allclose(batch.toarray() if is_sparse else batch, expected[rows], atol=1e-12)
        seen += rows.tolist()
    assert sorted(seen) == list(range(len(expected)))
    assert stored.version == 1


def test_batches_are_writable_and_share_nothing_with_the_expression(x):
    loader = Loader(x.lazy()[:, :3] * 0 + x.lazy().mean(0)[:3], x.lazy().mean(1), batch_size=600)
    for batch in next(iter(loader)):
        batch[...] = -1
    assert all(batch.min() >= 0 for batch in next(iter(loader)))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_element_wise_expression_keeps_its_arrays_block_order(fast_path, is_sparse):
    stored = arraystore.save(fast_path, np.tile(VALUES, (40, 1)), sparse=is_sparse)
    orders = [
        [
            rows.tolist()
            for _, rows in Loader(each, np.arange(24_000), batch_size=500, shuffle="block", seed=3)
        ]
        for each in (stored, stored.lazy() * np.arange(1.0, 13))
    ]
    assert orders[0] == orders[1]


def test_a_state_rests_on_the_steps_the_constants_and_the_contents(x):
    def loader(array, scale=2.0):
        return Loader(
            ((array.lazy() - array.lazy().mean(0)) / scale)[TRAIN], batch_size=40, shuffle=True, seed=0
        )

    first = loader(x)
    batches = iter(first)
    next(batches)
    state, rest = json.loads(json.dumps(first.state_dict())), list(batches)
    x.attrs["note"] = "the values are the same"
    x.compact()
    (resumed := loader(arraystore.open(x.path))).load_state_dict(state)
    assert np.array_equal(np.concatenate(list(resumed)), np.concatenate(rest))

    with pytest.raises(InvalidError, match="same steps"):
        loader(x, 3.0).load_state_dict(state)
    plain = Loader(VALUES[TRAIN], batch_size=40, shuffle=True, seed=0)
    with pytest.raises(InvalidError, match="was an expression"):
        plain.load_state_dict(state)
    with pytest.raises(InvalidError, match="is now an expression"):
        loader(x).load_state_dict(plain.state_dict())
    x[0, 0] = 99
    with pytest.raises(InvalidError, match=r"'data' at version 1 .* written since"):
        loader(x).load_state_dict(state)


def test_a_large_operand_is_checked_and_its_state_does_not_follow_the_budget(fast_path):
    stored, operand = arraystore.save(fast_path, np.ones((4000, 100))), np.ones((4000, 100))
    state = Loader(stored.lazy() + operand.copy(), batch_size=100).state_dict()
    arraystore.configure(memory="8MB")
    loader = Loader(stored.lazy() + operand, batch_size=100)
    loader.load_state_dict(state)
    with pytest.raises(InvalidError, match="has changed since"):
        for _ in loader:
            operand[-1] = 2


def test_refusals(x):
    with pytest.raises(InvalidError, match="0-dimensional"):
        Loader(x.lazy().sum(), batch_size=1)
    with x.transaction():
        x[0] = 1
        with pytest.raises(InvalidError, match="uncommitted"):
            Loader(x.lazy() + 1, batch_size=1)


def test_a_few_rows_of_a_large_sparse_array_are_not_charged_for_the_rest(fast_path):
    stored = arraystore.save(fast_path, sparse.random_array((40_000, 500), density=0.02, rng=0))
    arraystore.configure(memory="4MB")
    (batch,) = Loader(2 * stored.lazy()[:10], batch_size=10)
    assert np.array_equal(batch.toarray(), 2 * stored[:10].toarray())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shuffle"), [("rows", False), ("rows", "block"), ("rows", True), ("columns", False)]
)
def test_an_array_twice_the_budget_is_read_few_times_within_it(large, name, shuffle):
    arraystore.configure(memory="16MB", threads=2)
    train = np.arange(len(large)) % 5 > 0
    expression = ((large.lazy() - 0.5) / np.arange(1, 101))[train] if name == "rows" else large.T
    loader = Loader(expression, batch_size=200 if name == "rows" else 1, shuffle=shuffle, seed=0)
    before = arraystore.io_stats()["bytes_read"]
    tracemalloc.start()
    try:
        total = sum(batch.sum() for batch in loader)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    times = (arraystore.io_stats()["bytes_read"] - before) / large.nbytes
    assert peak < 16e6
    # A block of masked rows meets at most two pages. Scattered rows cost a pass for each look-ahead.
    assert times < ({False: 1.1, "block": 2, True: 16}[shuffle] if name == "rows" else 16)
    assert total == pytest.approx(expression.sum().compute())
