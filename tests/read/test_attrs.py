import copy
import json
import pickle

import numpy as np
import pytest

from arraystore.read.catalog.attrs import Attrs, check_attrs_size
from arraystore.runtime.errors import InvalidError, UnsupportedError


def new_attrs():
    stored, calls = {}, []

    def change(updates, removed):
        calls.append((updates, removed))
        stored.update(json.loads(json.dumps(updates, allow_nan=False)))
        for key in removed:
            del stored[key]

    return Attrs(lambda: stored, change), calls


def test_each_change_is_one_write():
    attrs, calls = new_attrs()
    attrs.update({"a": np.arange(2), "b": (np.float32(0.5), np.True_)}, c={"d": None})
    assert attrs == attrs.asdict() == {"a": [0, 1], "b": [0.5, True], "c": {"d": None}}
    assert attrs.pop("a") == [0, 1] and "'b': [0.5, True]" in repr(attrs)
    attrs.clear()
    assert [removed for _, removed in calls] == [[], ["a"], ["b", "c"]]
    with pytest.raises(KeyError):
        del attrs["a"]


def test_values_are_frozen_and_their_copies_are_not():
    attrs, _ = new_attrs()
    value = attrs.setdefault("k", {"list": [1]})
    for change in (value.clear, value["list"].sort, lambda: value["list"].append(2)):
        with pytest.raises(UnsupportedError, match="assign"):
            change()
    for other in (copy.deepcopy(value), pickle.loads(pickle.dumps(value)), json.loads(json.dumps(value))):
        assert other == value
        other["list"].append(2)
    assert attrs["k"] == {"list": [1]}


def test_refused_values_change_nothing():
    attrs, calls = new_attrs()
    cycle = []
    cycle.append(cycle)
    for value in (np.nan, [np.inf], cycle, "\ud800", 10**5000, "x" * 2**20, np.broadcast_to(0, 10**12)):
        with pytest.raises(InvalidError):
            attrs.update(good=1, bad=value)
    for value in ({1: 2}, b"x", {1}, 1j, np.datetime64(1, "ns"), np.longdouble(1)):
        with pytest.raises(UnsupportedError):
            attrs["bad"] = value
    assert not calls


def test_limits_are_exact():
    attrs, _ = new_attrs()
    attrs["k"] = json.loads("[" * 32 + "]" * 32)
    with pytest.raises(InvalidError, match="32 levels"):
        attrs["k"] = [attrs["k"]]
    check_attrs_size({"k": "x" * (2**20 - 8)})
    with pytest.raises(InvalidError, match="1 MiB"):
        check_attrs_size({"k": "x" * (2**20 - 7)})
