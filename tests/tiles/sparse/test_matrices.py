"""The encodings of sparse matrices, their kernels, and the choice between them."""

import _arraystore_kernels as kernels
import numpy as np
import pytest
from scipy import sparse

from arraystore import InvalidError
from arraystore.model.selection import Points
from arraystore.model.values import Cells
from arraystore.tiles.goals import GOALS
from arraystore.tiles.sparse import csr, matrices
from tests.kernels.tiles import Tile, outer, random_axis
from tests.tiles.samples import random_bits
from tests.tiles.sparse.matrices import csr_of, product
from tests.tiles.sparse.test_sparse import scattered
from tests.tiles.twins import decode_sparse

NAMES = {encoding.ID: name for name, encoding in matrices.ENCODINGS.items()}


@pytest.fixture(params=matrices.ENCODINGS)
def name(request):
    return request.param


def listed(coords, values, item):
    order = np.lexsort(coords[::-1])
    return coords[:, order].tobytes(), values.view(f"V{item}")[order].tobytes()


def check_round_trip(cells, encoded):
    item = cells.values.itemsize
    expected = listed(cells.coords, cells.values, item)
    assert listed(*decode_sparse(encoded), item) == expected
    assert listed(*Tile(encoded, cells.values.dtype).collect(outer(*[range(2**62)] * 2)), item) == expected


@pytest.mark.parametrize("option", [*matrices.ENCODINGS, "auto", "size"])
@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "f8", "c16"])
def test_every_bit_survives(option, dtype):
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (256, 257), (2, 10**5), (3, 10**6), (9, 10**9), (2, 2**62), (2**62, 2**33), (10**9, 1)]
    for shape, count in zip(shapes, [1, 3000, 12_000, 900, 900, 200, 200, 200], strict=True):
        cells = scattered(rng, shape, count, dtype, ordered=rng.random() < 0.5)
        if rng.random() < 0.5:
            cells = Cells(cells.coords, cells.values[rng.integers(0, 5, len(cells)) % len(cells)])
        encoded = matrices.encode(cells, option)
        assert option in GOALS or NAMES[encoded.header.encoding] == option
        check_round_trip(cells, encoded)
        some = cells.take(rng.integers(0, len(cells), 30))
        assert Tile(encoded, dtype).read(Points(some.coords)).tobytes() == some.values.tobytes()


@pytest.mark.parametrize(("distinct", "width"), [(1, 1), (256, 1), (257, 2), (65_536, 2), (65_537, 4)])
def test_codes_widen_with_the_table(distinct, width):
    count = 70_000
    cells = Cells(np.array(divmod(np.arange(count), 250)), np.arange(count) % distinct + 0.5)
    plain, indexed = (matrices.encode(cells, name) for name in ("csr", "csr-vi"))
    assert indexed.header.meta_size == 8 * distinct
    assert round((len(plain.data) - len(indexed.data)) / count) == 8 - width
    check_round_trip(cells, indexed)


@pytest.mark.parametrize("shape", [(300, 100), (6, 20_000), (9000, 5)], ids=str)
def test_gathers_and_rows(name, shape):
    rng = np.random.default_rng(1)
    cells = scattered(rng, shape, 12_000, "Q", ordered=True)
    tile, model = Tile(matrices.encode(cells, name), "Q"), np.zeros(shape, "Q")
    model[tuple(cells.coords)] = cells.values
    for _ in range(8):
        axes = [random_axis(rng, 0, length) for length in shape]
        assert np.array_equal(tile.read(outer(*axes)), model[np.ix_(*axes)])
        expected = sparse.csr_array(model[axes[0]])
        pointers, columns, values = csr_of(tile, shape, outer(*axes).axes[0])
        assert np.array_equal(pointers, expected.indptr)
        assert np.array_equal(columns, expected.indices)
        assert np.array_equal(values, expected.data)
    coords = np.array([rng.integers(0, length, 300) for length in shape])
    assert np.array_equal(tile.read(Points(coords)), model[tuple(coords)])


@pytest.mark.parametrize(("dtype", "weights"), [("f", "f"), ("d", "d"), ("i2", "d")])
def test_products_are_exact_on_whole_numbers(name, isa, dtype, weights):
    rng = np.random.default_rng(2)
    for shape, count, most in [
        ((40, 900), 15_000, 9),
        ((5, 30_000), 300, 9),
        ((2, 140_000), 3, 9),
        ((30, 90), 900, 999),
    ]:
        coords = scattered(rng, shape, count, "B", ordered=True).coords
        cells = Cells(coords, rng.integers(1, most, coords.shape[1]).astype(dtype))
        tile, model = (
            Tile(matrices.encode(cells, name), dtype),
            sparse.csr_array((cells.values, coords), shape, "d"),
        )
        for vectors in (1, 63) if shape[1] < 1000 else (1, 2):
            v, u = (rng.integers(-4, 5, (length, vectors), "i1").astype(weights) for length in shape[::-1])
            assert np.array_equal(product(tile, shape, 1, v), model @ v)
            assert np.array_equal(product(tile, shape, 0, u), model.T @ u)
            assert np.array_equal(product(tile, shape, 0, u, (1, 4)), model[1:4].T @ u[1:4])
            assert np.array_equal(product(tile, shape, 1, v, (0, 1))[:2], [(model @ v)[0], [0] * vectors])


