"""CP-ALS, against dense NumPy and pyttb."""

import numpy as np
import pytest

import arraystore
from arraystore import BudgetError, InvalidError, UnsupportedError
from arraystore.algorithms import cp_als
from tests.tensors import save_entries, save_sparse, thin


def rebuilt(weights, factors):
    return np.einsum("r,ir,jr,kr->ijk", weights, *factors)


def start(shape, rank):
    rng = np.random.default_rng(5)
    return [rng.random((length, rank)) for length in shape]


@pytest.mark.parametrize("save", [save_sparse, arraystore.save])
def test_each_step_is_the_least_squares_solution(fast_path, layout, save):
    model, factors, fits = thin((9, 8, 7), 0.4), start((9, 8, 7), 3), []
    t = save(fast_path, model, layout=layout)
    found = cp_als(t, 3, init=factors, tolerance=0, max_iterations=6)
    assert all(map(np.array_equal, factors, start(model.shape, 3)))
    for _ in range(6):
        for mode in range(3):
            design = np.einsum("ir,jr->ijr", *factors[:mode], *factors[mode + 1 :]).reshape(-1, 3)
            unfolded = np.moveaxis(model, mode, -1).reshape(len(design), -1)
            factors[mode] = np.linalg.lstsq(design, unfolded)[0].T
        fits.append(1 - np.linalg.norm(model - rebuilt(np.ones(3), factors)) / np.linalg.norm(model))
    np.testing.assert_allclose(found.fits, fits, atol=1e-10)
    np.testing.assert_allclose(rebuilt(found.weights, found.factors), rebuilt(np.ones(3), factors), atol=1e-9)
    np.testing.assert_allclose([np.linalg.norm(factor, axis=0) for factor in found.factors], 1)
    assert (np.diff(found.weights) <= 0).all()
    assert (found.iterations, found.converged, found.fit) == (6, False, found.fits[-1])


@pytest.mark.slow
def test_it_agrees_with_pyttb(fast_path):
    import pyttb  # slow to import

    model = thin((30, 5, 12, 20), 0.05)
    init, theirs = (
        start(model.shape, 4),
        pyttb.sptensor(np.argwhere(model), model[model != 0][:, None], model.shape),
    )
    expected, _, report = pyttb.cp_als(theirs, 4, init=pyttb.ktensor(init), stoptol=1e-5, printitn=0)
    found = cp_als(save_sparse(fast_path, model), 4, init=init, tolerance=1e-5)
    assert found.converged and found.iterations == report["iters"] + 1
    assert found.fit == pytest.approx(report["fit"], abs=1e-10)
    np.testing.assert_allclose(found.weights, expected.weights, rtol=1e-7)
    for ours, factor in zip(found.factors, expected.factor_matrices, strict=True):
        np.testing.assert_allclose(np.abs(ours), np.abs(factor), atol=1e-7)


@pytest.mark.parametrize("rank", [1, 5, 30])
def test_the_fit_never_falls(fast_path, rank):
    found = cp_als(save_sparse(fast_path, thin((12, 1, 4, 5), 0.3)), rank, tolerance=0, max_iterations=25)
    assert (np.diff(found.fits) > -1e-6).all() and 0 < found.fit <= 1


def test_a_planted_model_is_found_and_a_seed_repeats(fast_path):
    model = rebuilt(np.ones(2), [thin((length, 2), 0.5, seed=length) for length in (20, 15, 10)])
    t, calls = save_sparse(fast_path, model), []
    found = cp_als(t, 2, seed=1, tolerance=1e-7, progress=lambda *call: calls.append(call))
    np.testing.assert_allclose(rebuilt(found.weights, found.factors), model, atol=1e-4)
    assert found.converged and calls == [(i + 1, 1000) for i in range(found.iterations)]
    assert np.array_equal(cp_als(t, 2, seed=1, tolerance=1e-7).fits, found.fits)
    assert cp_als(t, 2, seed=2).fits[0] != found.fits[0]


def test_a_tensor_of_zeros(fast_path):
    found = cp_als(save_sparse(fast_path, np.zeros((3, 4, 5))), 2)
    assert (found.fit, found.weights.tolist(), found.converged) == (1, [0, 0], True)


def test_wrong_arguments(fast_folder):
    def stored(name, value, shape=(2, 3, 4)):
        return save_entries(fast_folder / name, np.zeros((1, len(shape)), int), np.array([value]), shape)

    t = stored("t", 1.0)
    for error, message, call in [
        (InvalidError, "rank must be", lambda: cp_als(t, 0)),
        (InvalidError, "init must be", lambda: cp_als(t, 2, init="svd")),
        (InvalidError, r"init\[0\] must have shape \(2, 2\)", lambda: cp_als(t, 2, init=start(t.shape, 3))),
        (InvalidError, "finite values", lambda: cp_als(stored("nan", np.nan), 2)),
        (InvalidError, "at least 2 modes", lambda: cp_als(stored("vector", 1.0, (5,)), 2)),
        (UnsupportedError, "real numbers", lambda: cp_als(stored("complex", 1j), 2)),
        (BudgetError, "cp_als needs", lambda: cp_als(stored("long", 1.0, (2**40, 2, 2)), 2)),
    ]:
        with pytest.raises(error, match=message):
            call()
