CALLS = """
np.reshape(x, (-1, 3, 5))
np.reshape(x, (4, 105)).sum(0)
np.reshape(x, (5, 12, 1, 7)).mean(1)
np.reshape(t, (15, -1), order="F")
np.reshape(t, (60, 4))[[7, 59, 0, 7]]
np.reshape(x, (-1, 4))[::-3, 1:3]
np.reshape(u, (20, 3))[:, 1]
np.reshape(x, (-1, 4)) @ np.arange(4.0)
np.reshape(x.lazy()[:0] if hasattr(x, "lazy") else x[:0], (7, 0, 2))
np.ravel(i)
np.ravel(t, "F")[5:200]
np.ravel(x).sum()
np.ravel(x).argmax()
np.squeeze(np.expand_dims(x, (0, -1)), -1)
np.squeeze(np.reshape(u, (1, 6, 1, 10)))
np.atleast_1d(x.sum(), u)
np.atleast_2d(u)
np.atleast_3d(u, x, A)
np.transpose(t, (1, -1, 0))
np.moveaxis(t, [0, 1], [-1, 0])
np.rollaxis(t, 2)
np.swapaxes(a=t, axis1=0, axis2=2)
np.matrix_transpose(t)
np.linalg.matrix_transpose(x)
np.flip(t)
np.flip(x, 0).sum(0)
np.flip(x).sum(1)
np.fliplr(b)
np.flipud(x) + y
np.rot90(t, 3, (2, 0))
np.broadcast_to(v, (3, 60, 7))
np.broadcast_to(x, (2, 60, 7)).sum((0, 2))
np.broadcast_arrays(x, v, 2)
np.meshgrid(u, v, [1, 2])
np.meshgrid(u, v, indexing="ij", sparse=True)
np.unstack(t, axis=-1)
np.split(x, 3)
np.array_split(x, [5, 2, 9], axis=1)
np.array_split(u, 7)
np.hsplit(t, 2)
np.vsplit(x, [10])
np.dsplit(t, 4)
np.full_like(i, 2.5)
np.full_like(x, v, shape=(3, 7))
np.zeros_like(x, "i2")
np.ones_like(b) * x
np.empty_like(t).shape
"""
