CALLS = """
np.array_equal(x, y), np.array_equal(n, n), np.array_equal(n, n, equal_nan=True)
np.array_equiv(x, x), np.array_equiv(x, v)
"""
