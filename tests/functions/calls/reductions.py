CALLS = """
np.argmax(x), np.argmin(x, 0), np.nanargmax(n, 1), np.nanargmin(n), t.argmax(1, keepdims=True)
np.sum(x), np.sum(i, 0), np.mean(t, (0, 2)), np.var(f, 1), np.std(x, 0, correction=1), np.any(b, 1), np.all(b)
np.min(x, 0), np.max(t, keepdims=True), np.amin(i), np.amax(n, 1), np.ptp(x, 0), np.ptp(i)
np.nansum(n, 0), np.nanmean(n, 1), np.nanvar(n), np.nanstd(n, 0, ddof=1), np.nanmin(n, 0), np.nanmax(n)
np.nansum(n), np.nanmean(n, 0), np.nanvar(n, 1, ddof=6), np.nanstd(f, 1, keepdims=True), np.nanmean(i, 0)
np.nansum(n * 1j, 1), np.nanvar(n * (1 + 2j), 0), np.nanmax(i, 1)
np.prod(x, 1), np.prod(i, 1), np.prod(b), np.nanprod(n, 1), np.prod(t, (0, 2)), np.prod(x * 1j, 1)
np.prod(x + 3, 0) / 1e28, np.prod(i | 1), np.nanprod(n / 9 + 1), (f / 9 + 1).prod(0, initial=2)  # dense
np.sum(x, 0, where=b), np.sum(x, where=True, initial=3), np.nansum(n, 1, where=b, initial=1), np.any(x, 1, where=b)
np.max(x, 0, where=b, initial=-1), np.nanmin(n, where=v > 0, initial=9), np.min((+x)[:0], 0, initial=4)  # dense
np.prod(x, 1, where=b), np.all(x, 0, where=b), np.mean(x, 0, where=b), np.nanmean(n, 0, where=b)  # dense
np.var(x, 0, where=b), np.nanstd(n, 0, where=b, ddof=1), np.std(x, 1, mean=A[:, :1]), np.var(i, where=v > 0)  # dense
np.nanmean(n * np.nan, 0), np.nanstd(n * np.nan)  # dense
np.sum(x, 0, out=np.empty(7)), np.nanmean(n, 1, out=np.empty(60, "f4")), np.add(x, y, out=np.empty((60, 7)))
np.add.reduce(x), np.multiply.reduce(x, 1), np.maximum.reduce(x, None), np.fmin.reduce(n), np.logical_or.reduce(i)
np.count_nonzero(x), np.count_nonzero(n, 0), np.count_nonzero(t, (1, 2), keepdims=True)
np.average(x), np.average(x, 0, k), np.average(i, 1, v * v, True), np.average(f, None, abs(A), keepdims=True)
np.average(t, (2, 0), np.arange(40).reshape(4, 10)), np.average(x, 1, returned=True)
np.trace(x), np.trace(i, -3), np.trace(t, 1, 2, 0), np.linalg.trace(t), x.trace(dtype="f4")
"""
