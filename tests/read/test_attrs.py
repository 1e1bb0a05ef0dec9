import copy
import json
import pickle

import numpy as np
import pytest

import arraystore
from arraystore import InvalidError, UnsupportedError


@pytest.fixture
def x(fast_path):
    return arraystore.create(fast_path, 1)


def test_each_change_is_one_write(x):
    attrs, start = x.attrs, x.version
    attrs.update({"a": np.arange(2), "b": (np.float32(0.5), np.True_)}, c={"d": None})
    assert attrs == attrs.asdict() == {"a": [0, 1], "b": [0.5, True], "c": {"d": None}}
    assert attrs.pop("a") == [0, 1] and "'b': [0.5, True]" in repr(attrs)
    attrs.clear()
    history = [list(arraystore.open(x.path, version=start + step).attrs) for step in (1, 2, 3)]
    assert history == [["a", "b", "c"], ["b", "c"], []] and x.version == start + 3
    with pytest.raises(KeyError):
        del attrs["a"]


def test_values_are_frozen_and_their_copies_are_not(x):
    attrs = x.attrs
    value = attrs.setdefault("k", {"list": [1]})
    for change in (value.clear, value["list"].sort, lambda: value["list"].append(2)):
        with pytest.raises(UnsupportedError, match="assign"):
            change()
    for other in (copy.deepcopy(value), pickle.loads(pickle.dumps(value)), json.loads(json.dumps(value))):
        assert other == value
        other["list"].append(2)
    assert attrs["k"] == {"list": [1]}


def test_refused_values_change_nothing(x):
    attrs, start = x.attrs, x.version
    cycle = []
    cycle.append(cycle)
    for value in (np.nan, [np.inf], cycle, "\ud800", 10**5000, "x" * 2**20, np.broadcast_to(0, 10**12)):
        with pytest.raises(InvalidError):
            attrs.update(good=1, bad=value)
    for value in ({1: 2}, b"x", {1}, 1j, np.datetime64(1, "ns"), np.longdouble(1)):
        with pytest.raises(UnsupportedError):
            attrs["bad"] = value
    assert not attrs and x.version == start


def test_limits_are_exact(x):
    attrs = x.attrs
    attrs["k"] = json.loads("[" * 32 + "]" * 32)
    with pytest.raises(InvalidError, match="32 levels"):
        attrs["k"] = [attrs["k"]]
    attrs["k"] = "x" * (2**20 - 8)
    with pytest.raises(InvalidError, match="1 MiB"):
        attrs["k"] = "x" * (2**20 - 7)
