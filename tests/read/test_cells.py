"""`x.cells()` against NumPy, and what it costs."""

import subprocess
import sys
import tempfile

import numpy as np
import pytest

import arraystore


def listed(batches, ndim, dtype):
    batches = list(batches)
    assert all(c.shape == (len(v), ndim) and c.dtype == np.int64 and len(v) for c, v in batches)
    coords = np.concatenate([np.empty((0, ndim), np.int64), *(c for c, _ in batches)])
    return coords, np.concatenate([np.empty(0, dtype), *(v for _, v in batches)])


def in_order(coords, order):
    """The permutation that sorts (n, ndim) coordinates."""
    axes = list(coords.T)
    if order == "z":
        axes = [(axis >> bit) & 1 for bit in reversed(range(int(coords.max()).bit_length())) for axis in axes]
    return np.lexsort(axes if order == "column" else axes[::-1])


def patched(path, shape, **options):
    """Boxes, scattered cells and cells set back to the fill value, in several commits."""
    rng = np.random.default_rng(0)
    x, model = arraystore.create(path, shape, "f4", fill_value=3, **options), np.full(shape, 3, "f4")
    for step in range(7):
        key = tuple(rng.integers(shape, size=(1500, len(shape))).T)
        if step % 3 == 0:
            key = tuple(slice(start := int(rng.integers(n)), start + n // 2) for n in shape)
        x[key] = model[key] = rng.integers(5, size=model[key].shape)
    return x, model


@pytest.mark.sampled(2)
@pytest.mark.parametrize("stored", ["row", "column", "z"])
@pytest.mark.parametrize(
    ("shape", "tile"),
    [((30000,), (999,)), ((260, 300), (64, 64)), ((260, 300), None), ((30, 41, 37), (9, 50, 8))],
)
def test_any_order_from_any_order_matches_numpy(fast_path, layout, shape, tile, stored):
    x, model = patched(fast_path, shape, layout=layout, tile=tile, order=stored)
    arraystore.configure(memory="2MB")
    expected = np.argwhere(model != 3)
    for order in ("row", "column", "z"):
        coords, values = listed(x.cells(order), x.ndim, x.dtype)
        np.testing.assert_array_equal(coords, expected[in_order(expected, order)])
        np.testing.assert_array_equal(values, model[tuple(coords.T)])


@pytest.mark.parametrize("tile_order", ["row", "column", "z"])
@pytest.mark.parametrize("order", ["row", "column", "z"])
def test_fragments_list_in_global_order(fast_path, order, tile_order):
    layout, tile = arraystore.Fragments(tile_order=tile_order, capacity=100), (70, 90)
    x, model = patched(fast_path, (260, 300), layout=layout, tile=tile, order=order)
    arraystore.configure(memory="2MB")
    expected = np.argwhere(model != 3)
    expected = expected[in_order(expected % tile, order)]
    expected = expected[in_order(expected // tile, tile_order)]
    coords, values = listed(x.cells(), 2, x.dtype)
    np.testing.assert_array_equal(coords, expected)
    np.testing.assert_array_equal(values, model[tuple(coords.T)])


@pytest.mark.parametrize("tree", [arraystore.BTree, arraystore.LABTree])
def test_trees_list_in_key_order(fast_path, tree):
    x, model = patched(fast_path, (90, 70), layout=tree(linearization="blocked", block=(8, 16), capacity=50))
    expected = np.argwhere(model != 3)
    i, j = expected.T
    coords, values = listed(x.cells(), 2, x.dtype)
    np.testing.assert_array_equal(coords, expected[np.lexsort([j, i, j // 16, i // 8])])
    np.testing.assert_array_equal(values, model[tuple(coords.T)])


class Bands:
    """A user's order: bands of four rows, each column by column."""

    def __init__(self, shape):
        self.width, self.size = shape[1], -(-shape[0] // 4) * 4 * shape[1]

    def keys(self, coords):
        i, j = coords
        return (i // 4 * self.width + j) * 4 + i % 4

    def coords(self, keys):
        band, j = np.divmod(keys // 4, self.width)
        return np.array([band * 4 + keys % 4, j])


def test_linearizations_as_orders(fast_path, layout):
    x, model = patched(fast_path, (90, 70), layout=layout)
    expected = np.argwhere(model != 3)
    i, j = expected.T
    orders = {
        arraystore.BTree(linearization="blocked", block=(8, 16), block_order="column"): [
            j,
            i,
            i // 8,
            j // 16,
        ],
        arraystore.BTree(linearization="blocked", block=(4, 32)): [j, i, j // 32, i // 4],
        arraystore.BTree(linearization="interleaved", bits=(0, 0, 1)): [i % 4, j % 2, j // 2, i // 4],
        Bands(x.shape): [i, j, i // 4],
    }
    arraystore.register_linearization("bands", Bands)
    for order, keys in [*orders.items(), ("bands", [i, j, i // 4])]:
        np.testing.assert_array_equal(listed(x.cells(order), 2, x.dtype)[0], expected[np.lexsort(keys)])
    for order in ("diagonal", "blocked", 7):
        with pytest.raises(arraystore.Error, match=r"order|linearization"):
            x.cells(order)
    with pytest.raises(arraystore.InvalidError, match="shape"):
        list(x.cells(Bands((9, 7))))


@pytest.mark.parametrize("order", [None, "column"])
@pytest.mark.parametrize(
    ("dtype", "fill", "other"),
    [
        ("f8", 0, -0.0),
        ("f2", np.nan, -np.nan),
        ("c16", 1, 1 + 1j),
        ("?", True, False),
        ("M8[s]", "NaT", "2020"),
    ],
)
def test_bits_decide(path, layout, dtype, fill, other, order):
    data = np.array([[fill, other], [fill, fill]], dtype)
    x = arraystore.save(path, data, fill_value=data[0, 0], layout=layout)
    coords, values = listed(x.cells(order), 2, dtype)
    assert coords.tolist() == [[0, 1]] and values.tobytes() == data[0, 1:].tobytes()


@pytest.mark.parametrize("order", [None, "z"])
def test_odd_shapes(path, layout, order):
    x = arraystore.save(path, np.float64(5), layout=layout)
    assert [(c.shape, v.tolist()) for c, v in x.cells(order)] == [((1, 0), [5])]
    for name, shape in {"none": (3, 0), "unwritten": (3, 4)}.items():
        assert not list(arraystore.create(path, shape, "f8", name=name, layout=layout).cells(order))


def test_the_version_is_fixed_at_the_call_and_has_own_writes(path, layout):
    x = arraystore.save(path, np.array([1, 0, 2, 0]), layout=layout)
    before = x.cells()
    with x.transaction():
        x[1:3] = [5, 0]
        x[3] = 6
        during = x.cells()
        x[0] = 9
        assert listed(arraystore.open(path).cells(), 1, int)[1].tolist() == [1, 2]
    x.vacuum(keep=1)
    assert listed(before, 1, int)[1].tolist() == [1, 2]
    assert listed(during, 1, int)[1].tolist() == [1, 5, 6]
    with pytest.raises(ZeroDivisionError), x.transaction():
        x[2] = 7
        undone = x.cells()
        raise ZeroDivisionError
    with pytest.raises(arraystore.InvalidError, match="not committed"):
        next(undone)


@pytest.mark.sampled
@pytest.mark.parametrize("order", ["row", "column", "z"])
def test_a_huge_nearly_empty_array_costs_its_cells(path, layout, order):
    side = 1 << (62 if layout == "fragments" else 30)
    cells = np.random.default_rng(0).integers(200, side, size=(50_000, 2))
    x = arraystore.create(path, (side, side), "i4", layout=layout)
    x[tuple(cells.T)] = 1
    x[100:164, 100:164] = 1
    cells = np.concatenate([cells, np.argwhere(np.ones((64, 64))) + 100])
    arraystore.configure(memory="1MiB")  # so many runs that the sort takes two passes
    np.testing.assert_array_equal(listed(x.cells(order), 2, "i4")[0], cells[in_order(cells, order)])


@pytest.mark.sampled
@pytest.mark.parametrize("density", [1, 0.02])
def test_storage_order_reads_each_page_once_and_needs_no_file(path, layout, density, monkeypatch):
    rng = np.random.default_rng(0)
    x = arraystore.create(path, (int(600 / density), 1000), "f8", layout=layout, tile=(128, 1000), codec=None)
    if density == 1:
        x[...] = rng.random(x.shape)
    else:
        x[divmod(rng.choice(x.size, 600_000, replace=False), 1000)] = rng.random(600_000)
    stored = x.stats().stored_bytes
    arraystore.configure(memory="4MB")
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    before = arraystore.io_stats()["bytes_read"]
    assert sum(len(values) for _, values in x.cells()) == 600_000
    assert arraystore.io_stats()["bytes_read"] - before <= 1.15 * stored


PROGRAM = """
import re, sys
import arraystore

def peak():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) * 1024

def count(name):
    x = arraystore.open(sys.argv[1], name=name)
    for order in (None, "column"):
        assert sum(len(values) for _, values in x.cells(order)) == x.size

arraystore.configure(memory=16 << 20)
count("tiny")
start = peak()
count("large")
print(peak() - start)
"""


@pytest.mark.heavy("btree")
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_sorting_stays_within_the_budget(path, layout):
    data = np.random.default_rng(0).random((3000, 1000))
    arraystore.save(path, data[:4], name="tiny", layout=layout)
    arraystore.save(path, data, name="large", layout=layout)
    done = subprocess.run([sys.executable, "-c", PROGRAM, path], stdout=subprocess.PIPE, check=True)
    assert int(done.stdout) <= 16 << 20
