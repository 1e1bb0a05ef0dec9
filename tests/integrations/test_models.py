"""Nested dicts and tensors in a store, against the dicts themselves and PyTorch."""

from collections import Counter, OrderedDict

import numpy as np
import pytest

import arraystore


@pytest.fixture
def store(tmp_path):
    return arraystore.Store(tmp_path / "store", "a")


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        assert_same(list(found.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())
    else:
        assert repr(found) == repr(wanted)


def test_nested_values_come_back_exactly_from_one_commit(store):
    a = np.arange(6.0).reshape(2, 3)
    state = {
        "a/b": a,
        "a": {"b": a.T, 1: np.array(3), "1": np.empty((0, 2), "i1"), "": {}, "x.y\n": a + 1, "k" * 300: a},
        7: [None, True, 1, 1.0, -0.0, 2**80, float("nan"), -float("inf"), 1j, b"\xff", "é", (), ["array"]],
        (1, "t"): OrderedDict(z=np.float32(0.1), y=Counter({3: 2}), x=(a[::-1], [a[:, ::2]])),
    }
    before = store.version
    store.update(state)
    assert (store.version, store.history()[-1].operation) == (before + 1, "update")
    assert_same(arraystore.Store(store.path).to_dict(), state)


def test_update_replaces_the_keys_that_it_is_given(store):
    wanted = {}
    one, two = np.ones(2), np.zeros(3, "i2")
    for state in (
        {"x": one, "y": two},
        {"m": {"a": one, "b": two}, "step": 1},
        {"m": {"a": two}, "x": 5},
        {"m/a": one, "step": [two]},
    ):
        store.update(state)
        wanted |= state
        found = store.to_dict()
        assert_same(dict(sorted(found.items())), dict(sorted(wanted.items())))
    assert sorted(store) == ["m/a", "m/a~1", "step/0", "y"]


@pytest.mark.parametrize("part", [object(), {1}, np.array([None]), np.zeros(2, "i1,i1")])
def test_a_part_that_cannot_be_stored_is_named(store, part):
    store.update({"w": np.ones(2)})
    with pytest.raises(arraystore.Error, match=r"\['opt'\]\[1\]"):
        store.update({"w": np.zeros(2), "opt": [1, part]})
    assert_same(store.to_dict(), {"w": np.ones(2)})


def test_append_grows_all_the_arrays_or_none(store):
    store.update({"x": np.ones((2, 3)), "meta": {"y": np.arange(2)}})
    store.append({"x": np.ones((1, 3)), "meta": {"y": [2]}})
    with pytest.raises(arraystore.InvalidError, match=r"\['meta'\]\['y'\]"):
        store.append({"x": np.ones((1, 3)), "meta": {"y": [0.5]}})
    assert_same(store.to_dict(), {"x": np.ones((3, 3)), "meta": {"y": np.arange(3)}})
