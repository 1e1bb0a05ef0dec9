import itertools

import _arraystore_kernels as kernels
import numpy as np
import pytest
import scipy.sparse as sp

import arraystore
from arraystore import ops
from arraystore.ops.matrices.sparse import density
from arraystore.ops.matrices.sparse.panels import Panel
from tests.ops.stored import assert_nothing_reserved, assert_same, interrupt, whole


def scattered(shape, count, seed=0, dtype="d"):
    rng = np.random.default_rng(seed)
    coords = tuple(rng.integers(0, length, count) for length in shape)
    return sp.coo_array((rng.choice([-2, -1, 1, 2], count).astype(dtype), coords), shape=shape)


def planted(shape, seed=0):
    """A full tile and a half-full one on a thin background."""
    model = scattered(shape, shape[0] * 3, seed).toarray()
    model[:256, :256] = whole((256, 256), seed=seed)
    model[256:500, 256:512] = whole((244, 256), seed=seed + 1).clip(0, 1)
    return model


def assert_sparse(result, expected):
    assert type(result) is sp.csr_array and (result.shape, result.dtype) == (expected.shape, expected.dtype)
    expected = sp.csr_array(expected)
    expected.sum_duplicates()
    expected.eliminate_zeros()
    for part in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(result, part), getattr(expected, part))


def test_every_kind_of_operand(fast_path, layout):
    a, b = scattered((45, 38), 300).toarray(), scattered((38, 131), 700, 1).toarray()
    x = arraystore.save(fast_path, sp.csr_array(a), name="a", layout=layout)
    y = arraystore.save(fast_path, sp.csc_array(b), name="b", layout=layout)
    dense = arraystore.save(fast_path, b, name="dense", layout=layout)
    with x.transaction():
        for target in (x, a):
            target[3:20, 2:9] = 3
            target[::7, 5] = 0
        assert_sparse(ops.matmul(x, y), a @ b)
    assert_sparse(ops.matmul(y.T, x.T), b.T @ a.T)
    assert_sparse(ops.matmul(x.T, x), a.T @ a)
    assert_same(ops.matmul(x, dense), a @ b)
    assert_same(ops.matmul(dense.T, x.T), b.T @ a.T)
    assert_same(ops.matmul(x.T, a[:, ::-2]), a.T @ a[:, ::-2])
    assert_same(ops.matmul(np.asfortranarray(a), y), a @ b)
    assert_same(ops.matmul(sp.csr_matrix(a), dense), a @ b)
    stored = ops.matmul(x, y, out=fast_path, name="c", layout=layout)
    assert stored.sparse and stored.nnz == np.count_nonzero(a @ b)
    assert_sparse(stored[...], a @ b)
    assert_same(ops.matmul(x, dense, out=fast_path, name="d")[...], a @ b)
    assert_same(ops.matmul(a, y, out=fast_path, name="e", tile=(7, 5))[...], a @ b)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
def test_scipy_formats_are_left_as_they_are(fast_path, form):
    a, b = scattered((20, 30), 200), scattered((30, 20), 200, 1)
    x, given = arraystore.save(fast_path, a), b.copy().asformat(form)
    count = given.nnz
    assert_sparse(ops.matmul(x, given), a @ b)
    assert_sparse(ops.matmul(given, x), b @ a)
    assert given.nnz == count


@pytest.mark.parametrize("options", [{}, {"layout": "atmatrix"}])
def test_dense_and_sparse_tiles_together(fast_path, options):
    a, b = planted((700, 600)), planted((600, 900), 5)
    x = arraystore.save(fast_path, sp.csr_array(a), name="a", **options)
    y = arraystore.save(fast_path, sp.csr_array(b), name="b", **options)
    assert_sparse(ops.matmul(x, y), a @ b)
    assert_sparse(ops.matmul(y.T, x.T), b.T @ a.T)
    assert_same(ops.matmul(x, b[:, :77]), a @ b[:, :77])
    assert_same(ops.matmul(a[:77], y), a[:77] @ b)


@pytest.mark.parametrize("value", [0, 7])
@pytest.mark.parametrize("options", [{}, {"layout": "atmatrix"}])
def test_cells_written_over_dense_tiles(fast_path, options, value):
    a = np.ones((150, 140), "i2")
    a[::5, ::3] = 0
    x = arraystore.save(fast_path, a, sparse=True, **options)
    assert_sparse(ops.matmul(x, x.T), a.astype(int) @ a.T)
    x[[3, 5, 149], [4, 0, 139]] = a[[3, 5, 149], [4, 0, 139]] = value
    assert_sparse(ops.matmul(x, x.T), a.astype(int) @ a.T)


