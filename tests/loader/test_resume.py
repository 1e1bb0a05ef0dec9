import json
import shutil
import subprocess
import sys
import tarfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import arraystore
from arraystore import InvalidError, Loader, UnsupportedError
from tests.loader.batches import MODES, joined, listed


@pytest.fixture
def x(fast_path):
    return arraystore.save(fast_path, np.arange(1001))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict(), allow_nan=False))


@pytest.mark.parametrize("mode", MODES)
def test_a_resumed_run_equals_an_unbroken_one(x, mode):
    def make(state=None):
        loader = Loader(x, batch_size=10, seed=5, **mode)
        if state:
            loader.load_state_dict(state)
        return loader

    unbroken = make()
    expected = [batch for _ in range(3) for batch in listed(unbroken)]
    for stop in 0, 1, 8, 45, len(unbroken):
        loader = make()
        got = listed(islice(loader, stop))
        loader = make(saved(make(saved(loader))))
        got += listed(islice(loader, 3))
        loader = make(saved(loader))
        while loader.epoch < 3:
            loader.set_epoch(loader.epoch)
            got += listed(loader)
        assert got == expected


@pytest.mark.slow
def test_a_new_process_takes_the_drawn_seed(x):
    loader = Loader(x, batch_size=10, shuffle="block", echo=2)
    batches = iter(loader)
    listed(islice(batches, 7))
    script = """import arraystore, json, sys
loader = arraystore.Loader(arraystore.open(sys.argv[1]), batch_size=10, shuffle="block", echo=2)
loader.load_state_dict(json.loads(sys.argv[2]))
print([batch.tolist() for batch in loader])"""
    output = subprocess.check_output([sys.executable, "-c", script, x.path, json.dumps(loader.state_dict())])
    assert json.loads(output) == listed(batches)


def test_skipped_rows_are_not_read(x, fetched):
    loader = Loader(x, batch_size=10, shuffle=True, seed=0)
    loader.load_state_dict({**loader.state_dict(), "batch": 90})
    assert joined(loader) == fetched and len(fetched) == 101


