CALLS = """
np.where(b, x, y)
np.clip(x, -1, 1)
np.round(x, 1)
np.around(f)
np.nan_to_num(n, nan=2.0)
"""
