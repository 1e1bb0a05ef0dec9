CALLS = """
np.gradient(x), np.gradient(i, 0.5, axis=0, edge_order=2), np.gradient(u, np.arange(60) * 2)
np.gradient(f, np.arange(60.0) ** 1.5, 3, edge_order=2), np.gradient(n, np.cumsum(abs(v) + 1), axis=-1)
np.cumsum(x, 0), np.cumsum(x, 1), np.cumsum(i), np.cumsum(b, 0), t.cumsum(1, "f4"), np.cumsum(x.T, 1)
np.cumsum(x, 0)[[50, 3, 4, 31]], np.cumsum(x, 0)[::-1], np.cumsum(u)[5::23], np.cumsum(x, 0).sum(0)
np.cumsum((x * 1)[:0], 0), np.cumsum(np.ones_like(u)), np.cumsum(np.ones_like(x), 0) * x
np.cumprod(x + 1, 0), np.cumprod(i | 1), np.nancumprod(n + 1, 1), np.maximum.accumulate(x)
np.nancumsum(n, 0), np.cumulative_sum(x, axis=0, include_initial=True), np.cumulative_prod(v, include_initial=True)
np.diff(x), np.diff(i, 2, 0), np.diff(b, axis=0), np.diff(t, 0), np.diff(u, prepend=0, append=[1, 2]), np.diff(v, 9)
np.diff(i, 20, 0), np.diff(b, 3), np.diff((x * 1)[:0], 2, 0), np.diff(x, 7)
np.lib.stride_tricks.sliding_window_view(x, 9, 0), np.lib.stride_tricks.sliding_window_view(x, (3, 2))[::7, 1]
[f(np.lib.stride_tricks.sliding_window_view(x, 9, 0), -1) for f in (np.sum, np.mean, np.std, np.max, np.any, np.prod)]
[f(np.lib.stride_tricks.sliding_window_view(n, 3, 0), -1) for f in (np.nanmean, np.nanvar, np.nanmin, np.min)]
[f(np.lib.stride_tricks.sliding_window_view(i, (4, 2)), (2, 3)) for f in (np.sum, np.min, np.var)]
[np.lib.stride_tricks.sliding_window_view(t, width, 1).mean(-1)[::-2] for width in (1, 2, 6)]
(np.lib.stride_tricks.sliding_window_view(x, 25, 0).T[:, 1:, ::3] ** 2).sum((0, 1))
np.lib.stride_tricks.sliding_window_view(u, 7) @ v, np.lib.stride_tricks.sliding_window_view(u, 5).var(1)[[40, 2]]
"""
