"""`@` on booleans is boolean, as in NumPy and SciPy. Asking for a dtype counts."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import lsqr

import arraystore
from arraystore import algorithms, ops
from tests.ops.stored import assert_same

RNG = np.random.default_rng(0)
A, B = RNG.random((600, 300)) < 0.02, RNG.random((300, 12)) < 0.1
A[:256, 0] = A[0, :256] = B[:256, 0] = True  # counts that would wrap in a byte
A[256:, 0] = A[0, 256:] = B[256:, 0] = False
V, U = B[:, 0], A[:, 0]


def dense(result):
    result = result.compute() if isinstance(result, arraystore.Expression) else result
    result = result[...] if isinstance(result, arraystore.Array) else result
    return result.toarray() if scipy.sparse.issparse(result) else result


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"tile": (64, 50)}], ids=str)
def test_with_operands_in_memory(fast_path, options):
    x = arraystore.save(fast_path, A, **options)
    for own in (x, x.lazy(), x.lazy() & A):
        for multiply in (np.matmul, np.dot):
            assert_same(dense(multiply(own, V)), A @ V)
            assert_same(dense(multiply(own, B)), A @ B)
            assert_same(dense(multiply(U, own)), U @ A)
            assert_same(dense(multiply(own.T, U)), A.T @ U)
        assert_same(dense(own.T @ (own @ V)), A.T @ (A @ V))
        assert_same(dense(np.matmul(own, V, dtype=int)), np.matmul(A, V, dtype=int))
        assert_same(dense(np.matmul(own, V, dtype=bool)), A @ V)
        assert_same(dense(own @ V.astype(int)), A @ V.astype(int))
    together = arraystore.compute(x.lazy() @ V, U @ x.lazy())
    for found, expected in zip([*together, x.matvec(V), x.rmatvec(U)], [A @ V, U @ A] * 2, strict=True):
        assert_same(found, expected)
    assert_same(dense(x @ scipy.sparse.csr_array(B)), A @ B)


@pytest.mark.parametrize(("left", "right"), list(itertools.product([False, True], repeat=2)))
def test_stored_by_stored(fast_folder, left, right):
    a, b = (
        arraystore.save(fast_folder / "a", A, sparse=left),
        arraystore.save(fast_folder / "b", B, sparse=right),
    )
    v = arraystore.save(fast_folder / "v", V, sparse=right)
    for memory in ("256MB", "3MB"):
        arraystore.configure(memory=memory)
        assert_same(dense(a @ b), A @ B)
        assert_same(dense(ops.matmul(b.T, a.T, out=fast_folder / memory)), (A @ B).T)
        assert_same(dense(ops.matmul(a, b, dtype=int)), A.astype(int) @ B)
    arraystore.configure(memory="256MB")
    assert_same(dense(a @ v), A @ V)
    assert_same(dense(ops.matmul(v, v)), V @ V)
    for x, values in ((a, A), (b, B)):
        counts = values.T.astype(int) @ values
        assert_same(dense(x.T @ x), counts > 0)
        assert_same(dense(np.matmul(x.T, x, dtype=int)), counts)
        assert_same(ops.gram(x), counts)
    if not left:
        assert_same(dense(a.lazy().T @ a.lazy()), A.T @ A)


@pytest.mark.parametrize("sparse", [False, True])
def test_solvers_count(fast_path, sparse):
    values = B.astype(float)
    x, y = arraystore.save(fast_path, B, sparse=sparse), A[1] | A[2]
    best = np.linalg.lstsq(values, y.astype(float))[0]
    np.testing.assert_allclose(algorithms.linreg_cg(x, y, intercept=False).coefficients, best, atol=1e-9)
    np.testing.assert_allclose(lsqr(x, y.astype(float), atol=1e-12, btol=1e-12)[0], best, atol=1e-9)
    variances = np.linalg.eigvalsh(np.cov(values.T))[::-1]
    np.testing.assert_allclose(algorithms.pca(x, 2).explained_variance, variances[:2])
    assert_same(ops.mmchain(x, B[0]), (values.T @ values @ B[0]).astype(int))
