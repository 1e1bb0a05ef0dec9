CALLS = """
np.dot(x, v), np.dot(t, t[0].T), np.dot(x[:5, :6], t), np.dot(v, 2)
np.matmul(t, np.moveaxis(t, 1, 2)), np.linalg.matmul(np.expand_dims(t, 1), A[:12].reshape(3, 4, 7))
t.astype("i1") @ np.moveaxis(t, 1, 2).astype("f2")  # dense
t @ v[:4], v[:6] @ t, A[:20, :6].reshape(10, 2, 6) @ t, t.T @ A[:10]
np.vecdot(x, y), np.vecdot(x, v), np.vecdot(f, f, axis=0, keepdims=True), np.linalg.vecdot(t, t[:1], axis=-2)
np.vecdot(i, i), np.vecdot(b, b), np.vecdot(x * (1 + 2j), y), np.vecdot(i, i, dtype="f8")
np.matvec(t, t[:, 0]), np.matvec(x, y), np.vecmat(t[:, :, 0] * 1j, t), np.vecmat(u, x)
np.inner(x, y), np.inner(t, v[:4]), np.inner(k, k), np.inner(2, v)
np.outer(u, v), np.outer(i, k[:3]), np.linalg.outer(v, A[0])
np.vdot(x, y), np.vdot(x * 1j, y.T), np.vdot(i, A), np.outer(v, v)
np.tensordot(x, y), np.tensordot(x, y, (0, 0)), np.tensordot(t, t, ([0, 2], [0, -1])), np.tensordot(v, i, 0)
np.linalg.tensordot(t, A[:6, :4]), np.tensordot(t, x[:6], (1, 0)), np.tensordot((x * 1)[:0], A[:0], (0, 0))
np.einsum("ij->", x), np.einsum("ij->j", i), np.einsum("ba", x), np.einsum("ii", (x * 1)[:7])
np.einsum("iji->ji", (t * 1)[:4])
np.einsum("ij,ij->i", x, y), np.einsum("ij,ij->j", n, A), np.einsum("ij,ik", f, f), np.einsum("ij,kj->ki", x, A)
np.einsum("...j,...j", t, t[0]), np.einsum("i...,i->...", t, u[:10]), np.einsum("bij,bik->kbj", t, t)
np.einsum("ij,jk->", x, y.T, optimize=True), np.einsum("ij,ji->i", x, y.T), np.einsum("ij,ij->ij", x, y[:1])
np.einsum(t, [0, 1, 2], x[:10], [0, 3], [3, 2]), np.einsum("i,ij,j", u, x, v, optimize="greedy")
np.einsum("ij,j->i", b, b[0]), np.einsum("ij,ij->j", x, y, dtype="i8", casting="unsafe")
"""
