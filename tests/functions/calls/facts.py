CALLS = """
np.shape(t), np.ndim(t), np.size(t), np.size(t, 1), t.size, t.itemsize, t.nbytes
np.iscomplexobj(x), np.isrealobj(x), np.can_cast(f, "f8"), np.result_type(f, i).name, np.common_type(f).__name__
x.item(9), x.item(3, 2), x.item((-1, 2)), float(x.sum()), int(i.max()), complex(v[2]), f"{(x * x).sum():.3f}"
np.from_dlpack(u), np.from_dlpack(u, copy=False), np.from_dlpack(u * 2, copy=True)
x.toarray() if hasattr(x, "toarray") else x, t.mT, t.transpose(1, 0, 2), x.reshape(7, -1), t.flatten(), x.dot(v)
"""
