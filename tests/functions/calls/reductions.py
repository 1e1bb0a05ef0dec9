CALLS = """
np.argmax(x), np.argmin(x, 0), np.nanargmax(n, 1), np.nanargmin(n)
np.nansum(n, 0), np.nanmean(n, 1), np.nanvar(n), np.nanstd(n, 0, ddof=1), np.nanmin(n, 0), np.nanmax(n)
"""
