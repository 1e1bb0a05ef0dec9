CALLS = """
np.array_equal(x, y), np.array_equal(n, n), np.array_equal(n, n, equal_nan=True)
np.array_equiv(x, x), np.array_equiv(x, v)
np.allclose(x, x * (1 + 1e-7)), np.allclose(x, y), np.allclose(n, n), np.allclose(n, n, equal_nan=True)
np.allclose(x, A, atol=9), np.allclose(x, A, atol=2), np.allclose(A, x, 0, 1), np.allclose(x * 1e-9, 0.0)
np.allclose(x, y, atol=np.full(7, 9.0)), np.allclose(0.1, f)
"""
