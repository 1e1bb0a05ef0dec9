"""Values and shapes that other array stores have got wrong."""

import itertools
import os
import shutil
import time

import numpy as np
import pytest

import arraystore
from tests.layouts import TREES
from tests.model import assert_bits, pick, random_box, random_key


def check(x, model):
    """Through the handle, and through a new one with nothing cached."""
    assert_bits(x[...], model)
    arraystore.clear_cache()
    with arraystore.open(x.path, name=x.name) as again:
        assert_bits(again[...], model)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("step", [0, -1000])
def test_the_last_write_wins_whatever_the_clock_says(fast_path, layout, monkeypatch, step):
    clock = itertools.count(1_700_000_000, step)
    monkeypatch.setattr(time, "time", lambda: float(next(clock)))
    monkeypatch.setattr(time, "time_ns", lambda: next(clock) * 10**9)
    x = arraystore.create(fast_path, 3, "int64", layout=layout)
    for value in range(100):
        x[1] = value
    check(x, np.array([0, 99, 0]))
    assert x.history()[-1].time <= x.history()[0].time


def test_create_refuses_an_existing_array(path, layout):
    arraystore.save(path, np.arange(3), layout=layout)
    before = contents(path)
    with pytest.raises(arraystore.ExistsError, match="overwrite=True"):
        arraystore.create(path, 5)
    with pytest.raises(FileExistsError):
        arraystore.save(path, np.ones(5))
    assert contents(path) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_create_refuses_a_foreign_folder(tmp_path, overwrite):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(arraystore.ExistsError):
        arraystore.create(tmp_path, 5, overwrite=overwrite)
    with pytest.raises(arraystore.ExistsError):
        arraystore.save(tmp_path, np.ones(5), overwrite=overwrite)
    assert os.listdir(tmp_path) == ["thesis.tex"]
    assert (tmp_path / "thesis.tex").read_text() == "years of work"


