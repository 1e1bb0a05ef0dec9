CALLS = """
np.where(b, x, y)
np.where(b, x, 0), np.clip(x, -1, 1), np.clip(x, max=0.5), x.clip(None, 2)
np.round(x, 1), np.around(f), i.round(-1)
np.nan_to_num(n, nan=2.0), np.nan_to_num(n, True, 3.0)
np.astype(x, "f4"), x.astype(int, copy=False), np.copy(x), x.copy()
np.real(x * 1j), np.imag(x * 1j), np.angle(x * 1j, deg=True), np.iscomplex(x * 1j), (x * 1j).conj().imag
np.isposinf(1 / x), np.isneginf(-1 / x), np.isreal(x), np.sinc(x), np.i0(f), np.isclose(x, y, atol=0.5)
np.add.outer(u, v), np.multiply.outer(i, v, dtype="f4")
"""
