CALLS = """
np.take(x, [5, -1, 400])
np.take(x, k, 1)
np.take(t, [[1, 0], [5, 5]], axis=1)
np.take(x, 3, 0)
np.take(x, i, 0, mode="wrap")
np.take(v, i, mode="clip")
np.take_along_axis(x, np.argsort(A, 1), 1)
np.take_along_axis(x, i, 0)
np.take_along_axis(x, k, None)
np.compress(u > 0, x, 0)
np.compress([0, 1, 1], x, axis=1)
np.delete(x, [3, -1, 3], 0)
np.delete(x, slice(1, None, 3))
np.delete(x, slice(5, 1, -1), 1)
np.delete(x, u > 0, 0)
np.repeat(x, 3, 0)
np.repeat(t, 2)
np.repeat(x, k, 0)
np.diagonal(x, -20)
np.diagonal(t, 1, 2, 0)
np.linalg.diagonal(t, offset=-1)
np.diag(x, 9)
np.diag(v, -2)
np.diag(u, 1)
np.triu(x, -30)
np.tril(t, 1)
np.triu(v)
(x * 1)[[3, 59, -2], [0, 6, 6]]
(x * 1)[np.ix_([3, 1], [0, 6, 2])]
(t * 1)[[[1], [9]], :, [0, 3, 3]]
(t * 1)[2:, [[1], [5]], [0, 3, 3]]
(t * 1)[1, None, :, [[0, 3]]]
(x * 1)[np.arange(60), k]
(x * 1)[u > 0, [2]]
(t * 1)[:, True, [1, 2]]
"""