def test_empty_rows_and_width_cost_nothing(name):
    coords = np.array([np.repeat([5, 10**9 - 1], 500), np.tile(np.arange(500) * 3 + 10**9 - 2000, 2)])
    cells = Cells(coords, np.ones(1000, "u1"))
    assert matrices.encode(cells, name).nbytes < {"csr": 2200, "csr-vi": 2200}.get(name, 8000)


def test_the_choice_follows_the_cells_and_the_workload():
    rng = np.random.default_rng(3)

    def chosen(cells, option="auto"):
        return NAMES[matrices.encode(cells, option).header.encoding]

    noise = scattered(rng, (100, 3000), 20_000, "d", ordered=True)
    counts = Cells(noise.coords, rng.integers(1, 50, len(noise)).astype("d"))
    levels = Cells(noise.coords, rng.integers(1, 600, len(noise)).astype("d"))
    by_columns = noise.take(np.lexsort(noise.coords))
    tall = scattered(rng, (3000, 100), 20_000, "d", ordered=True)
    assert [chosen(noise), chosen(counts), chosen(levels)] == ["csr", "csr-vi", "csr-vi"]
    assert chosen(levels, "products") == "csr"
    assert [chosen(tall.take(np.lexsort(tall.coords))), chosen(by_columns, "rows")] == ["csc", "csr"]
    assert chosen(tall, "size") == "csc"
    assert chosen(scattered(rng, (10**6, 10**6), 5000, "d", ordered=True)) == "coo"
    for cells in (noise, counts, levels, tall):
        least = min(matrices.encode(cells, name).nbytes for name in matrices.ENCODINGS)
        assert matrices.encode(cells, "size").nbytes <= least


def test_bad_cells_are_refused():
    with pytest.raises(InvalidError, match="twice"):
        matrices.encode(Cells(np.ones((2, 2), np.int64), np.ones(2)), "csr")
    with pytest.raises(InvalidError, match="rank 3"):
        matrices.encode(Cells(np.ones((3, 1), np.int64), np.ones(1)), "csc")


def test_every_changed_byte_raises_or_gives_a_result(name):
    rng, shape, refused = np.random.default_rng(4), (6, 700), 0
    coords = scattered(rng, shape, 14, "B", ordered=True).coords
    tile = Tile(matrices.encode(Cells(coords, random_bits(rng, np.dtype("f"), coords.shape[1])), name), "f")
    sound, weights = tile.payload, [np.ones((length, count), "f") for length in shape for count in (1, 2)]
    calls = [
        lambda: tile.collect(outer(*map(range, shape))),
        lambda: tile.read(Points(coords)),
        lambda: csr_of(tile, shape, range(6)),
        *(lambda v=v: product(tile, shape, shape.index(len(v)), v) for v in weights),
    ]
    for at in range(24, len(sound)):
        for byte in (0, 255):
            tile.payload = sound[:at] + bytes([byte]) + sound[at + 1 :]
            for call in calls:
                try:
                    call()
                except kernels.Malformed:
                    refused += 1
    assert refused > 100


@pytest.mark.parametrize("dtype", ["f", "d", "i2"])
def test_small_counts_are_their_own_codes(isa, dtype):
    rng, shape = np.random.default_rng(5), (12, 9000)
    coords = scattered(rng, shape, 5000, "B", ordered=True).coords
    values = rng.integers(1, 256, coords.shape[1]).astype(dtype)
    for last in [255, 256, -1, *([1.5, -0.0, np.nan] if dtype != "i2" else [])]:
        values[-1] = last
        encoded = matrices.encode(Cells(coords, values), "auto")
        assert encoded.shared.endswith(np.arange(256, dtype=dtype).tobytes()) == (last == 255)
        check_round_trip(Cells(coords, values), encoded)
        for v in (rng.integers(-4, 5, (9000, 1)).astype(kind) for kind in "fd"):
            expected = sparse.csr_array((values, coords), shape, "d") @ v
            np.testing.assert_array_equal(product(Tile(encoded, dtype), shape, 1, v), expected)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "u4", "i8"])
def test_only_whole_numbers_from_1_to_255_are_their_own_codes(dtype):
    values = (np.arange(3000) % 255 + 1).astype(dtype)
    indexed = csr.index_counts(values)
    assert np.array_equal(indexed.codes, values) and indexed.table == np.arange(256, dtype=dtype).tobytes()
    others = [-0.0, 1.5, -1, np.nan, np.inf, 2.0**23 + 1, 2.0**52 + 1] if dtype[0] == "f" else [-1, -255]
    for other in [0, 256, 257, *others]:
        with np.errstate(over="ignore"):
            values[2999] = np.array(other).astype(dtype)
        assert csr.index_counts(values) is None, other