@pytest.mark.parametrize("dtype", ["f", "l", "D"])
@pytest.mark.parametrize(("read", "write", "term"), [(0.001, 0, 1e6), (0.001, 0, 0), (2, 2, 1e6)])
def test_any_thresholds_give_the_product(fast_path, monkeypatch, dtype, read, write, term):
    for name, value in [("READ_DENSITY", read), ("WRITE_DENSITY", write), ("TERM", term), ("LEAST_SHIFT", 5)]:
        monkeypatch.setattr(density, name, value)
    a, b = (scattered(shape, 900, dtype=dtype).tocsr() for shape in [(100, 90), (90, 141)])
    a = a * (1 + 2j) if dtype == "D" else a
    x = arraystore.save(fast_path, a)
    assert_sparse(ops.matmul(x, b), a @ b)
    assert_same(ops.matmul(x, b.toarray()), a @ b.toarray())


@pytest.mark.parametrize("isa", range(kernels.best_isa() + 1))
def test_every_instruction_set(fast_path, isa):
    a = planted((520, 530))
    x = arraystore.save(fast_path, sp.csr_array(a))
    kernels.use_isa(isa)
    try:
        assert_sparse(ops.matmul(x, x.T), a @ a.T)
    finally:
        kernels.use_isa(kernels.best_isa())


def test_a_repeated_product_follows_every_write(fast_path):
    model = scattered((300, 300), 2000).tolil()
    x = arraystore.save(fast_path, model)

    def check(x):
        for _ in range(2):
            assert_sparse(ops.matmul(x, x), model @ model)
            assert_sparse(ops.matmul(x.T, x), model.T @ model)

    check(x)
    x[5, 7] = model[5, 7] = 9
    check(x)
    with x.transaction():
        for value in (2, 3):
            x[7, 1] = model[7, 1] = value
            check(x)


def test_planted_tiles_become_dense_while_there_is_room():
    panel = Panel.of_scipy(sp.csr_array(planted((1024, 1024))), np.dtype("d"))
    choice = density.choose(panel, panel, 1 << 30)
    assert np.argwhere(choice.a_dense).tolist() == [[0, 0]]
    assert np.argwhere(choice.b_dense).tolist() == [[0, 0], [1, 1]]
    assert np.argwhere(density.choose(panel, panel, 600_000).b_dense).tolist() == [[0, 0]]


def test_the_estimate_is_near_the_density_of_a_random_product():
    a = abs(scattered((1024, 1024), 20_000).tocsr())
    panel = Panel.of_scipy(a, a.dtype)
    found = ((a @ a).toarray() != 0).reshape(4, 256, 4, 256).mean(axis=(1, 3))
    np.testing.assert_allclose(density.choose(panel, panel, 0).estimate, found, rtol=0.05)


@pytest.mark.parametrize(
    ("stored", "given", "result"),
    [
        *zip("?bBhHiIlLfdFD", itertools.repeat(None), "?lLlLlLlLfdFD"),
        ("?", "l", "l"),
        ("f", "d", "d"),
        ("l", "b", "b"),
    ],
)
def test_dtypes(fast_path, stored, given, result):
    a = abs(scattered((30, 300), 4000).toarray() * 4).astype(stored)
    x, wide = arraystore.save(fast_path, sp.csr_array(a)), a.real.astype("l")
    expected = (wide @ wide.T).astype(result)
    assert_sparse(ops.matmul(x, x.T, dtype=given), expected)
    assert_sparse(ops.matmul(x, x.T, out=fast_path, dtype=given, name="c")[...], expected)
    assert_same(ops.matmul(x, a.T, dtype=given), expected)


def test_zeros_never_meet_nan_or_infinity(fast_path):
    a = planted((520, 520))
    a[3, 7], a[100, 200], a[300, 400], a[510, 9] = np.inf, np.nan, -np.inf, np.inf
    finite, odd = sp.csr_array(planted((520, 520), 3)), sp.csr_array(a)
    x, y = arraystore.save(fast_path, finite, name="a"), arraystore.save(fast_path, odd, name="b")
    assert_sparse(ops.matmul(x, y), finite @ odd)
    assert_sparse(ops.matmul(y, x), odd @ finite)
    assert_same(ops.matmul(x, a[:, :40]), finite @ a[:, :40])
    assert_same(ops.matmul(y, finite[:, :40].toarray()), odd @ finite[:, :40].toarray())


