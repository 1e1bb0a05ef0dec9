"""The tensor kernels, against dense NumPy."""

import numpy as np
import pytest

import arraystore
from arraystore import BudgetError, InvalidError, UnsupportedError, ops
from tests.ops.stored import assert_nothing_reserved, assert_same, interrupt, whole
from tests.tensors import EXAMPLE, save_entries, save_sparse, thin

SHAPE = (13, 1, 40, 9)


def dense_mttkrp(model, factors, mode):
    rank = model.ndim
    terms = [part for axis in range(rank) if axis != mode for part in (factors[axis], [axis, rank])]
    return np.einsum(model, range(rank), *terms, [mode, rank])


def listed_mttkrp(coords, values, factors, mode):
    terms = values[:, None] * np.prod([f[coords[:, a]] for a, f in enumerate(factors) if a != mode], axis=0)
    result = np.zeros((len(factors[mode]), terms.shape[1]))
    np.add.at(result, coords[:, mode], terms)
    return result


def dense_ttm(model, m, mode):
    return np.moveaxis(np.tensordot(m, model, (1, mode)), 0, mode)


def dense(result):
    return result.toarray() if hasattr(result, "toarray") else result


def assert_products(t, model, dtype="d", columns=21):
    factors = [whole((length, columns), dtype, seed) for seed, length in enumerate(model.shape)]
    for mode, factor in enumerate(factors):
        v, m = factor[:, 0], factor[:, :3].T
        assert_same(ops.mttkrp(t, factors, mode), dense_mttkrp(model, factors, mode))
        assert_same(dense(ops.ttv(t, v, mode)), np.tensordot(v, model, (0, mode)))
        assert_same(dense(ops.ttm(t, m, mode - model.ndim)), dense_ttm(model, m, mode))