def test_set_epoch_after_the_last_batch_does_not_replay_it(x):
    loader = Loader(x, batch_size=600)
    state = [loader.state_dict() for _ in loader][-1]
    assert (loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (1, 0)
    for epoch, rows in (0, 0), (1, 1001):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert len(joined(loader)) == rows and loader.epoch == epoch + 1


def test_one_ranks_state_serves_all(x):
    def make(rank):
        return Loader(x, batch_size=50, shuffle=True, seed=0, rank=rank, world_size=4, uneven="exact")

    first, whole = make(0), listed(make(3))
    for done, state in enumerate([first.state_dict() for _ in first][:-1], 1):
        other = make(3)
        other.load_state_dict(state)
        assert listed(other) == whole[done:] and other.epoch == 1


def test_precision_is_part_of_the_state(fast_path):
    x = arraystore.save(fast_path, np.random.default_rng(0).random((50, 4), "f4"), encoding="bitplanes")
    loader = Loader(x.at_precision(4), batch_size=10)
    assert joined(loader) == x.at_precision(4)[...].tolist()
    with pytest.raises(InvalidError, match="precision 4"):
        Loader(x, batch_size=10).load_state_dict(saved(loader))


def test_other_data_is_refused_with_the_way_back(x, tmp_path):
    state = saved(Loader(x, batch_size=10))
    x[0] = -1
    with pytest.raises(InvalidError, match="version 1 of") as error:
        Loader(x, batch_size=10).load_state_dict(state)
    Loader(eval(str(error.value).split("loader from ")[1]), batch_size=10).load_state_dict(state)
    shutil.copytree(x.path, tmp_path / "moved")
    Loader(arraystore.open(tmp_path / "moved", version=1), batch_size=10).load_state_dict(state)
    shutil.rmtree(x.path)
    with pytest.raises(InvalidError, match="replaced"):
        Loader(arraystore.save(x.path, np.arange(1001)), batch_size=10).load_state_dict(state)
    with pytest.raises(InvalidError, match="in memory"):
        Loader(np.arange(1001), batch_size=10).load_state_dict(state)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_state_outlives_all_that_leaves_the_values(fast_path, matrix_layout, sparse):
    rng = np.random.default_rng(0)
    model = rng.random((600, 40)) * (rng.random((600, 40)) < 0.6)
    store = arraystore.Store(fast_path, mode="a")
    x = store.save("x", model[:500], layout=matrix_layout, sparse=sparse)
    for rows in np.split(model[500:], 2):
        x.append(rows)
    for value in 0, 2, 0:  # patches, which add, replace and delete entries
        cells = rng.integers(600, size=3000), rng.integers(40, size=3000)
        x[cells] = model[cells] = value

    def make(array):
        return Loader(array, np.arange(600), batch_size=50, shuffle="block", seed=0)

    loader = make(x)
    batches = iter(loader)
    next(batches)
    state, expected = saved(loader), [rows.tolist() for _, rows in batches]
    del loader, batches

    def check(array):
        resumed = make(array)
        resumed.load_state_dict(state)
        values, rows = zip(*resumed, strict=True)
        assert listed(rows) == expected
        assert np.array_equal(values[0].toarray() if sparse else values[0], model[rows[0]])

    store.attrs["checkpoint"], x.attrs["note"] = state, 1
    store.save("loss", [0.5]).append([0.4])
    check(x)
    store.compact()
    store.vacuum(keep=1)
    store.tag("saved")
    check(x)
    store.copy_to(fast_path.with_name("copy"))
    check(arraystore.open(fast_path.with_name("copy").rename(fast_path.with_name("moved")), name="x"))
    for change in lambda: x.__setitem__((0, 0), 9), lambda: x.resize((600, 41)):
        change()
        with pytest.raises(InvalidError, match="values or shape have been written"):
            make(x).load_state_dict(state)
        x.restore("saved")
        check(x)


# Release 1.0 saved this after two batches over an array of the fixture "kept", and went on with these rows.
OLD_STATE = """{"format": 1, "order": {"batch_size": 8, "shuffle": true, "drop_last": false, "indices": null,
"weights": null, "echo": 1, "world_size": 1, "uneven": "pad", "block_rows": null}, "arrays": [{"shape": [40, 6],
"dtype": "int32", "path": "kept", "name": "a", "version": 6, "commit": "3efa357e12284cbcd3393e1b58f9633e",
"precision": null}], "seed": "3", "epoch": 0, "batch": 2}"""
OLD_ROWS = [13, 21, 36, 3, 18, 32, 2, 28, 7, 38, 20, 8, 30, 0, 24, 1, 16, 31, 29, 27, 35, 17, 39, 14]


def test_states_of_release_1_and_of_format_1_stores(fast_folder):
    with tarfile.open(Path(__file__).parents[1] / "format/fixtures/v1/stores.tar.xz") as archive:
        archive.extractall(fast_folder, [m for m in archive if m.name.startswith("kept")], filter="data")

    def resumed(store, state):
        loader = Loader(store["a"], batch_size=8, shuffle=True)
        loader.load_state_dict(state)
        state = saved(loader)
        assert joined(loader) == store["a"][OLD_ROWS].tolist()
        return state

    store = arraystore.Store(fast_folder / "kept", "r+")
    state = resumed(store, json.loads(OLD_STATE))
    store.tag("old")
    store.copy_to(fast_folder / "copy")
    resumed(arraystore.Store(fast_folder / "copy"), state)
    resumed(arraystore.Store(fast_folder / "copy", version="old"), state)
    store.compact()
    store.attrs["note"] = 1
    resumed(store, state)
    with pytest.raises(InvalidError, match="version=6"):
        resumed(store, json.loads(OLD_STATE))
    resumed(arraystore.Store(store.path, version="old"), json.loads(OLD_STATE))


def test_other_orders_and_other_objects_are_refused():
    x, options = np.arange(20), {"batch_size": 2, "shuffle": True, "seed": 1}
    loader = Loader(x, **options)
    state = saved(loader)
    changes = {"batch_size": 3, "shuffle": "block", "seed": 2, "drop_last": True, "indices": x, "weights": x}
    for name, value in (changes | {"echo": 2, "uneven": "drop"}).items():
        with pytest.raises(InvalidError, match=name):
            Loader(x, **{**options, name: value}).load_state_dict(state)
    for arrays in (x, x), (x[1:],), (x / 2,):
        with pytest.raises(InvalidError, match="array"):
            Loader(*arrays, **options).load_state_dict(state)
    for wrong in None, {}, {**state, "batch": -1}, {**state, "batch": 11}, {**state, "arrays": [1]}:
        with pytest.raises(InvalidError):
            loader.load_state_dict(wrong)
    with pytest.raises(UnsupportedError, match="newer"):
        loader.load_state_dict({"format": 3})
    assert loader.state_dict() == state
