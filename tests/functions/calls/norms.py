CALLS = """
np.linalg.norm(x), np.linalg.norm(t), np.linalg.norm(f, axis=0), np.linalg.norm(i, 1, 1, True), np.linalg.norm(u, 3)
[np.linalg.norm(x, order) for order in (1, -1, 2, -2, np.inf, -np.inf, "fro", "nuc")]
[np.linalg.norm(x * 1j, order, 0) for order in (0, 1, 0.5, np.inf, -np.inf)]
np.linalg.norm(t, 1, (2, 0)), np.linalg.norm(f.T, 2, keepdims=True), np.linalg.matrix_norm(t, ord=np.inf)
np.linalg.vector_norm(t, axis=(0, 1), ord=3), np.linalg.vector_norm(x, keepdims=True)
np.cov(x, rowvar=False), np.cov(f.T, bias=True), np.cov(u), np.cov(u, k), np.cov(i)
np.cov(x, y, False, ddof=2)
np.cov(x.T, fweights=np.arange(60)), np.cov(x.T * 1j + y.T, aweights=abs(A[:, 0])), np.cov(f.T, dtype="f4")
np.corrcoef(x, rowvar=False), np.corrcoef(u, k), np.corrcoef(u), np.corrcoef((+t)[0], (+t)[1])
"""
