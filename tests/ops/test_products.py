import _arraystore_kernels as kernels
import ml_dtypes
import numpy as np
import pytest

import arraystore
from tests import internals


@pytest.fixture
def save(fast_path, layout):
    return lambda values, **options: arraystore.save(
        fast_path, values, layout=layout, overwrite=True, **options
    )


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of the parts that products decode rather than multiply in place."""
    sizes, add = [], internals.find("product_of_decoded")

    def counted(self, state, part):
        sizes.append(part.values.size)
        add(self, state, part)

    internals.replace(monkeypatch, product_of_decoded=counted)
    return sizes


def whole(shape, dtype="d", seed=0):
    """Small whole numbers, whose products are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def assert_same(result, expected):
    assert type(result) is type(expected)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert result.flags.c_contiguous or result.flags.f_contiguous


def assert_products(x, model, widths=(None, 3, 11)):
    with np.errstate(invalid="ignore"):
        for width in widths:
            thin = () if width is None else (width,)
            v = whole((model.shape[-1], *thin), model.dtype, 1)
            u = whole((*thin, model.shape[max(model.ndim - 2, 0)]), model.dtype, 2)
            assert_same(x @ v, model @ v)
            assert_same(u @ x, u @ model)
            if model.ndim <= 2:
                assert_same(x.T @ u.T, model.T @ u.T)
                assert_same(v.T @ x.T, v.T @ model.T)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        ((1, 1), None),
        ((0, 3), None),
        ((3, 0), None),
        ((700, 37), None),
        ((70, 37), (16, 37)),
        ((70, 37), (70, 8)),
        ((70, 37), (32, 16)),
        ((3, 60_000), None),
        ((150_000, 2), None),
        ((1000,), (300,)),
        ((140_000,), None),
        ((5, 17, 13), None),
        ((5, 17, 13), (2, 9, 8)),
    ],
    ids=str,
)
def test_shapes_orders_and_tilings(save, order, shape, tile):
    model = whole(shape, "f")
    assert_products(
        save(model, order=order, tile=tile), model, (None, 3, 11) if model.size < 10**5 else (None, 9)
    )


@pytest.mark.parametrize("encoding", ["plain", "frame"])
def test_each_instruction_set(save, isa, encoding):
    model = whole((1500, 45))
    assert_products(save(model, encoding=encoding), model, (None, 0, 1, 8))


@pytest.mark.parametrize(
    ("stored", "operand", "result"),
    [
        *["???", "?bq", "bbq", "BBQ", "Bbq", "iiq", "Qqd", "eef", "bef", "Bff", "hff", "ifd", "qdd"],
        *["fdd", "dfd", "fqd", "?ff", "FfF", "fDD"],
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, "f"),
        ("d", ">f8", "d"),
    ],
)
def test_narrow_inputs_widen(save, stored, operand, result):
    rng = np.random.default_rng(0)
    model, v = rng.integers(60, 120, (40, 40)).astype(stored), rng.integers(60, 120, 40).astype(operand)
    x = save(model)
    assert_same(x @ v, model.astype(result) @ v.astype(result))
    assert_same(v @ x, v.astype(result) @ model.astype(result))


def test_large_integers_stay_exact(save):
    model = np.array([[2**60 + 1, 2], [-(2**60), 5]])
    assert_same(save(model) @ [1, 1], model @ [1, 1])


def test_dtype_can_be_chosen(save):
    model = np.array([[2**24, 1, 1]], "f")
    x, v = save(model), np.ones(3, "f")
    assert_same(np.matmul(x, v, dtype="d"), np.array([2.0**24 + 2]))
    assert_same(np.matmul([2.0], x, dtype="f"), 2 * model[0])
    for dtype in ("q", "?", "m8[s]"):
        with pytest.raises(arraystore.UnsupportedError):
            np.matmul(x, v, dtype=dtype)


def test_bad_operands_are_refused(save):
    x = save(whole((4, 3)))
    for operand in (np.ones(4), np.ones((2, 4, 3)), 2.0):
        with pytest.raises(arraystore.InvalidError, match="shapes"):
            x @ operand
    with pytest.raises(arraystore.UnsupportedError):
        x @ np.array(["a", "b", "c"])
    with pytest.raises(arraystore.UnsupportedError):
        save(np.zeros((4, 3), "M8[s]")) @ np.ones(3)


def test_operands_may_be_strided_unaligned_or_read_only(save):
    model = whole((30, 20))
    x = save(model)
    unaligned = np.frombuffer(b"\0" + whole(20).tobytes(), offset=1)
    for v in (whole(40)[::-2], np.broadcast_to(2.0, (20, 3)), np.asfortranarray(whole((20, 3))), unaligned):
        assert_same(x @ v, model @ v)


@pytest.mark.filterwarnings("error")
def test_nan_and_infinity_follow_numpy(save):
    model = whole((60, 20))
    model[3, 4], model[40, 4], model[7, 9] = np.inf, -np.inf, np.nan
    assert_products(save(model, tile=(16, 8)), model)


