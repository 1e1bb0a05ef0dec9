"""Nested dicts and tensors in a store, against the dicts themselves and PyTorch."""

from collections import Counter, OrderedDict

import numpy as np
import pytest
from ml_dtypes import bfloat16

import arraystore

torch = pytest.importorskip("torch")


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


@pytest.mark.parametrize("part", [object(), {1}, np.array([None]), np.zeros(2, "i1,S1")])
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


def test_append_along_a_named_axis_takes_all_its_arrays(store):
    store.save("x", np.ones((2, 3)), dims=("time", "place"))
    store.save("y", ["a", "b"], dims=("time",))
    store.append({"x": np.ones((1, 3)), "y": ["c"]}, dim="time")
    for rows in {"x": np.ones((1, 3))}, {"x": np.ones((2, 3)), "y": ["d"]}:
        with pytest.raises(arraystore.InvalidError, match="'x', 'y'"):
            store.append(rows, dim="time")
    assert (len(store["x"]), store.to_dict()["y"].tolist()) == (3, ["a", "b", "c"])


def bits(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        tensor.detach().resolve_conj().flatten().clone().view(torch.uint8).tolist(),
    )


def test_training_resumes_from_one_commit(store):
    def parts():
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)
        layers[2].weight = layers[0].weight
        model = torch.nn.Sequential(*layers).to(torch.bfloat16)
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        loader = arraystore.Loader(rows, batch_size=4, shuffle=True, seed=1)
        return {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}

    def train(model, optimizer, schedule, loader):
        for _, batch in zip(range(2), loader, strict=False):
            optimizer.zero_grad()
            model(torch.tensor(batch).bfloat16()).square().sum().backward()
            optimizer.step()
            schedule.step()
        return [bits(each) for each in model.state_dict().values()]

    rows = arraystore.save(store.path + "-rows", np.random.default_rng(0).random((40, 8)))
    first, second = parts(), parts()
    train(**first)
    store.update({key: part.state_dict() for key, part in first.items()})
    state = arraystore.Store(store.path).to_dict(framework="torch")
    assert state["model"]._metadata == first["model"].state_dict()._metadata
    assert state["model"]["0.weight"].data_ptr() == state["model"]["2.weight"].data_ptr()
    first["loader"].load_state_dict(first["loader"].state_dict())
    for key, part in second.items():
        part.load_state_dict(state[key])
    assert train(**second) == train(**first)


class OnlyDLPack:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "half", "bool", "cfloat"])
def test_tensors_keep_their_bits(store, dtype):
    torch.manual_seed(0)
    whole = torch.randn(6, 4).to(getattr(torch, dtype))
    tensors = {
        "whole": whole,
        "turned": whole.T,
        "cell": whole[1, 1],
        "none": whole[:0],
        "conj": whole.conj(),
    }
    tensors["grad"] = torch.nn.Parameter(whole[::2], requires_grad=dtype != "bool")
    store.update(tensors)
    store.save("other", OnlyDLPack(whole[:2])).append(OnlyDLPack(whole[2:]))
    found = store.to_dict(framework="torch")
    assert {k: bits(v) for k, v in found.items()} == {
        k: bits(v) for k, v in (tensors | {"other": whole}).items()
    }
    with pytest.raises(arraystore.UnsupportedError, match=r"\['ghost'\]"):
        store.update({"ghost": whole.to("meta")})


def test_weights_shrink_and_are_stored_once(store):
    rng = np.random.default_rng(0)
    shapes = [(300, 400), (3, 40_000), (2200, 2000), (90, 100), *[(50,)] * 40]
    model = {f"w{i}": (rng.standard_normal(n, "f4") / 50).astype(bfloat16) for i, n in enumerate(shapes)}
    raw = sum(each.nbytes for each in model.values())
    model |= {"tied": model["w2"], "tied0": model["w0"], "tied9": model["w9"]}
    for most in 0.7 * raw, 0.01 * raw:
        store.update(model)
        assert store.history()[-1].bytes_written < most
    assert_same(arraystore.Store(store.path).to_dict(), model)
    store["tied0"][0, 0] = store["tied9"][0] = 7
    del store["w2"], model["w2"]
    for name in "tied0", "tied9":
        model[name] = model[name].copy()
        model[name].flat[0] = 7
    for step in store.refresh, store.compact:
        step()
        store.vacuum(keep=1)
        store.verify()
        fresh = arraystore.Store(store.path)
        assert_same({name: fresh[name][...] for name in fresh}, model)
        assert_same(fresh.to_dict(), model)
        fresh.close()


def test_a_write_that_rests_on_a_stale_dict_conflicts(store):
    store.update({"n": np.zeros(1)})
    state = store.to_dict()
    arraystore.Store(store.path, "r+").update({"n": np.ones(1)})
    with pytest.raises(arraystore.ConflictError):
        store.update({"n": state["n"] + 1})