def patch(t, model):
    with t.transaction():
        for target in (t, model):
            target[2:5, :, 10:30] = 0
            target[np.arange(13), 0, np.arange(13) * 3, 4] = 7


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Several shares, with one mode far longer than any share has entries."""
    rng, shape = np.random.default_rng(0), (400_000, 7, 300)
    coords = np.array(np.unravel_index(np.unique(rng.integers(0, np.prod(shape), 200_000)), shape)).T
    values = rng.standard_normal(len(coords))
    with save_entries(tmp_path_factory.mktemp("large") / "t.arr", coords, values, shape) as t:
        yield t, coords, values


@pytest.mark.parametrize("encoding", ["alto", "hicoo", "coo"])
def test_the_worked_mttkrp(fast_path, encoding):
    t = save_entries(fast_path, EXAMPLE, np.arange(1.0, 9), (4, 4, 3), encoding=encoding)
    factors = [np.arange(1.0, length + 1)[:, None] for length in t.shape]
    found = [ops.mttkrp(t, factors, mode).ravel().tolist() for mode in range(3)]
    assert found == [[5, 15, 64, 110], [87, 17, 54, 96], [41, 28, 190]]


@pytest.mark.parametrize(
    "options",
    [{}, {"encoding": "hicoo"}, {"encoding": "coo"}, {"interleave": [2, 0, 3] * 4 + [2, 2]}],
    ids=str,
)
def test_each_encoding_before_and_after_updates(fast_path, isa, options):
    model = thin(SHAPE)
    t = save_sparse(fast_path, model, **options)
    assert_products(t, model)
    patch(t, model)
    assert_products(t, model)


@pytest.mark.parametrize("sparse", [True, False])
def test_each_layout(fast_path, layout, sparse):
    model = thin(SHAPE)
    t = (save_sparse if sparse else arraystore.save)(fast_path, model, layout=layout)
    patch(t, model)
    assert_products(t, model)
    assert hasattr(ops.ttv(t, np.ones(9), 3), "nnz") == sparse


@pytest.mark.parametrize("options", [{"tile": (5, 1, 16, 4)}, {"order": "column"}, {"order": "z"}], ids=str)
def test_dense_tilings_and_a_fill_value(fast_path, options):
    model, t = np.full(SHAPE, 2.0), arraystore.create(fast_path, SHAPE, "d", fill_value=2, **options)
    patch(t, model)
    assert_products(t, model)


@pytest.mark.parametrize("encoding", ["alto", "hicoo"])
def test_a_tensor_that_has_grown(fast_path, encoding):
    model = thin((300, 5, 6))
    t = save_sparse(fast_path, model[:3], encoding=encoding)
    t.append(model[3:])
    assert_products(t, model)
    t.compact()
    assert_products(t, model)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize(("stored", "given"), ["ff", "bd", "?f", "df", "ll", "Dd", "fD"])
def test_dtypes(fast_path, stored, given, sparse):
    model = thin((6, 7, 8), 0.3, stored)
    if stored == "l":
        model[1, 2, 3] = 2**55 + 1  # which a double would round
    if stored == "D":
        model *= 1 + 2j
    assert_products((save_sparse if sparse else arraystore.save)(fast_path, model), model, given, 6)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("model", [thin((30, 20)), np.zeros((3, 4, 5)), np.zeros((3, 0, 5))], ids=np.shape)
def test_matrices_and_tensors_without_entries(fast_path, model, sparse):
    assert_products((save_sparse if sparse else arraystore.save)(fast_path, model), model)


@pytest.mark.parametrize("sparse", [True, False])
def test_stored_results(fast_folder, sparse):
    save, model = save_sparse if sparse else arraystore.save, thin(SHAPE)
    t, m = save(fast_folder / "t.arr", model), whole((5, 40))
    with ops.ttm(t, m, 2, out=fast_folder / "m.arr", dtype="f", tile=(4, 1, 2, 9)) as result:
        assert result.sparse == sparse
        assert_same(dense(result[...]), dense_ttm(model, m, 2).astype("f"))
    with ops.ttv(t, m[0], 2, out=fast_folder / "v.arr", name="v") as result:
        assert_same(dense(result[...]), np.tensordot(m[0], model, (0, 2)))
        assert not sparse or result.nnz == np.count_nonzero(dense(result[...]))
    vector = save(fast_folder / "u.arr", m[1])
    assert ops.ttv(vector, m[0], 0) == m[0] @ m[1]
    assert ops.ttv(vector, m[0], 0, out=fast_folder / "s.arr")[()] == m[0] @ m[1]


def test_cells_that_are_not_stored_never_meet_infinity(fast_path):
    t = save_entries(fast_path, np.array([[0, 0, 0], [1, 1, 1]]), np.ones(2), (2, 2, 2))
    v = np.array([np.inf, 1])
    assert ops.ttv(t, v, 0).toarray().tolist() == [[np.inf, 0], [0, 1]]
    assert ops.mttkrp(t, [None, v[:, None], np.ones((2, 1))], 0).tolist() == [[np.inf], [1]]


def test_keys_beyond_64_bits(fast_path):
    coords = np.array([[2**40 - 1, 1, 5], [2**40 - 1, 2, 5], [7, 0, 2**40 - 1]])
    t = save_entries(fast_path, coords, np.array([1.0, 2, 3]), (2**40, 3, 2**40))
    result = ops.ttm(t, [[1, 10, 100]], 1)
    assert np.transpose(result.coords).tolist() == [[7, 0, 2**40 - 1], [2**40 - 1, 0, 5]]
    assert result.data.tolist() == [3, 210]


@pytest.mark.slow
def test_mttkrp_repeats_whatever_the_threads_and_budget(large):
    t, coords, values = large
    factors = [np.random.default_rng(1).random((length, 9)) for length in t.shape]
    for mode in (0, 2):
        arraystore.configure(memory="1GiB", threads=3)
        first = ops.mttkrp(t, factors, mode)
        np.testing.assert_allclose(first, listed_mttkrp(coords, values, factors, mode), atol=1e-10)
        arraystore.configure(memory="32MiB", threads=1)
        assert_same(ops.mttkrp(t, factors, mode), first)
    with pytest.raises(BudgetError, match="not C-contiguous float64"):
        ops.mttkrp(t, [np.broadcast_to(1.0, (length, 16)) for length in t.shape], 1)


@pytest.mark.parametrize("encoding", ["alto", "hicoo", "coo"])
def test_threads_that_split_one_share_repeat(fast_path, encoding):
    rng, shape = np.random.default_rng(3), (9000, 5, 12_000, 2, 3, 2)
    coords = np.unique((rng.random((20_000, 6)) ** 3 * shape).astype(int), axis=0)
    values, factors = rng.standard_normal(len(coords)), [rng.random((length, 21)) for length in shape]
    t = save_entries(fast_path, coords, values, shape, encoding=encoding)
    for mode in range(3):
        arraystore.configure(threads=1)
        first = ops.mttkrp(t, factors, mode)
        np.testing.assert_allclose(first, listed_mttkrp(coords, values, factors, mode), atol=1e-10)
        arraystore.configure(threads=5)
        assert_same(ops.mttkrp(t, factors, mode), first)


def test_complex_factors_over_several_shares(large):
    t, coords, values = large
    factors = [np.random.default_rng(1).random((length, 2)) for length in t.shape]
    arraystore.configure(memory="64MiB")
    found = ops.mttkrp(t, [factors[0], factors[1] * 1j, None], 2)
    np.testing.assert_allclose(found, 1j * listed_mttkrp(coords, values, factors, 2), atol=1e-10)


def test_fibres_that_span_shares_are_summed(large, fast_path):
    t, coords, values = large
    m = np.random.default_rng(2).random((2, t.shape[0]), "f")
    expected = np.zeros((2, 7, 300))
    np.add.at(expected, (slice(None), *coords.T[1:]), m[:, coords[:, 0]] * values)
    first = ops.ttm(t, m, 0).toarray()
    np.testing.assert_allclose(first, expected, atol=1e-12)
    arraystore.configure(memory="64MiB", threads=1)
    assert_same(ops.ttm(t, m, 0).toarray(), first)
    np.testing.assert_allclose(ops.ttm(t, m, 0, out=fast_path)[...].toarray(), expected, atol=1e-12)


def test_progress_and_interruption(large, tmp_path):
    t, calls = large[0], []
    factors = [np.ones((length, 1)) for length in t.shape]
    ops.mttkrp(t, factors, 1, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and len(calls) > 1 and calls[-1][0] == calls[-1][1]
    for out in (None, tmp_path / "v.arr"):
        with pytest.raises(KeyboardInterrupt):
            ops.ttv(t, np.ones(7), 1, out=out, progress=interrupt)
        assert_nothing_reserved()


def test_element_wise_and_scalar_kernels(fast_folder):
    a, b = thin(SHAPE, 0.3), thin(SHAPE, 0.3, seed=1)
    t, u = save_sparse(fast_folder / "t.arr", a), save_sparse(fast_folder / "u.arr", b, encoding="hicoo")
    for number, (expression, expected) in enumerate([(t + u, a + b), (t * u, a * b), (2 * t, 2 * a)]):
        result = arraystore.save(fast_folder / f"{number}.arr", expression)
        assert result.nnz == np.count_nonzero(expected)
        assert_same(result[...].toarray(), expected)


def test_wrong_arguments(fast_path):
    t, ones = save_sparse(fast_path, thin((4, 5, 6))), np.ones
    for error, message, call in [
        (InvalidError, "no mode 3", lambda: ops.ttv(t, ones(4), 3)),
        (UnsupportedError, "whole number", lambda: ops.ttv(t, ones(4), 0.0)),
        (InvalidError, "v has length 4, but mode 1", lambda: ops.ttv(t, ones(4), 1)),
        (InvalidError, "must be a vector", lambda: ops.ttv(t, ones((4, 1)), 0)),
        (InvalidError, "needs 5 columns.*pass m.T", lambda: ops.ttm(t, ones((5, 2)), 1)),
        (UnsupportedError, "need out=", lambda: ops.ttm(t, ones((2, 5)), 1, codec=None)),
        (UnsupportedError, "cannot be multiplied", lambda: ops.ttv(t, list("abcd"), 0)),
        (UnsupportedError, "read a stored one", lambda: ops.ttm(t, t, 0)),
        (UnsupportedError, "takes a stored array", lambda: ops.ttv(ones((4, 5)), ones(4), 0)),
        (InvalidError, "needs 3 factors", lambda: ops.mttkrp(t, [ones((5, 2)), ones((6, 2))], 0)),
        (InvalidError, "needs 6 rows", lambda: ops.mttkrp(t, [None, ones((5, 2)), ones((5, 2))], 0)),
        (InvalidError, "has 3 columns", lambda: ops.mttkrp(t, [None, ones((5, 2)), ones((6, 3))], 0)),
    ]:
        with pytest.raises(error, match=message):
            call()
