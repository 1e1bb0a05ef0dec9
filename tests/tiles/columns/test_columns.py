"""Every form of column group, through every kernel."""

import numpy as np
import pytest

from arraystore.model.selection import Points
from arraystore.tiles.columns import describe
from tests.kernels.tiles import Tile, outer, random_axis
from tests.tiles.columns.forms import FORMS, ROWS, encoded_table, planned, table
from tests.tiles.samples import DTYPES, encode_dense, random_bits
from tests.tiles.twins import decode_dense

every_table = pytest.mark.parametrize("name", [*FORMS, "all"])


def tile_of(name):
    return table(name), Tile(encoded_table(name), "d", table(name).shape)


def assert_lossless(matrix, encoded):
    assert decode_dense(encoded) == matrix.tobytes()
    tile = Tile(encoded, matrix.dtype, matrix.shape)
    assert tile.read(outer(*map(range, matrix.shape))).tobytes() == matrix.tobytes()
    return tile


def assert_near(got, a, b):
    assert (abs(got - a @ b) <= 1e-12 * (abs(a) @ abs(b))).all()


@pytest.mark.parametrize("name", FORMS)
def test_the_data_decides_the_form(name):
    assert describe(encoded_table(name).shared) == {FORMS[name]: 1}


def test_one_tile_holds_many_forms_and_pages():
    assert len(describe(encoded_table("all").shared)) >= 7
    assert len(encoded_table("all").bounds) > 5


@every_table
def test_reads(isa, name):
    rng = np.random.default_rng(0)
    matrix = table(name)
    tile = assert_lossless(matrix, encoded_table(name))
    for _ in range(8):
        axes = [random_axis(rng, 0, length) for length in matrix.shape]
        assert tile.read(outer(*axes)).tobytes() == matrix[np.ix_(*axes)].tobytes()
    coords = np.array([rng.integers(0, length, 2000) for length in matrix.shape])
    assert tile.read(Points(coords)).tobytes() == matrix[tuple(coords)].tobytes()


@every_table
def test_kernels_run_without_decoding(isa, name):
    rng = np.random.default_rng(1)
    matrix, tile = tile_of(name)
    for rows in [range(ROWS), range(1037, 9001), range(5, 6), np.flatnonzero(rng.random(3000) < 0.9)]:
        part = matrix[rows]
        for left, model in [(False, part.T), (True, part)]:
            for precision in "df":
                vectors = rng.standard_normal((2, len(model))).astype(precision)
                assert_near(tile.multiply(vectors, left=left, rows=rows), vectors, model)
                assert tile.decoded == 0
        for axis in (0, 1):
            for greatest, expected in [(True, part.max(axis)), (False, part.min(axis))]:
                assert np.array_equal(tile.extremes(axis, greatest=greatest, rows=rows), expected)
                assert tile.decoded == 0
        assert_near(tile.gram(rows), part.T, part)


def test_a_gram_of_many_lone_columns_is_left_to_blas():
    matrix = np.random.default_rng(2).integers(0, 200, (2000, 130)).astype("d")
    tile = Tile(planned(matrix), "d", matrix.shape)
    assert tile.gram() is None
    assert np.array_equal(np.concatenate([np.arange(*pair) for pair in tile.left_over]), np.arange(2000))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_bits_survive_in_any_form(dtype):
    rng = np.random.default_rng(3)
    top = 1 << 8 * min(dtype.itemsize, 8) - 1
    # As floats these are 0.0, -0.0, a denormal and NaNs with three payloads; as integers, the extremes.
    bits = np.array([0, top, 1, top - 1, top - 2, 2 * top - 1], f"u{min(dtype.itemsize, 8)}")
    values = np.concatenate([bits.view(dtype), random_bits(rng, dtype, 2)])
    if dtype.kind == "b":
        values = np.array([False, True, True])
    elif dtype.kind == "f":
        values[-2:] = np.inf, -np.inf
    rows = np.arange(6000)
    kinds = rng.integers(0, len(values), len(rows))
    for form, codes in [
        ("constant", rows * 0 + 1),
        ("runs", rows // 500 % len(values)),
        ("offsets", kinds * (rng.random(len(rows)) < 0.1)),
        ("ddc1", kinds),
    ]:
        matrix = values[np.column_stack([codes, (codes + 1) % len(values), codes])]
        encoded = encode_dense(matrix, "columns")
        assert_lossless(matrix, encoded)
        if dtype.itemsize <= 8:
            assert_lossless(matrix, encoded := planned(matrix))
            assert describe(encoded.shared) == {form: 1}


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["offsets", "runs", "ddc1", "uncompressed"])
def test_tiles_that_are_not_finite_are_decoded_and_follow_numpy(name, odd):
    matrix = table(name)[:4000].copy()
    matrix[77, 0] = odd
    tile = assert_lossless(matrix, planned(matrix))
    for left, model in [(False, matrix.T), (True, matrix)]:
        for weight in (0.0, 1.0):
            with np.errstate(invalid="ignore"):
                expected = (weight * model).sum(axis=0)
            np.testing.assert_allclose(
                tile.multiply(np.full((1, len(model)), weight), left=left)[0], expected
            )
            assert tile.decoded == 1
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(tile.gram(), np.einsum("ij,ik->jk", matrix, matrix))
    for axis in (0, 1):
        np.testing.assert_array_equal(tile.extremes(axis, greatest=True), matrix.max(axis))
        np.testing.assert_array_equal(tile.extremes(axis, greatest=False), matrix.min(axis))


@pytest.mark.parametrize("form", ["runs", "exceptions"])
def test_runs_and_gaps_beyond_65535_rows(isa, form):
    column = np.zeros(200_000)
    if form == "runs":
        column[70_000:140_000] = 2.5
    else:
        column[[0, 32_767, 32_768, 65_535, 65_536, 199_999]] = 2.5
    encoded = planned(column[:, None])
    assert describe(encoded.shared) == {form: 1}
    assert encoded.nbytes < 200
    tile = assert_lossless(column[:, None], encoded)
    weights = np.arange(200_000.0)
    assert tile.multiply(weights[None], left=True).item() == weights @ column
    assert np.array_equal(tile.multiply(np.array([[2.0]]), left=False)[0], 2 * column)


@pytest.mark.parametrize(
    ("count", "form", "width"),
    [(256, "ddc1", 1), (257, "ddc2", 2), (65_536, "ddc2", 2), (65_537, "uncompressed", 8)],
)
def test_codes_widen_above_256_and_65536_values(count, form, width):
    rng = np.random.default_rng(4)
    matrix = np.tile(rng.permutation(count) + 0.5, 12)[:, None]
    encoded = encode_dense(matrix, "dictionary")
    assert len(encoded.data) == width * matrix.size
    assert_lossless(matrix, encoded)
    encoded = planned(matrix)
    assert_lossless(matrix, encoded)
    # A sample cannot tell 65,536 values from a few more, so the planner may not count them.
    assert set(describe(encoded.shared)) in ([{form}, {"uncompressed"}] if count == 65_536 else [{form}])
