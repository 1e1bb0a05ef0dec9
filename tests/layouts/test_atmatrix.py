import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import arraystore
from arraystore import ATMatrix, CorruptionError, InvalidError, UnsupportedError
from arraystore.layouts.tiles import DENSE_CELLS, FILL_CELLS, POINTER, SPARSE_CELLS
from tests.model import assert_bits


def table(x):
    snapshot = x._snapshot()
    return np.concatenate([layer.table for layer in snapshot.layers(snapshot.schema.domain.selection())])


def tiles(x):
    """Each tile's box and whether it is dense, by its block."""
    return {row[POINTER:].tobytes(): (*row[:4].tolist(), bool(row[DENSE_CELLS])) for row in table(x)}


def values(x):
    return x[...].toarray() if x.sparse else x[...]


def planted(shape=(300, 260), seed=0):
    rng = np.random.default_rng(seed)
    model = (rng.random(shape) < 0.02) * rng.integers(1, 100, shape)
    model[64:128, 128:192] = rng.integers(1, 100, (64, 64))
    model[201:250, 7:61] = rng.integers(3, size=(49, 54))
    return model


@pytest.fixture(params=[np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def form(request):
    return request.param


def check_partition(x, model, block, threshold, capacity):
    owners = np.zeros(model.shape, int)
    for row in table(x):
        top, left, bottom, right = row[:4].tolist()
        side = max(1 << ((top ^ (bottom - 1)) | (left ^ (right - 1))).bit_length(), block)
        square = np.s_[top // side * side :, left // side * side :]
        owners[square][:side, :side] += 1
        part, count = model[square][:side, :side], np.count_nonzero(model[top:bottom, left:right])
        starts = np.ndindex(*(-(-length // block) for length in part.shape))
        blocks = [part[i * block :, j * block :][:block, :block] for i, j in starts]
        classes = {each.any() and np.count_nonzero(each) >= threshold * each.size for each in blocks}
        assert classes == {bool(row[DENSE_CELLS])} and count == np.count_nonzero(part)
        if row[DENSE_CELLS]:
            assert (top % side, left % side, row[DENSE_CELLS]) == (0, 0, part.size)
            assert not x.sparse or row[FILL_CELLS] == part.size - count
        else:
            assert row[SPARSE_CELLS] == count and (count <= capacity or side == block)
    assert owners.max() == 1 and owners[model != 0].all()
    assert_array_equal(values(x), model)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize(
    "block, threshold, capacity", [(16, 0.25, 200), (16, 1, 50), (64, 0, 1), (32, 0.02, 65536)]
)
def test_tiles_are_disjoint_aligned_and_cover_every_entry(path, form, block, threshold, capacity):
    model, rng = planted(), np.random.default_rng(1)
    options = {"layout": ATMatrix(block=block, threshold=threshold, capacity=capacity, fanout=8)}
    x = arraystore.save(path, form(model), **options)
    check_partition(x, model, block, threshold, capacity)
    scattered = np.divmod(rng.choice(model.size, 300, replace=False), 260)
    for key, value in [
        (np.s_[70:200, 100:150], 0),
        (np.s_[10:90, 3:99], 5),
        (scattered, rng.integers(2, size=300)),
    ]:
        x[key] = model[key] = value
    x[180:290, 20:] = form(model[:110, :240])
    model[180:290, 20:] = model[:110, :240]
    check_partition(x, model, block, threshold, capacity)
    # However the values came about, the tiles are those of a fresh copy.
    fresh = arraystore.save(path, form(model), name="fresh", **options)
    assert sorted(tiles(x).values()) == sorted(tiles(fresh).values())


def test_a_planted_dense_square_becomes_dense_tiles(path, form):
    model = planted()
    model[200:] = 0
    for name, tile, corners in [
        ("one", None, [(64, 128)]),
        ("four", (32, 32), [(64, 128), (64, 160), (96, 128), (96, 160)]),
    ]:
        x = arraystore.save(path, form(model), name=name, tile=tile, layout=ATMatrix(block=16))
        side = tile[0] if tile else 64
        assert [box[:4] for box in tiles(x).values() if box[4]] == [
            (i, j, i + side, j + side) for i, j in corners
        ]
        assert x.stats().structure["dense_cells"] == 64 * 64
    x[64:128, 128:192] = 0
    assert x.stats().structure["sparse_tiles"] == x.stats().tiles == 1


def test_an_update_rewrites_one_tile_and_its_path(path, form):
    model = planted()
    x = arraystore.save(path, form(model), layout=ATMatrix(block=8, capacity=8, fanout=8), tile=(16, 16))
    before = tiles(x)
    x[70, 130] = -1
    after = tiles(x)
    assert [before[ref] for ref in before.keys() - after.keys()] == [(64, 128, 80, 144, True)]
    assert len(before) == len(after) > 300
    assert x.history()[-1].bytes_written < x.history()[-2].bytes_written / 15


def test_a_huge_matrix_has_a_handful_of_tiles(path):
    side, rng = 10**9, np.random.default_rng(0)
    rows, columns = rng.integers(side, size=(2, 10**5))
    matrix = scipy.sparse.coo_array((np.arange(1.0, 10**5 + 1), (rows, columns)), shape=(side, side))
    x = arraystore.save(path, matrix, layout="atmatrix")
    assert (x.stats().tiles, x.nnz) == (4, 10**5)
    x[1 << 20 : (1 << 20) + 256, :256] = 7
    assert x.stats().structure["dense_tiles"] == 1 and x.stats().tiles < 30
    assert [x[i, j] for i, j in zip(rows[:9], columns[:9], strict=True)] == list(range(1, 10))
    x[side // 2 :] = 0
    assert x.nnz == 256 * 256 + (rows < side // 2).sum()


@pytest.mark.slow
def test_the_tiles_do_not_depend_on_the_budget(path):
    rng = np.random.default_rng(0)
    model = (rng.random((1000, 1200)) < 0.1).astype(np.float32)
    model[300:900, 500:1100] = 2
    found = []
    for memory in ("1GB", "16MB"):
        arraystore.configure(memory=memory)
        x = arraystore.save(
            path, scipy.sparse.coo_array(model), name=memory, layout="atmatrix", tile=(256, 256)
        )
        assert_array_equal(values(x), model)
        found.append(sorted(tiles(x).values()))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "dtype, fill, other", [("f4", np.nan, 0), ("f8", 0, -0.0), ("c16", 1j, 1), ("?", True, False)]
)
def test_bits_decide_what_is_empty(path, dtype, fill, other):
    mask = planted() != 0
    model = np.where(mask, np.array(other, dtype), np.array(fill, dtype))
    x = arraystore.save(path, model, fill_value=fill, layout=ATMatrix(block=16))
    assert_bits(x[...], model)
    assert 0 < x.stats().structure["dense_cells"] < model.size / 8
    assert np.concatenate([coords for coords, _ in x.cells("row")]).tolist() == np.argwhere(mask).tolist()
    assert sorted(np.concatenate([coords for coords, _ in x.cells()]).tolist()) == np.argwhere(mask).tolist()


@pytest.mark.parametrize("shape", [(300_000, 3), (3, 300_000)])
def test_a_narrow_matrix_has_large_tiles(path, shape):
    model = np.random.default_rng(0).random(shape)
    x = arraystore.save(path, model, layout="atmatrix", codec=None, encoding="plain")
    assert x.stats().tiles == 3
    assert_array_equal(x[...], model)


def test_compaction_cuts_anew_what_the_matrix_outgrew(path):
    x = arraystore.save(path, np.ones((33, 2)), layout=ATMatrix(block=64))
    x.resize((64, 64))
    assert x.stats().structure["dense_tiles"] == 1
    assert x.compact().bytes_written and not x.compact().bytes_written
    assert list(tiles(x).values()) == [(0, 0, 33, 2, False)]


@pytest.mark.parametrize("policy", ["lru", "largest_page"])
def test_flushing_policies_change_no_value(fast_path, policy):
    model, rng = planted(), np.random.default_rng(0)
    x = arraystore.save(fast_path, model, layout=ATMatrix(block=32, capacity=100, fanout=4))
    with x.transaction(flush=policy, buffer="64KB"):
        for turn in range(12):
            key = np.divmod(rng.choice(model.size, 150, replace=False), 260)
            x[key] = model[key] = turn
    assert_array_equal(x[...], model)


def test_cells_have_one_home_for_each_tile(path):
    model = planted()
    x = arraystore.save(path, model, layout=ATMatrix(block=16, capacity=100, fanout=4))
    snapshot, coords = x._snapshot(), np.array(np.nonzero(model))
    owners = np.zeros(model.shape, int)
    for number, (top, left, bottom, right, _) in enumerate(tiles(x).values()):
        owners[top:bottom, left:right] = number
    homes = snapshot.layout.home(snapshot.root, coords)
    assert len(set(zip(homes, owners[tuple(coords)], strict=True))) == len(set(homes)) == len(tiles(x))


def test_every_damaged_tile_can_be_written_over(tmp_path, form):
    model, path = planted(), tmp_path / "x.arr"
    x = arraystore.save(path, form(model), layout=ATMatrix(block=32, capacity=200), codec=None)
    (file,) = (path / "segments").iterdir()
    data = np.fromfile(file, np.uint8)
    data[: len(data) // 2] ^= 1
    data.tofile(file)
    with pytest.raises(CorruptionError) as caught:
        x.verify()
    regions = caught.value.regions["data"]
    del caught
    assert 1 < len(regions) < len(tiles(x))
    for key in regions:
        x[key] = form(model[key])
    x.vacuum(keep=1)
    x.verify()
    assert_array_equal(values(x), model)


@pytest.mark.parametrize(
    "shape, options, error, words",
    [
        ((), {}, UnsupportedError, "only matrices"),
        ((5,), {}, UnsupportedError, "only matrices"),
        ((5, 5, 5), {"tile": (2, 2, 2)}, UnsupportedError, "only matrices"),
        ((5, 5), {"order": "column"}, UnsupportedError, "order='column'"),
        ((5, 5), {"order": "z"}, UnsupportedError, "order='z'"),
        ((5, 5), {"tile": (4, 4), "layout": ATMatrix(block=8)}, InvalidError, "smaller block"),
    ],
)
def test_what_it_cannot_hold_is_refused(path, shape, options, error, words):
    with pytest.raises(error, match=words):
        arraystore.create(path, shape, "f4", **{"layout": "atmatrix"} | options)
    assert not path.exists()


@pytest.mark.parametrize(
    "option, value",
    [
        ("block", 0),
        ("block", 48),
        ("block", 8.0),
        ("threshold", 1.5),
        ("threshold", np.nan),
        ("threshold", "1"),
        ("capacity", 0),
        ("fanout", 3),
    ],
)
def test_bad_settings_are_refused(option, value):
    with pytest.raises(InvalidError, match=option):
        ATMatrix(**{option: value})