@pytest.mark.parametrize(
    "shapes",
    [((0, 3), (3, 2)), ((2, 3), (3, 0)), ((7, 0), (0, 7)), ((5,), (5,)), ((3,), (3, 50)), ((50, 3), (3,))],
)
def test_empty_shapes_and_vectors(fast_path, shapes):
    a, b = map(whole, shapes)
    x, y = (arraystore.save(fast_path, sp.coo_array(m), name=name) for name, m in [("a", a), ("b", b)])
    stored = ops.matmul(x, y, out=fast_path, name="c")[...]
    for result in (ops.matmul(x, y), ops.matmul(sp.coo_array(a), y), ops.matmul(x, sp.csr_array(b)), stored):
        assert sp.issparse(result) == (np.ndim(a @ b) > 0)
        assert_same(result.toarray() if sp.issparse(result) else result, a @ b)
    assert_same(ops.matmul(x, b), a @ b)
    assert_same(ops.matmul(a, y, out=fast_path, name="d", fill_value=7)[...], np.asarray(a @ b))


@pytest.mark.parametrize("count", [50_000, 200_000])
def test_few_terms_in_wide_rows(fast_path, count):
    a, b = scattered((300, 30_000), 600).tocsr(), scattered((30_000, 100_000), count, 1).tocsr()
    assert_sparse(ops.matmul(arraystore.save(fast_path, a), b), a @ b)


@pytest.mark.parametrize("options", [{}, {"layout": "atmatrix"}])
def test_cost_follows_the_entries(fast_path, options):
    small, side = scattered((200, 200), 900).tocsr().tocoo(), 10**9
    names = np.sort(np.random.default_rng(0).choice(side, 200, replace=False))
    huge = sp.coo_array((small.data, (names[small.row], names[small.col])), shape=(side, side))
    x = arraystore.save(fast_path, huge, **options)
    for name, other, expected in [("a", x, small @ small), ("b", huge.T, small @ small.T)]:
        c = ops.matmul(x, other, out=fast_path, name=name)
        assert c.shape == (side, side) and c.nnz == expected.count_nonzero()
        found = expected.tocoo()
        values = c._view().take(np.stack([names[found.row], names[found.col]]))
        assert_same(values, found.data)


@pytest.mark.slow
def test_operands_and_results_beyond_the_budget(fast_path):
    a, dense = scattered((9000, 9000), 40_000).tocsr(), whole((9000, 70))
    x, y = arraystore.save(fast_path, a, name="a"), arraystore.save(fast_path, dense, name="b")
    arraystore.configure(memory="4MiB")
    assert_sparse(ops.matmul(x, x, out=fast_path, name="c")[...], a @ a)
    assert_sparse(ops.matmul(x.T, a.tocsc()), a.T @ a)
    assert_sparse(ops.matmul(a, x.T), a @ a.T)
    assert_same(ops.matmul(x, y, out=fast_path, name="d")[...], a @ dense)
    assert_same(ops.matmul(y.T, x, out=fast_path, name="e", tile=(35, 1000))[...], dense.T @ a)
    few = scattered((9000, 9000), 300, 1)  # so that scattered rows are fetched, and added to
    assert_same(ops.matmul(few, y), few @ dense)
    assert_nothing_reserved()


@pytest.mark.parametrize("dense", [False, True])
def test_an_interrupted_product_leaves_nothing(fast_path, dense):
    x, calls = arraystore.save(fast_path, scattered((3000, 3000), 9000)), []
    other = whole((3000, 5)) if dense else x
    with pytest.raises(KeyboardInterrupt):
        ops.matmul(x, other, out=fast_path, name="c", progress=interrupt)
    assert_nothing_reserved()
    assert list(arraystore.Store(fast_path)) == ["data"]
    ops.matmul(x, other, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1] > 0


def test_bad_arguments(fast_path):
    a = scattered((3, 4), 5)
    x = arraystore.save(fast_path, a)
    for call, message in [
        (lambda: ops.matmul(x, a), r"\(3, 4\) and \(3, 4\)"),
        (lambda: ops.matmul(x, scattered((4, 2, 2), 3)), "matrices and vectors"),
        (lambda: ops.matmul(a, a.T), "at least one stored"),
        (lambda: ops.matmul(x, x.T, dtype="e"), "SciPy lacks"),
        (lambda: ops.matmul(x, x.T, dtype=int), "cannot be taken as"),
    ]:
        with pytest.raises(arraystore.Error, match=message):
            call()


@pytest.mark.parametrize(("part", "value"), [("indices", 99), ("indices", -1), ("indptr", 99)])
def test_a_broken_scipy_matrix_is_refused(fast_path, part, value):
    x, b = arraystore.save(fast_path, sp.csr_array(np.ones((4, 4)))), sp.eye_array(4, format="csr")
    assert b.has_canonical_format
    getattr(b, part)[2] = value
    for pair in [(x, b), (b, x)]:
        with pytest.raises(kernels.Malformed):
            ops.matmul(*pair)
