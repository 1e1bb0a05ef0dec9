"""ALTO and HiCOO pages, against their twins, the worked examples and damage."""

import copy

import _arraystore_kernels as kernels
import numpy as np
import pytest

from arraystore.model.selection import Points
from arraystore.model.values import Cells
from arraystore.tiles.registry import encode_sparse
from arraystore.tiles.sparse import coo
from arraystore.tiles.sparse.hicoo import block_bits
from indexes.keys import alto_pattern, hicoo_pattern, interleave, sort_order
from tests.format.reader.cursor import Cursor
from tests.format.reader.sparse import alto_keys, hicoo_parts
from tests.kernels.tiles import Tile, outer
from tests.tensors import EXAMPLE, real
from tests.tiles.samples import random_bits
from tests.tiles.test_malformed import mutated
from tests.tiles.twins import decode_sparse

PATTERNS = {"alto": alto_pattern, "hicoo": hicoo_pattern}


@pytest.fixture(params=PATTERNS)
def name(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["pext", "shifts"])
def pext(request):
    kernels.allow_pext(request.param)
    yield
    kernels.allow_pext(True)


def in_order(cells, bits):
    order = sort_order(interleave(list(cells.coords), bits))
    return cells if order is None else cells.take(order)


def clustered(rng, shape, count, dtype="d"):
    """Cells in small clumps and the far corner, so that there are both short and long steps."""
    coords = np.array([rng.integers(0, n, count // 20 + 1).repeat(20)[:count] for n in shape])
    last = np.array(shape)[:, None] - 1
    coords = np.unique(np.hstack([np.minimum(coords + rng.integers(0, 4, coords.shape), last), last]), axis=1)
    return Cells(np.ascontiguousarray(coords), random_bits(rng, np.dtype(dtype), coords.shape[1]))


def assert_survives(cells, encoded, shape):
    tile = Tile(encoded, cells.values.dtype)
    twin = decode_sparse(encoded)
    for coords, values in [twin, tile.collect(outer(*map(range, shape)))]:
        assert np.array_equal(coords, cells.coords)
        assert values.tobytes() == cells.values.tobytes()
    assert tile.read(Points(cells.coords)).tobytes() == cells.values.tobytes()


def test_the_worked_alto_keys():
    bits = alto_pattern((4, 8, 2))
    masks = [sum(1 << bit for bit, source in enumerate(bits) if source == axis) for axis in range(3)]
    assert masks == [0b001010, 0b110100, 0b000001]
    coords = np.array([(1, 0, 0), (3, 1, 1), (0, 3, 0), (2, 2, 1), (3, 4, 0), (1, 6, 1)]).T
    encoded = encode_sparse(Cells(coords, np.ones(6)), "alto", bits)
    assert alto_keys(Cursor(encoded.data), bits) == [2, 15, 20, 25, 42, 51]


def test_the_worked_hicoo_blocks():
    bits = hicoo_pattern((4, 4, 3), block_bits=1)
    encoded = encode_sparse(
        in_order(Cells(EXAMPLE.T.copy(), np.arange(1, 9, dtype="u1")), bits), "hicoo", bits
    )
    lo, hi = np.frombuffer(encoded.shared[:48], np.int64).reshape(2, 3)
    lengths, corners, offsets = hicoo_parts(page := Cursor(encoded.data), lo, hi, encoded.shared[48:])
    blocks, offsets = (["".join(map(str, cell)) for cell in part.T] for part in (corners // 2, offsets))
    assert [0, *lengths.cumsum()] == [0, 3, 4, 6, 8]
    assert blocks == ["000", "001", "100", "111"]
    assert offsets == ["000", "010", "100", "100", "010", "101", "000", "110"]
    assert list(page.rest("u1")) == [1, 2, 3, 4, 5, 7, 6, 8]


def test_blocks_follow_the_lowest_bits():
    assert block_bits(hicoo_pattern((1000, 300, 1000), 5), 3) == [5, 5, 5]
    assert block_bits((1,) * 20 + (0,) * 20, 2) == [0, 8]


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((1, 1, 1), 1, "f"),
        ((70_000,), 3000, "u1"),
        ((40, 1, 30, 20), 5000, "D"),
        ((2**32, 2**32), 300, "d"),
        ((2**62, 1, 2**33), 300, "i2"),
        ((2**17, 2**25, 2**41, 2**49), 300, "d"),
        ((2**62,) * 32, 40, "?"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_bit_survives_in_any_order_and_interleaving(name, isa, pext, shape, count, dtype):
    rng = np.random.default_rng(0)
    cells, usual = clustered(rng, shape, count, dtype), PATTERNS[name](shape)
    shuffled = tuple(rng.permutation(np.array(usual, int)).tolist())
    for bits, part in [
        (usual, in_order(cells, usual)),
        (shuffled, in_order(cells, shuffled)),
        (usual, cells),
    ]:
        assert_survives(part, encode_sparse(part, name, bits), shape)


@pytest.mark.parametrize("first", [(1, 1, 1), (5, 300, 2)], ids=str)
def test_cells_beyond_the_pattern(name, first):
    shape = (2**40, 300, 2**30)
    cells = clustered(np.random.default_rng(1), shape, 500)
    assert_survives(cells, encode_sparse(cells, name, PATTERNS[name](first)), shape)


def test_a_full_box(name):
    bits = PATTERNS[name]((20, 30, 40))
    cells = in_order(Cells.of_box((0, 0, 0), np.ones((20, 30, 40), "u1")), bits)
    assert_survives(cells, encode_sparse(cells, name, bits), (20, 30, 40))


@pytest.mark.parametrize("count", [100, 9000])
@pytest.mark.parametrize("shape", [(300, 20, 900), (2**40, 3, 2**40)], ids=str)
def test_mutations_raise_or_give_a_result(name, shape, count):
    rng, bits = np.random.default_rng(2), PATTERNS[name](shape)
    tile, refused = Tile(encode_sparse(in_order(clustered(rng, shape, count), bits), name, bits), "d"), 0
    for _ in range(200):
        bad = copy.copy(tile)
        if tile.pages and rng.random() < 0.6:
            bad.pages = [mutated(rng, tile.pages[0]), *tile.pages[1:]]
        else:
            kept = 72 * int(
                rng.integers(2)
            )  # the header and one box, so that the meta and the page are hit too
            bad.payload = tile.payload[:kept] + mutated(rng, tile.payload[kept:])
        try:
            bad.collect(outer(*map(range, shape)))
        except kernels.Malformed:
            refused += 1
    assert refused > 60


@pytest.mark.parametrize("tensor", ["nycflights13_5d", "wn18rr"])
def test_real_tensors_are_smaller_than_as_coo(name, tensor):
    coords, values, shape = real(tensor)
    cells, bits = Cells(coords.T.copy(), values), PATTERNS[name](shape)
    plain = coo.encode(cells.take(np.lexsort(cells.coords[::-1])))
    assert encode_sparse(in_order(cells, bits), name, bits).nbytes < plain.nbytes