@pytest.mark.sampled
@pytest.mark.parametrize("fill", [0.0, -0.0, 2.0, np.nan, np.inf])
def test_unwritten_cells_count_as_the_fill_value(fast_path, layout, fill):
    x = arraystore.create(fast_path, (90, 40), "d", fill_value=fill, tile=(32, 20), layout=layout)
    model = np.full(x.shape, fill)
    assert_products(x, model)
    for key in [([5, 80, 81], [3, 39, 39]), np.s_[40:50, 10:30], np.s_[:20]]:
        x[key] = model[key] = 3
        assert_products(x, model)
    v = np.where(np.arange(40) == 7, np.inf, 1)
    with np.errstate(invalid="ignore"):
        assert_same(x @ v, model @ v)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize("tile", [None, (32, 16)], ids=str)
def test_hidden_values_never_reach_the_result(save, order, tile):
    model = whole((100, 30))
    keys = [([3, 50, 99], [0, 7, 29]), np.s_[20], np.s_[:, 5], np.s_[60:70, 10:20]]
    stored = model.copy()
    for key in keys:
        stored[key] = np.inf
    x = save(stored, order=order, tile=tile)
    for key in keys:
        x[key] = stored[key] = model[key]
        assert_products(x, stored, [None])
    assert_products(x, model)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("seed", range(3))
def test_random_writes_and_resizes_in_and_after_transactions(save, order, seed):
    rng = np.random.default_rng(seed)
    model = whole((80, 24))
    x = save(model, order=order, tile=[(16, 24), (80, 8), (32, 16)][seed])
    for step in range(6):
        with x.transaction():
            rows, cols = (slice(*sorted(rng.integers(0, n + 1, 2))) for n in model.shape)
            cells = tuple(rng.integers(0, n, 3) for n in model.shape)
            keys = [(rows, cols), rows, cells]
            for key in map(keys.__getitem__, rng.permutation(3)):
                x[key] = model[key] = rng.integers(9)
                assert_products(x, model, [None])
            if step % 2:
                x.resize(shape := tuple(int(n + rng.integers(-5, 6)) for n in model.shape))
                model = np.pad(model, (0, 5))[: shape[0], : shape[1]].copy()
                assert_products(x, model, [None])
        assert_products(x, model, [None, 9])


def test_a_huge_nearly_empty_matrix_costs_what_it_holds(fast_path, layout):
    size, rng = 10**6, np.random.default_rng(0)
    rows, cols = np.unique(rng.integers(200, size, (2, 50_000)), axis=1)
    values, v = whole(len(rows)), whole(size, seed=1)
    x = arraystore.create(fast_path, (size, size), "d", layout=layout)
    x[rows, cols] = values
    x[:100, :100] = 2
    right, left = np.bincount(rows, values * v[cols], size), np.bincount(cols, values * v[rows], size)
    right[:100] = left[:100] = 2 * v[:100].sum()
    assert_same(x @ v, right)
    assert_same(v @ x, left)
    assert_same(x @ np.column_stack([v, -v]), np.column_stack([right, -right]))


def test_many_vectors_and_a_tall_tile_fit_a_small_budget(save):
    model, v, u = whole((70_000, 4), "f"), whole((4, 64), "f"), whole((64, 70_000), "f")
    x = save(model)
    arraystore.configure(memory="8MB")
    assert_same(x @ v, model @ v)
    assert_same(u @ x, u @ model)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("order", ["row", "column"])
def test_results_repeat_to_the_bit_across_threads_and_budgets(save, order):
    rng = np.random.default_rng(0)
    x = save(rng.standard_normal((150_000, 12), "f"), order=order, tile=(20_000, 12))
    x[rng.integers(0, 150_000, 500), 3] = 0.1
    operands = [(rng.standard_normal((12, k), "f"), rng.standard_normal((k, 150_000), "f")) for k in (1, 9)]
    results = set()
    for memory, threads in [("1GB", 1), ("1GB", 4), ("6MB", 3), ("16MB", 2)]:
        arraystore.configure(memory=memory, threads=threads)
        results.add(b"".join((x @ v).tobytes() + (u @ x).tobytes() for v, u in operands))
    assert len(results) == 1


def test_long_single_precision_sums_stay_accurate(save):
    model = np.random.default_rng(0).random((500_000, 2), "f")
    np.testing.assert_allclose(
        np.ones(len(model), "f") @ save(model), model.sum(axis=0, dtype="d"), rtol=3e-7
    )


@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("tile", [None, (256, 16)], ids=str)
@pytest.mark.parametrize("layout", ["fragments"])  # rows straddle a tree's leaves, which are decoded
def test_clean_tiles_are_multiplied_without_decoding(save, decoded, monkeypatch, order, tile):
    model = whole((1000, 40), "f")
    x = save(model, order=order, tile=tile)
    with monkeypatch.context() as patch:
        patch.delattr(kernels, "gather")
        assert_products(x, model, (None, 8))
    assert decoded == []


@pytest.mark.parametrize("layout", ["fragments"])
def test_only_patched_rows_are_decoded(save, decoded):
    model, v = whole((5000, 40), "f"), whole(40, "f")
    x = save(model)
    x[[7, 4000], [1, 2]] = model[[7, 4000], [1, 2]] = 9
    assert_same(x @ v, model @ v)
    assert sum(decoded) <= 2 * 40