MASK = [True, False, False, True]
KEYS = [
    *(np.s_[3:0:-2, 0], np.s_[:, ::4], np.s_[:0], np.s_[1:3:-1], np.s_[3:9, 5:9]),
    *([3, 0, 3, -1], [], ([0, 1], [2, 3]), MASK, np.array(MASK), np.arange(24).reshape(4, 6) % 5 == 0),
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_slices_and_index_arrays(path, layout, key):
    model = np.arange(24).reshape(4, 6)
    x = arraystore.save(path, model, layout=layout, tile=(3, 4))
    assert_bits(x[key], model[key])
    x[key] = model[key] = 100 + np.arange(model[key].size).reshape(model[key].shape)
    check(x, model)


def test_repeated_indices(path, layout):
    model = np.arange(5)
    x = arraystore.save(path, model, layout=layout)
    for v in (x, model):
        v[[1, 1]] = [7, 8]
        v[[2, 2]] += 1
    check(x, model)


@pytest.mark.parametrize("shape", [(3, 0), (0, 1), (), (0,)])
def test_degenerate_shapes(path, layout, shape):
    x = arraystore.create(path, shape, layout=layout)
    check(x, np.zeros(shape))
    x[...] = 4
    x.compact()
    assert x.stats().raw_bytes == np.zeros(shape).nbytes
    check(x, np.full(shape, 4.0))
    check(arraystore.save(path, x, name="copy", layout=layout), np.full(shape, 4.0))


INPUTS = {
    "fortran": np.asfortranarray,
    "transposed": np.transpose,
    "reversed": lambda a: a[::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "read-only": lambda a: np.frombuffer(a.tobytes()).reshape(a.shape),
    "big-endian": lambda a: a.astype(">f8"),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), offset=1).reshape(a.shape),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize("kind", INPUTS)
def test_inputs(fast_path, layout, kind, order):
    data = INPUTS[kind](np.arange(3600.0).reshape(60, 60))
    before, model = data.tobytes(), data.astype(float)
    x = arraystore.save(fast_path, data, layout=layout, order=order, codec="shuffle+lz4")
    check(x, model)
    x.append(data)
    x[np.arange(60)[::-1]] = data
    with x.transaction():
        x.append(data)
    check(x, np.concatenate([model[::-1], model, model]))
    assert data.tobytes() == before


def test_a_buffered_write_keeps_its_own_copy(path, layout):
    x = arraystore.create(path, (4, 3), "int64", layout=layout)
    values, rows, columns = np.array([1, 2, 3]), np.array([1, 2, 3]), np.array([0, 1, 2])
    with x.transaction():
        x[0] = values
        x[rows, columns] = values
        values[:] = rows[:] = columns[:] = 0
        x[0][:] = 9
    check(x, np.array([[1, 2, 3], [1, 0, 0], [0, 2, 0], [0, 0, 3]]))


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(4))
def test_a_long_transaction_reads_its_own_writes(fast_path, layout, seed):
    rng = np.random.default_rng(seed)
    model = np.zeros((300, 200))
    x = arraystore.create(fast_path, model.shape, layout=layout, tile=(64, 50))
    with x.transaction():
        for value in range(1, 300):
            cells = tuple(rng.integers(0, length, 3) for length in model.shape)
            key = pick(rng, cells, value, (value, 7), random_box(rng, model.shape) if seed % 2 else cells)
            x[key] = model[key] = value
            if value % 20 == 1:
                key = random_key(rng, model.shape)
                assert_bits(x[key], model[key])
                assert_bits(x @ np.ones(200), model.sum(axis=1))
    check(x, model)


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore:a B.-tree lists")
@pytest.mark.parametrize("encoding", ["auto", "plain", "frame"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_every_bit_survives(fast_path, layout, encoding, dtype, fill):
    model = np.full((64, 40), -0.0 if fill == 0 else np.inf, dtype)
    if fill:  # signalling NaNs, each with its own payload
        model.view(f"u{model.itemsize}")[...] += np.arange(1, 41, dtype="u1")
    x = arraystore.save(fast_path, model, layout=layout, encoding=encoding, fill_value=fill, tile=(16, 40))
    check(x, model)
    x[[3, 40], [5, 6]] = model[[3, 40], [5, 6]] = model[0, :2].copy()
    with x.transaction():
        for row in range(3):
            x[row, 9] = model[row, 9] = model[20, 30]
        assert_bits(x[2, 9], model[2, 9])
    check(x, model)
    x.compact()
    check(x, model)


@pytest.mark.parametrize("at_once", [False, True])
def test_shrinking_forgets(path, layout, at_once):
    x = arraystore.save(path, np.ones((50, 50)), layout=layout, tile=(16, 16), fill_value=-1)
    x[10:45, 10:45] = 2
    x[[5, 49], [49, 5]] = 3
    model = np.full((50, 50), -1.0)
    model[:20, :21] = x[:20, :21]
    with x.transaction():
        x[30, 2] = x[2, 30] = x[1, 1] = model[1, 1] = 4
        x.resize((20, 21))
        if at_once:
            x.resize((50, 50))
            assert_bits(x[...], model)
    x.resize((50, 50))
    check(x, model)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize(
    ("shape", "cell"),
    [
        ((100_000, 100_000), (np.int32(70_000), np.int32(70_000))),
        ((2**32, 3), (2**31 + 5, 1)),
        ((2**33, 2**33), (2**33 - 2, 2**32 + 1)),
        ((2**62, 2**62), (2**62 - 2, 2**62 - 2)),
    ],
)
def test_large_coordinates(fast_path, layout, order, shape, cell):
    if layout in TREES and shape[0] * shape[1] >= 2**63:
        with pytest.raises(arraystore.InvalidError, match="limit of a tree is 63"):
            arraystore.create(fast_path, shape, "int32", layout=layout, order=order)
        assert not fast_path.exists()
        return
    x = arraystore.create(fast_path, shape, "int32", layout=layout, order=order)
    i, j = cell
    x[i - 1 : i + 2, j - 1 : j + 2] = 1
    x[np.array([i, 0], type(i)), np.array([j, 0], type(j))] = [2, 3]
    with x.transaction():
        x[i + 1, j] = 5
        x[i + 1, j] = 4
    for _ in range(2):
        x = arraystore.open(fast_path, "r+")
        assert x[i - 1 : i + 2, j - 1 : j + 2].tolist() == [[1, 1, 1], [1, 2, 1], [1, 4, 1]]
        assert (x[i, j], x[0, 0], x[int(i) % 2**16, int(j) % 2**16]) == (2, 3, 0)
        assert x.oindex[[i, 0], [j, 0]].tolist() == [[2, x[i, 0]], [0, 3]]
        x.compact()
    assert (x.size, len(x)) == (shape[0] * shape[1], shape[0])
    assert x.stats().stored_bytes < 20_000


def test_a_length_past_the_limit_is_refused(path):
    with pytest.raises(arraystore.InvalidError, match=r"2\*\*62"):
        arraystore.create(path, 2**63)
    assert not path.exists()
    x = arraystore.create(path, 2**62)
    with pytest.raises(arraystore.InvalidError, match=r"2\*\*62"):
        x.append([1.0])


def test_one_store_by_many_names(path, layout, monkeypatch):
    monkeypatch.chdir(path.parent)
    arraystore.save(path, np.zeros(3), layout=layout)
    os.symlink(path, "link")
    handles = [arraystore.open(name, "r+") for name in (path, path.name, "link")]
    monkeypatch.chdir("/")
    for i, x in enumerate(handles):
        x[i] = i + 1
    for x in handles:
        x.refresh()
        check(x, np.array([1.0, 2, 3]))
    shutil.rmtree(path)
    arraystore.save(path, np.full(3, 9.0), layout=layout)
    assert arraystore.open(path)[...].tolist() == [9, 9, 9]
    for x in handles:
        x.refresh()
        assert x[...].tolist() == [9, 9, 9]


def test_exact_shuffle_mixes_sorted_classes(path, layout):
    labels = arraystore.save(path, np.repeat(np.arange(1000), 32), layout=layout, tile=(1000,))
    batches = [np.ravel(batch) for batch in arraystore.Loader(labels, batch_size=16, shuffle=True, seed=0)]
    assert 15.85 < np.mean([len(set(batch)) for batch in batches]) < 15.92
    assert_bits(np.sort(np.concatenate(batches)), labels[...])
