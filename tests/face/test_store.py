import pickle
import warnings
from datetime import timedelta

import numpy as np
import pytest

import arraystore


@pytest.fixture
def store(fast_path, layout):
    store = arraystore.Store(fast_path, "a")
    store.save("X", np.ones((2, 3)), layout=layout)
    store.create("y", 2, "int64", layout=layout)
    return store


def test_names(store):
    assert (sorted(store), len(store), "X" in store, "z" in store) == (["X", "y"], 2, True, False)
    assert "'X'" in repr(store)
    with pytest.raises(arraystore.NotFoundError, match=r"'X'.*'y'"):
        arraystore.open(store.path)
    for missing in (store.__getitem__, store.__delitem__, lambda z: arraystore.open(store.path, name=z)):
        with pytest.raises(KeyError, match="'z'"):
            missing("z")
    y = store["y"]
    del store["y"]
    assert "deleted" in repr(y)
    assert arraystore.open(store.path).name == "X"


@pytest.mark.parametrize("name", ["../up", "a/b", "données 数", "[red]"])
def test_a_name_is_only_text(path, name):
    arraystore.save(path, [1, 2], name=name)
    assert arraystore.Store(path)[name][...].tolist() == [1, 2]
    assert list(path.parent.iterdir()) == [path]


def test_opening_creates_nothing(path):
    for opener in (arraystore.open, arraystore.Store):
        for mode in ("r", "r+"):
            with pytest.raises(arraystore.StoreNotFoundError):
                opener(path, mode)
        with pytest.raises(arraystore.InvalidError, match="mode"):
            opener(path, "w")
    assert not path.exists()


def test_one_transaction_covers_every_array(store):
    def change():
        store["X"].append(np.zeros(3))
        del store["y"]
        store.save("z", [1])
        store.attrs["step"] = 1

    def state(store):
        return len(store["X"]), sorted(store), dict(store.attrs)

    old, new, version = state(store), (3, ["X", "z"], {"step": 1}), store.version
    with pytest.raises(ZeroDivisionError), store.transaction():
        change()
        raise ZeroDivisionError
    assert (state(store), store.version) == (old, version)
    with store.transaction():
        change()
        assert (state(store), state(arraystore.Store(store.path))) == (new, old)
    assert (state(arraystore.Store(store.path)), store.version) == (new, version + 1)
    store.restore(version)
    assert state(pickle.loads(pickle.dumps(store))) == old


def test_a_handle_stays_until_refreshed(store):
    reader = arraystore.open(store.path, name="y")
    fixed = arraystore.open(store.path, name="y", version=store.version)
    store["y"][0] = 5
    assert reader[0] == 0
    reader.refresh()
    fixed.refresh()
    assert (reader[0], fixed[0]) == (5, 0)


def test_closing_an_array_leaves_its_store_open(store):
    with store["y"] as y:
        y[0] = 1
    assert store["y"][0] == 1
    other = store["y"]
    store.close()
    assert "closed" in repr(store) and "closed" in repr(other)


def test_overwrite_and_restore_touch_one_array(store):
    version = store.version
    x = store.save("X", [7], overwrite=True)
    store["y"][0] = 1
    assert x[...].tolist() == [7]
    x.restore(version)
    assert (x.shape, x.dtype, store["y"][0]) == ((2, 3), float, 1)
    assert [(each.operation, each.arrays) for each in store.history()[-3:]] == [
        ("save", ("X",)),
        ("write", ("y",)),
        ("restore", ("X",)),
    ]


def test_tags_never_move_and_outlive_vacuum(store):
    store.tag("first")
    version = store.version
    store["X"][...] = 2
    with pytest.raises(arraystore.ExistsError):
        store.tag("first")
    store.vacuum(keep=1)
    assert store.tags == {"first": version}
    assert arraystore.open(store.path, name="X", version="first")[0, 0] == 1
    with pytest.raises(arraystore.VersionExpiredError):
        arraystore.Store(store.path, version=version - 1)
    for unknown in ("second", 99):
        with pytest.raises(arraystore.NotFoundError):
            store.restore(unknown)


def test_vacuum_removes_only_what_it_is_told_to(store):
    count = len(store.history())
    with pytest.raises(arraystore.InvalidError, match="keep"):
        store.vacuum()
    assert store.vacuum(older_than=timedelta(days=1)).versions_removed == 0
    assert store.vacuum(keep=1, dry_run=True).versions_removed == count - 1
    with arraystore.Store(store.path, version=store.version - 1) as old:
        assert store.vacuum(keep=1).held_version == old.version
    assert store.vacuum(keep=1).versions_removed == 1


def test_upkeep_is_refused_inside_a_transaction(store):
    with store.transaction():
        for call in (store.compact, store.refresh, lambda: store.tag("a"), lambda: store.vacuum(keep=1)):
            with pytest.raises(arraystore.InvalidError, match="transaction"):
                call()


@pytest.mark.parametrize("keep", [1, 3])
def test_a_keep_policy_bounds_history(fast_path, layout, keep):
    rng = np.random.default_rng(0)
    arraystore.create(fast_path, 10_000, layout=layout, keep=keep)
    x = arraystore.open(fast_path, "r+")
    for step in range(8):
        x[...] = rng.random(10_000)
        assert len(x.history()) == min(keep, step + 2)
    assert arraystore.Store(fast_path).stats().disk_bytes < (keep + 0.5) * x.stats().stored_bytes
    with x.transaction():
        x[0] = 1
    assert len(x.history()) == keep


@pytest.mark.heavy("btree")
@pytest.mark.slow
def test_history_warns_once(path, layout):
    data = np.random.default_rng(0).random(500_000)
    x = arraystore.save(path, data, layout=layout)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(14):
            x[...] = data
    assert [each.category for each in caught] == [arraystore.HistoryWarning]
